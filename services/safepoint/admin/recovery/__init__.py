"""What an operator does when Postgres or Kafka is lost, or the state is in doubt."""
