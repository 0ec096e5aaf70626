"""Helpers that work through the ports, for the SDK and the services alike."""
