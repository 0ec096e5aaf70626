"""Runs a Pydantic AI agent as a conversation: `conversation(sp, "support", agent)`."""

try:
    from safepoint.integrations.pydantic_ai.handler import conversation
    from safepoint.integrations.pydantic_ai.messages import history
except ModuleNotFoundError as missing:
    missing.add_note(
        "The Pydantic AI adapter needs an extra: pip install 'safepoint[pydantic-ai]', "
        "or 'safepoint-client[pydantic-ai]' if you installed the client."
    )
    raise

__all__ = ["conversation", "history"]
