"""Hosts users' agents: starts, adopts and wakes their runs."""
