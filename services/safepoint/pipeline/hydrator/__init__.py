"""Stages a caller's context while the phone is still ringing."""
