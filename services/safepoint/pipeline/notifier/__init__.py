"""Tells the contact centre of each handoff."""
