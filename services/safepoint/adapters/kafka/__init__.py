"""The Kafka adapter: the log, its topics, and its consumer groups."""
