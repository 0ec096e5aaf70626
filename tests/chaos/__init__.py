"""Runs under injected faults, judged by an independent checker. docs/chaos.md has the method."""
