"""What the policy asks of checkpoints, claims and reviewers."""
