"""Finds the chat messages in the state of a run that is no conversation, such as a LangGraph thread."""
