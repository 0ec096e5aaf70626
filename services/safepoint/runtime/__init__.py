"""What the consumers share: batches, retries, dead letters and logging."""
