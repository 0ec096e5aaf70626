"""A run's records: their format, the fold that accepts them, and what they add up to."""
