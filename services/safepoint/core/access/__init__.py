"""Tokens and console sessions: the events that begin and end them, and which of them still count. Also exports."""
