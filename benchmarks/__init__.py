"""Repeatable measurements of safepoint, its floor and its peers. README.md has the method."""
