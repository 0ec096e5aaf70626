"""What a conversation's records add up to, and what its callers are given."""
