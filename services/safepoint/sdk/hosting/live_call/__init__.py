"""What the voice frameworks' adapters share: a live call, in which the framework owns the loop, as a conversation."""

from safepoint.sdk.hosting.live_call.call import Framework, LiveCall, current_call
from safepoint.sdk.hosting.live_call.registration import check_tool, conversation
from safepoint.sdk.hosting.live_call.speech import Speech

__all__ = ["Framework", "LiveCall", "Speech", "check_tool", "conversation", "current_call"]
