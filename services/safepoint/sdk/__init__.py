"""What runs in the agent's process."""
