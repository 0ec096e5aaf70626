"""The review console: pages rendered on the server, with no state of its own."""
