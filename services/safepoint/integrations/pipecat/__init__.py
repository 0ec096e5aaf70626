"""Makes a Pipecat call a conversation: `call = await attach(sp, "support", worker, tools=[refund])`."""

from safepoint.sdk.hosting.live_call import LiveCall, conversation, current_call

try:
    from safepoint.integrations.pipecat.attachment import attach
except ModuleNotFoundError as missing:
    missing.add_note(
        "The Pipecat adapter needs an extra: pip install 'safepoint[pipecat]', "
        "or 'safepoint-client[pipecat]' if you installed the client."
    )
    raise

__all__ = ["LiveCall", "attach", "conversation", "current_call"]
