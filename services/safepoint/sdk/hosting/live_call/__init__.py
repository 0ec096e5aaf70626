"""What the voice frameworks' adapters share: a live call, in which the framework owns the loop, as a conversation."""

from safepoint.sdk.hosting.live_call.call import AttachedCall, Framework, current_call
from safepoint.sdk.hosting.live_call.interface import LiveCall
from safepoint.sdk.hosting.live_call.registration import check_tool, conversation
from safepoint.sdk.hosting.live_call.speech import Speech

__all__ = ["AttachedCall", "Framework", "LiveCall", "Speech", "check_tool", "conversation", "current_call"]
