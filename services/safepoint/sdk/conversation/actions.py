"""Makes a conversation's actions, and resolves those in doubt. Each runs in a task that no turn's end can cancel."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from safepoint.common.error_text import describe_error
from safepoint.core.engine.tools import Situation, arguments_of, conversation_of, is_approved_and_unmade, status_of
from safepoint.core.errors import (
    EffectInDoubt,
    EffectRejected,
    InvalidArgument,
    SafepointError,
    StateMismatch,
    StateTooLarge,
)
from safepoint.core.log.entries import RecordedResult
from safepoint.core.log.journal import arguments_fingerprint
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.tool import BadArguments, Tool, ToolEffect
from safepoint.sdk.run.open_run import OpenRun

# Further tries of a tool that is safe to send again, before its doubt goes to a person.
_RETRIES = 2
# These leave an outcome or a doubt in the journal. Any other error means that the run cannot be written just now.
_ABOUT_THE_TOOL = (EffectInDoubt, EffectRejected, InvalidArgument, StateMismatch, StateTooLarge)

_logger = logging.getLogger("safepoint")


class Actions:
    def __init__(
        self, opened: OpenRun[Any], tools: Mapping[str, Tool], on_done: Callable[[SafepointError | None], None]
    ) -> None:
        """`on_done` is called as each action's task ends, with the error that kept it from writing, if any."""
        self.running: dict[str, asyncio.Task[Any]] = {}
        self._opened = opened
        self.tools = tools
        self._on_done = on_done

    @property
    def situation(self) -> Situation:
        return Situation(self._opened.journal, self._opened.head, self.running)

    def unattended(self) -> list[str]:
        """Return the actions that need work which no call has asked for: approved ones, and a dead owner's doubts."""
        situation = self.situation
        actions = conversation_of(situation.journal).actions
        return [key for key in actions if situation.needs_work(key) and not self._is_left_to_its_turn(key)]

    def _is_left_to_its_turn(self, key: str) -> bool:
        """Whether the action's turn runs again, and can resolve its doubt. The tool then has the turn's state."""
        conversation = conversation_of(journal := self._opened.journal)
        action = conversation.actions[key]
        if conversation.turn is None or action.turn <= conversation.turns or status_of(journal, key) != "in_doubt":
            return False
        return (tool := self.tools.get(action.tool)) is not None and (tool.idempotent or tool.look_up is not None)

    def start(self, key: str, *, is_new: bool = False, tool: Tool | None = None) -> None:
        """Make or resolve the action, unless that is under way. The task has the caller's context."""
        journal = self._opened.journal
        registered = self.tools.get(conversation_of(journal).actions[key].tool)
        if tool is None and (registered is None or registered.needs_turn) and status_of(journal, key) == "in_doubt":
            # Only a call in a turn can resolve it, which closes the review.
            self._opened.effects.enqueue_reviews([key])
            self._opened.connection.background.protect(self._opened.flush())
        elif key not in self.running:
            self.running[key] = self._opened.connection.background.protect(self._work(key, is_new, tool)).task

    async def wait_for(self, key: str, tool: Tool) -> None:
        """Return once the action is not running, having tried to resolve it first if it is in doubt."""
        situation = self.situation
        if situation.is_in_doubt(key) or situation.needs_work(key):
            self.start(key, tool=tool)
        if key in self.running:
            await asyncio.wait([self.running[key]])

    async def wait_for_all(self) -> None:
        while self.running:
            await asyncio.wait(self.running.values())

    def value_of(self, tool: str, recorded: RecordedResult, plain: Json) -> Any:
        """Return an applied action's result with the types that its tool declares, or else as plain JSON."""
        with contextlib.suppress(KeyError, SafepointError):
            return self.tools[tool].result_type.restore(recorded)
        return plain

    async def _work(self, key: str, is_new: bool, tool: Tool | None) -> None:
        failure = None
        try:
            await self._advance(key, is_new, tool)
        except SafepointError as error:
            failure = error
        except BaseException as error:
            if (
                self._opened.connection.loop.is_closed()
                or (task := asyncio.current_task()) is None
                or task.cancelling()
            ):
                raise
            # The function itself raised SystemExit or CancelledError. It must not be tried again in a loop.
            _logger.warning("The tool's action %s was cut off by %s.", key, describe_error(error))
            with contextlib.suppress(SafepointError):
                self._opened.effects.enqueue_reviews([key])
        finally:
            del self.running[key]
        self._on_done(failure)

    async def _advance(self, key: str, is_new: bool, tool: Tool | None) -> None:
        opened, journal = self._opened, self._opened.journal
        while self.situation.has_unused_settlement(key):
            await opened.effects.use_settlement(key)
        if not (is_new or is_approved_and_unmade(journal, key) or status_of(journal, key) == "in_doubt"):
            return
        if tool is None and conversation_of(journal).actions[key].needs_turn and is_approved_and_unmade(journal, key):
            return  # It was settled as not applied. As after its approval, a turn starts that makes it.
        effect = self._effect(key, tool)
        try:
            await opened.effect_runner.run(effect, _RETRIES, opened.caller)
        except _ABOUT_THE_TOOL as error:
            if key not in journal.effects:  # Not even the intent could be written.
                raise
            if journal.effects[key].outcome is None:
                cause = describe_error(error.__cause__ or error)
                _logger.warning("The tool's action %s of run %r is in doubt: %s", key, opened.ref.id, cause)
                opened.effects.enqueue_reviews([key])
                await opened.flush()

    def _effect(self, key: str, tool: Tool | None) -> ToolEffect:
        journal = self._opened.journal
        name, arguments = conversation_of(journal).actions[key].tool, arguments_of(journal, key)
        # After an accepted loss an action's number may be used again, and another call must not get the lost one's key.
        idempotency_key = self._opened.effects.default_key(f"{key}:{arguments_fingerprint(arguments)}")
        try:
            if (tool := tool or self.tools.get(name)) is not None:
                return ToolEffect(tool, key, idempotency_key, arguments)
            why = "the agent's code no longer has this tool"
        except (BadArguments, InvalidArgument) as error:
            why = str(error)

        # In the tool's place: an approved call is rejected, and a doubt goes to a person.
        async def reject(**_: object) -> None:
            raise EffectRejected(why)

        return ToolEffect(Tool(name, reject), key, idempotency_key, arguments)
