"""Posts handoffs, replies and reviews to webhooks."""
