"""Replays one turn: runs the handler in a real `Turn` and `Attempt`, over servers in memory that are its own."""

import asyncio
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.customers.context import STORED_PARTS, Context
from safepoint.core.engine.replies import Decision, Handoff, Verdict
from safepoint.core.engine.tools import conversation_of
from safepoint.core.errors import StateMismatch
from safepoint.core.log.record_types import TurnEnded
from safepoint.core.log.records import Evidence
from safepoint.core.state.values import error_text, thaw
from safepoint.core.times import Duration, seconds
from safepoint.replay.actions import (
    Action,
    Difference,
    by_handler,
    compare,
    ending_actions,
    request_actions,
    tool_action,
)
from safepoint.replay.model_calls import CallsFromRecord
from safepoint.replay.recorded_turns import RecordedTurn
from safepoint.replay.results import Tokens, TurnResult, tokens_in
from safepoint.replay.tool_calls import ReplayedToolCalls
from safepoint.replay.writer import ReplayWriter
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.actions import Actions
from safepoint.sdk.conversation.attempt import Attempt, Owned
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.handler import Registration
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.conversation.recorded_calls import RecordedCalls
from safepoint.sdk.conversation.tool_calls import ToolCalls
from safepoint.sdk.conversation.turn import Turn, inside, tool_route
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.setup import Setup, replay_owners

# A model that is given no result may ask again and again. After this many such calls, the turn is stopped.
_UNMATCHED_CALLS_MAX = 20
_UNWIND_SECONDS = 1


class _ReplayedAttempt(Attempt):
    @property
    def _is_for_approval(self) -> bool:
        """No action is ever made here, so an approved call that is left out shows as missing, and not as an error."""
        return False


class _ReplayedTurn(Turn[Any]):
    """Waits for no gate and no person. An answer that the recorded turn was given is there at once."""

    def __init__(self, owned: Owned, attempt: Attempt, tool_calls: ToolCalls, calls: RecordedCalls | None) -> None:
        super().__init__(owned, attempt)
        self._tool_calls, self._recorded_calls = tool_calls, calls or self._recorded_calls

    async def claim(
        self, field: str, value: Any, *, confidence: float, evidence: Sequence[Evidence], wait: Duration = 2
    ) -> Verdict:
        verdict = await super().claim(field, value, confidence=confidence, evidence=evidence, wait=_no_wait(wait))
        self._owned.on_change()
        return verdict

    async def propose(self, name: str, conclusion: Any, *, wait: Duration = 0, **options: Any) -> Decision:
        decision = await super().propose(name, conclusion, wait=_no_wait(wait), **options)
        self._owned.on_change()
        return decision

    async def handoff(self, queue: str, summary: str, *, name: str | None = None, wait: Duration = 0) -> Handoff:
        handoff = await super().handoff(queue, summary, name=name, wait=_no_wait(wait))
        self._owned.on_change()
        return handoff

    async def identify(self, customer: str) -> None:
        await super().identify(customer)
        self._owned.on_change()


def _no_wait(wait: Duration) -> float:
    return min(seconds(wait, "wait"), 0)


