"""Makes a LiveKit Agents session a conversation: `call = await attach(sp, "support", session)`."""

try:
    from safepoint.integrations.livekit.attachment import attach
except ModuleNotFoundError as missing:
    missing.add_note(
        "The LiveKit adapter needs an extra: pip install 'safepoint[livekit]', "
        "or 'safepoint-client[livekit]' if you installed the client."
    )
    raise

from safepoint.sdk.hosting.live_call import LiveCall, conversation, current_call

__all__ = ["LiveCall", "attach", "conversation", "current_call"]
