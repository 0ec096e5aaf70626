"""What the services share: consuming, serving HTTP, health and logs."""
