"""LangGraph and LangChain: `conversation(sp, name, agent)`, and the checkpointer `SafepointSaver(sp)`."""

try:
    from safepoint.integrations.langgraph.conversations.registration import conversation, history
    from safepoint.integrations.langgraph.saver import SafepointSaver, current_run
    from safepoint.integrations.langgraph.thread_run import ThreadRun
except ModuleNotFoundError as missing:
    missing.add_note(
        "LangGraph needs an extra: pip install 'safepoint[langgraph]', or 'safepoint-client[langgraph]' if you "
        "installed the client. For LangChain's `create_agent`, the extra is [langchain]."
    )
    raise

__all__ = ["SafepointSaver", "ThreadRun", "conversation", "current_run", "history"]
