"""What any framework's adapter needs to host runs: a pool of open runs, and calls across event loops."""
