"""Exports runs with their content, for evaluation tools and for replays, and reads such a file again."""
