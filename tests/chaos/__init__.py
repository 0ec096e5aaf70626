"""Runs under injected faults, judged by an independent checker. docs/design/chaos.md has the method."""
