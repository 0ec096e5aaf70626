"""A LangGraph checkpointer: `graph.compile(checkpointer=SafepointSaver(sp))`."""

try:
    from safepoint.integrations.langgraph.saver import SafepointSaver, current_run
    from safepoint.integrations.langgraph.thread_run import ThreadRun
except ModuleNotFoundError as missing:
    missing.add_note(
        "The LangGraph checkpointer needs an extra: pip install 'safepoint[langgraph]', "
        "or 'safepoint-client[langgraph]' if you installed the client."
    )
    raise

__all__ = ["SafepointSaver", "ThreadRun", "current_run"]
