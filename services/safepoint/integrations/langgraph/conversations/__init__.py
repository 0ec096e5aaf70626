"""Runs a LangChain agent, or any compiled graph with `messages`, as a conversation's handler."""
