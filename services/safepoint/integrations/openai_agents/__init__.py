"""Runs an agent of the OpenAI Agents SDK as a conversation: `conversation(sp, "support", agent)`."""

try:
    from safepoint.integrations.openai_agents.handler import conversation, history
except ModuleNotFoundError as missing:
    missing.add_note(
        "The adapter for the OpenAI Agents SDK needs an extra: pip install 'safepoint[openai-agents]', "
        "or 'safepoint-client[openai-agents]' if you installed the client."
    )
    raise

__all__ = ["conversation", "history"]