class TurnReplay:
    def __init__(
        self, setup: Setup, handler: Registration, run: tuple[ConversationRef, int], recorded: RecordedTurn
    ) -> None:
        self._setup, self._handler, self._recorded = setup, handler, recorded
        self._is_whole = recorded.ending == "answered"  # Otherwise its record stops short of the handler's end.
        backend = MemoryServers(lambda: recorded.at, partitions=1).backend()
        self._connection = Connection(backend, setup.policy, phone_region=setup.settings.phone_region)
        self._connection.is_in_replay = True
        self._follower = Follower(self._connection, *run)
        self._follower.history = recorded.history
        self._writer = ReplayWriter(self._connection, self._follower.ref, recorded)
        self._recorded_requests = request_actions(recorded.bodies, recorded.verdicts)
        self._attempt: Attempt | None = None
        self._tools: ReplayedToolCalls | None = None
        self._event: str | None = None
        self._is_over = asyncio.Event()
        self._problem: Difference | None = None  # Why the handler did not reach its end.

    async def run(self, *, calls_from_record: bool, timeout: float) -> TurnResult:
        """Replay the turn. Run this in a task of its own, as it sets context variables."""
        replay_owners.set(Owners(self._connection, {}, {}))
        tool_route.set(None)
        try:
            turn = self._start(calls_from_record)
        except StateMismatch as error:
            self._problem = Difference("raised", f"the recorded state cannot be loaded: {error}")
        else:
            await self._run_handler(turn, timeout)
        finally:
            await self._connection.close()
        return self._result(Tokens() if calls_from_record else tokens_in(self._writer.records))

    def _start(self, calls_from_record: bool) -> Turn[Any]:
        recorded, schema, writer = self._recorded, self._handler.schema, self._writer
        opened = OpenRun(self._connection, writer, schema, schema.load(writer.stored.view))
        actions = Actions(opened, self._setup.tools, lambda _: None)
        owned = Owned(opened, self._follower, self._handler, actions, Counter(), self._on_change)
        opened.sources.conversation, opened.sources.read_context = functools.cache(recorded.sources), self._context
        attempt = self._attempt = _ReplayedAttempt(owned, recorded.cause, recorded.started.attempt)
        attempt.questions |= (recorded.ended and recorded.ended.questions) or {}
        self._tools = ReplayedToolCalls(attempt, writer, recorded, self._on_change)
        calls = CallsFromRecord(attempt, recorded, self._on_unrecorded_call) if calls_from_record else None
        turn = _ReplayedTurn(owned, attempt, self._tools, calls)
        self._event = turn.event.text if turn.event else None
        return turn

    async def _run_handler(self, turn: Turn[Any], timeout: float) -> None:
        attempt = self._attempt
        if attempt is None or self._has_reached_end_of_record():
            return
        with inside(turn):
            task = attempt.task = asyncio.create_task(attempt.run(turn))
        try:
            await asyncio.wait_for(self._is_over.wait(), timeout)
        except TimeoutError:
            self._stop(Difference("timed_out", f"the handler had not returned after {timeout:g} s"))
        finally:
            attempt.cancel()
        await asyncio.wait([task], timeout=_UNWIND_SECONDS)
        self._writer.enqueue_usage()
        if attempt.error is not None:
            self._problem = Difference("raised", f"the handler raised {error_text(attempt.error)}")

    async def _context(self) -> Context:
        """Return the context that the recorded turn read. If it read none, every part is missing, as in an outage."""
        customer = self._writer.stored.customer
        if (stored := self._recorded.contexts.get(customer)) is not None:
            return Context.model_validate(thaw(stored))
        return Context(customer=customer, verified=customer is not None, missing=list(STORED_PARTS))

    # --- When the turn stops ---

    def _on_change(self) -> None:
        unmatched = sum(match is None for _, match in self._tools.made) if self._tools else 0
        if self._attempt is None or self._attempt.is_over:
            self._is_over.set()
        elif self._has_reached_end_of_record() or unmatched >= _UNMATCHED_CALLS_MAX:
            self._stop(None)

    def _on_unrecorded_call(self, function: str) -> None:
        self._stop(Difference("unrecorded_call", f"the turn stopped at a call of {function} that has no record"))

    def _stop(self, problem: Difference | None) -> None:
        if self._attempt is not None and not self._attempt.is_over:
            self._problem = problem
            self._attempt.cancel()
        self._is_over.set()

    def _has_reached_end_of_record(self) -> bool:
        """Whether the recorded turn was cut off, and the replay has done all that it had done by then."""
        if self._is_whole:
            return False
        expected = {each.index for each in self._recorded.tool_calls if not each.is_in_tool}
        new = self._new_requests()
        return expected <= self._matched() and len(new) >= len(
            by_handler(self._recorded_requests, self._recorded.in_tools, new)
        )

    def _matched(self) -> set[int]:
        return {match.index for _, match in self._tools.made if match} if self._tools else set()

    # --- The comparison ---

    def _new_requests(self) -> list[Action]:
        return request_actions(self._writer.bodies, self._writer.verdicts)

    def _result(self, new_tokens: Tokens) -> TurnResult:
        recorded, matched = self._recorded, self._matched()
        old_calls = [each.call for each in recorded.tool_calls if each.is_required or each.index in matched]
        made = self._tools.made if self._tools else []
        # A tool that only reads is recorded when it ends, so a turn that was cut off may lack the record of one.
        new_calls = [call for call, match in made if match or self._is_whole or call.route != "read"]
        old, new = self._recorded_requests.copy(), self._new_requests()
        ended = next((body for _, body in self._writer.bodies if isinstance(body, TurnEnded)), None)
        if self._is_whole:
            old += self._ending_actions(recorded.ended)
            is_finished_by_tool = "finish:" in recorded.in_tools  # That drops every timer.
            new += [each for each in self._ending_actions(ended) if each.kind == "finish" or not is_finished_by_tool]
        old = [*map(tool_action, old_calls), *by_handler(old, recorded.in_tools, new)]
        new = [*map(tool_action, new_calls), *new]
        old_reply, new_reply = recorded.ended and recorded.ended.reply, ended and ended.reply
        return TurnResult(
            number=recorded.started.turn,
            message=None if recorded.cause else self._message(),
            event=self._event,
            ended=recorded.ending,
            recorded_actions=old,
            new_actions=new,
            recorded_reply=thaw(old_reply),
            new_reply=thaw(new_reply),
            is_reworded=self._is_whole and ended is not None and old_reply != new_reply,
            differences=self._differences(compare(old, new), has_ended=ended is not None),
            recorded_tokens=recorded.tokens,
            new_tokens=new_tokens,
        )

    def _differences(self, found: list[Difference], *, has_ended: bool) -> list[Difference]:
        if not self._is_whole and self._attempt is not None and not any(each.recorded for each in found):
            # All that is recorded was done again. The record cannot say how the turn would have gone on from there.
            return found if self._has_reached_end_of_record() and self._recorded.started.attempt == 1 else []
        if has_ended or self._problem is None:
            return found
        # The handler never came to what is missing.
        return [*(each for each in found if each.kind != "missing"), self._problem]

    def _ending_actions(self, ended: TurnEnded | None) -> list[Action]:
        recorded = self._recorded
        timers = conversation_of(recorded.history.journal).timers
        # The tool of an earlier turn may have ended during this one, and set its timers then.
        asked = (each.asked for each in recorded.journal_at_end.effects.values() if each.asked)
        late = {
            name for each in asked if each.get("turn", 0) < recorded.started.turn for name in each.get("timers", ())
        }
        found = ending_actions(ended, timers, recorded.cause) if ended else []
        return [each for each in found if each.name not in late]

    def _message(self) -> Any:
        history = self._recorded.history
        return thaw(history.messages[conversation_of(history.journal).answered].received.value)
