"""Reports who is speaking in an `AgentSession`, from its events. Nothing here delays the session."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from livekit.agents import AgentSession, AgentStateChangedEvent, ConversationItemAddedEvent, SpeechCreatedEvent
from livekit.agents.voice import SpeechHandle
from livekit.agents.voice.agent_activity import ActivityClosedError

from safepoint.sdk.hosting.live_call import Speech


class SpeechReporter:
    def __init__(self, session: AgentSession[Any], speech: Speech) -> None:
        self._session, self._speech = session, speech
        # The replies of the present exchange that are not done. A preemptive one counts only once it is scheduled.
        self._replies = set[SpeechHandle]()
        # Replies that were still stopping when the caller's words came, each with what takes the text that was heard.
        self._talked_over: dict[SpeechHandle, Callable[[str], None]] = {}
        self._waiting: asyncio.Task[None] | None = None
        speech.caller_speaking(True)  # No event can be told until the session has started.
        session.on("speech_created", self._on_reply_created)
        session.on("conversation_item_added", self._on_item)
        session.on("agent_state_changed", self._on_agent_state)
        session.on("user_state_changed", self._wait_for_caller)
        session.on("user_input_transcribed", self._wait_for_caller)

    def close(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()

    def _wait_for_caller(self) -> None:
        """Count the caller as speaking until LiveKit has ended their turn, which may be seconds after they stop."""

        async def wait() -> None:
            with contextlib.suppress(ActivityClosedError, RuntimeError):  # The session is closing.
                await self._session.wait_for_idle()
                self._speech.caller_speaking(self._session.user_state == "speaking")

        self.close()
        self._speech.caller_speaking(True)
        self._waiting = asyncio.create_task(wait())

    def _on_agent_state(self, event: AgentStateChangedEvent) -> None:
        if event.old_state == "initializing":
            self._wait_for_caller()
        reply = self._session.current_speech
        if event.new_state in ("thinking", "speaking") and reply and not (reply.interrupted or reply.done()):
            self._replies.add(reply)  # It may be carrying on after an `AgentTask`.
            self._speech.agent_began()

    def _on_reply_created(self, event: SpeechCreatedEvent) -> None:
        self._replies.add(event.speech_handle)
        event.speech_handle.add_done_callback(self._on_reply_done)

    def _on_item(self, event: ConversationItemAddedEvent) -> None:
        if event.item.type != "message" or not (text := event.item.text_content or "").strip():
            return
        if event.item.role == "user":
            self._on_utterance(text)
        elif (reply := self._session.current_speech) in self._talked_over:
            self._talked_over.pop(reply)(text)
        elif event.item.role == "assistant":
            self._speech.agent_said(text)

    def _on_utterance(self, text: str) -> None:
        reply, end = self._session.current_speech, self._speech.interrupt()
        if reply is not None and reply.interrupted and reply in self._replies:
            self._talked_over[reply] = end
        else:
            end("")
        # One that already has items is waiting for a tool, which may be an `AgentTask` that this utterance answers.
        self._replies = {each for each in self._replies if not (each.interrupted or each.chat_items)}
        self._speech.caller_said(text)
        self.finish_if_done()

    def _on_reply_done(self, reply: SpeechHandle) -> None:
        if end := self._talked_over.pop(reply, None):
            end("")
        if reply in self._replies and reply.scheduled and _was_cut_short(reply):
            self._speech.interrupt()("")
        self._replies.discard(reply)
        self.finish_if_done()

    def finish_if_done(self) -> None:
        if not any(each.scheduled for each in self._replies):
            self._speech.agent_finished()


def _was_cut_short(reply: SpeechHandle) -> bool:
    """Whether the caller talked over the reply, or its model or its speech failed."""
    is_partial = any(each.type == "message" and each.interrupted for each in reply.chat_items)
    return reply.interrupted or is_partial or reply.exception() is not None
