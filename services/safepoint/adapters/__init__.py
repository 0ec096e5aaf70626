"""One implementation for each port. Driver errors become ours here."""
