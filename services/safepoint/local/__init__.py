"""The local stack: installs and runs Kafka, Redis and Postgres on loopback."""
