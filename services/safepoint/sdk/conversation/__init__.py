"""Conversations: accepts messages, runs their turns, and makes their tools' calls."""
