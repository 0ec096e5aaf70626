"""Each mutant takes one safeguard out of the real code, for as long as a test lasts."""

import contextlib
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from safepoint.adapters.memory.hot import MemoryRedis
from safepoint.core.conversation import succession
from safepoint.core.conversation.history import History
from safepoint.core.engine import effects, lease, tools, turns
from safepoint.core.engine.lease import UNREACHABLE, Next, Phase
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.log import facts, fold
from safepoint.core.log.head import Head
from safepoint.core.ports import LeaseState
from safepoint.gateway.remote.session import RemoteSession
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.recorded_calls import RecordedCalls
from safepoint.sdk.conversation.sending import Sender
from safepoint.sdk.conversation.tool_calls import ToolCalls
from safepoint.sdk.due_runs import DueRuns
from safepoint.sdk.run.effect_recorder import EffectRecorder
from safepoint.sdk.run.effect_runner import EffectRunner
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run
from tests.simulation.cluster import KEEPS_ITS_LEASE
from tests.simulation.conversations import checker

DUELS, MIXED, PAYMENTS = ("sdk", "duel"), ("sdk", "mixed"), ("sdk", "payments")
_AT_MOST_ONCE = ("each action at most once",)


class Edit(NamedTuple):
    """Replaces a piece of a function's source."""

    function: Callable
    piece: str
    replacement: str

    def apply(self, patch):
        """Swap the function's code in place, so that every module that has imported it gets the mutant."""
        function, source = self.function, textwrap.dedent(inspect.getsource(self.function))
        assert source.count(self.piece) == 1, f"{function.__qualname__} has changed. Update its mutant."
        defined = {}
        source = source.removeprefix("@property\n").replace(self.piece, self.replacement)
        exec(source, function.__globals__, defined)
        patch.setattr(function, "__code__", defined[function.__name__].__code__)


class TrustedReport(NamedTuple):
    """Changes a row of the lease's table, so that the writer confirms its record without reading it back."""

    phase: Phase
    report: LeaseState | None

    def apply(self, patch):
        assert lease.NEXT[self] is Next.READ_BACK, "The lease's table has changed. Update its mutant."
        patch.setitem(lease.NEXT, self, Next.CONFIRM)


@dataclass(frozen=True)
class Mutant:
    changes: list[Edit | TrustedReport]
    breaks: tuple[str, ...] = ("no boundary lost", "one history")  # The checker must object under one of these.
    scenario: tuple[str, ...] = DUELS


def _in_conversations(promise, change):
    return Mutant([change], (promise,), ("careless",) if promise == checker.UNSEEN else ("conversations",))


MUTANTS = {
    "no fence": Mutant(
        [
            Edit(
                Opening._fence,
                "opened = self._opened(cursor.head)",
                "return Writer(self.backend, self.background, self.ref, lease, state), loaded",
            )
        ]
    ),
    "no fence after an owner's death": Mutant(
        [
            Edit(
                Opening._fence,
                "opened = self._opened(cursor.head)",
                "opened = self._opened(cursor.head)\n        if self.in_flight_until and cursor.head.id: "
                "return Writer(self.backend, self.background, self.ref, lease, state), loaded",
            )
        ]
    ),
    "a closed connection is a death at once": Mutant(
        [Edit(MemoryRedis.is_owned, "microseconds(self.absence_seconds)", "0")], (KEEPS_ITS_LEASE,)
    ),
    "a host reads no running run": Mutant(
        [Edit(DueRuns._poll, "(*running, *waiting)", "waiting")], ("the call goes on",), MIXED
    ),
    "no lease check after the ack": Mutant([Edit(Writer._confirm, "await self._lease_report()", "LeaseState.OWNED")]),
    "no check before the fence": Mutant([Edit(Opening._fence, "    await self._check(lease)\n", "    pass\n")]),
    "an unclean release leaves a hot copy": Mutant([Edit(Writer.release, "self.is_clean and ", "")]),
    "no log confirmation without Redis": Mutant([TrustedReport(Phase.OWNED, UNREACHABLE)]),
    "a reacquired lease is trusted": Mutant([TrustedReport(Phase.REACQUIRED, LeaseState.OWNED)]),
    "a doubt is retried by default": Mutant(
        [Edit(Run.effect, 'else "review"', 'else "retry"')], _AT_MOST_ONCE, PAYMENTS
    ),
    "a new name is a new effect": Mutant(
        [Edit(effects._deal_with_earlier_effects, "journal.unseen_effects.items()", "()")], _AT_MOST_ONCE, PAYMENTS
    ),
    "a result counts as seen once it is recorded": Mutant(
        [
            Edit(
                EffectRunner._record_result,
                "await self._writer.flush()",
                "self._effects._tracker.see_effect(name); await self._writer.flush()",
            )
        ],
        _AT_MOST_ONCE,
        PAYMENTS,
    ),
    "an effect is cancelled with its caller": Mutant(
        [Edit(EffectRunner._attempt_to_the_end, "return await", "await attempt.task; return await")],
        ("a started effect outlasts its caller",),
        PAYMENTS,
    ),
    "a blocking doubt gets no review": Mutant(
        [Edit(EffectRecorder._clear_the_way, "self.enqueue_reviews(", "(")],
        ("a blocking doubt has a review",),
        PAYMENTS,
    ),
    "a run finishes over a doubt": Mutant(
        [Edit(OpenRun._enqueue_end, "await self.effects.before_completing(", "(")],
        ("no ending hides a doubt",),
        PAYMENTS,
    ),
    "an ending withdraws nothing": Mutant(
        [Edit(OpenRun._enqueue_end, "withdraws=True,", "")], ("an ending withdraws its requests",), PAYMENTS
    ),
    "a settlement is used while it can be corrected": Mutant(
        [Edit(effects.next_action, "effect.id in situation.head.unused_settlements", "False")],
        ("a used settlement is final", *_AT_MOST_ONCE),
        PAYMENTS,
    ),
    "a late copy of a settlement counts": Mutant(
        [Edit(fold.rejection, "return Rejection.OUTDATED", "pass")],
        ("Postgres holds the log", *_AT_MOST_ONCE),
        PAYMENTS,
    ),
    "a contested fact stays": Mutant(
        [Edit(facts.facts_of, " if not contested[field]", "")], ("no fact that a newer claim contests",), MIXED
    ),
    "the gateway reads nothing back": Mutant([TrustedReport(Phase.REMOTE, UNREACHABLE)], scenario=("gateway",)),
    "the gateway serves a straggler": Mutant(
        [Edit(RemoteSession.is_retry, "request.seq < last.seq", "False")], ("requests once, in order",), ("gateway",)
    ),
    "the gateway takes a retry for a new request": Mutant(
        [Edit(RemoteSession.is_retry, "return request.seq == last.seq", "return False")],
        ("requests once, in order",),
        ("gateway",),
    ),
    "the saver has no conflict check": Mutant(
        [
            Edit(ReadSet.check_conflict, "raise self.conflict()", "pass"),
            Edit(ReadSet.check_parent, "raise self.conflict()", "pass"),
        ],
        scenario=("saver",),
    ),
    "an invocation that has lost its step starts an effect": Mutant(
        [Edit(EffectRecorder._record_intent, "caller.check_may_start()", "pass")], _AT_MOST_ONCE, ("saver", "payments")
    ),
    # Promise 9.
    "a new run forgets the last one's message ids": _in_conversations(
        checker.ANSWERED_ONCE, Edit(Sender._try, " or message.id in remembered", "")
    ),
    "an ending drops the messages that wait": _in_conversations(
        checker.ANSWERED_ONCE, Edit(History.to_forward.fget, "self.unanswered if", "[] if")
    ),
    "a message is acknowledged before it is read back": _in_conversations(
        checker.ANSWERED_ONCE,
        Edit(
            Sender._try,
            "by_id.get(message.id)) is None:\n        return None",
            "by_id.get(message.id)) is None:\n        return follower",
        ),
    ),
    "a reply is given before it is confirmed": _in_conversations(
        checker.SAME_REPLY,
        Edit(
            Attempt._answer,
            "self.progress, self.cause)",
            "self.progress, self.cause); here = self.owned.follower.ended_here; "
            "here[self.message and self.message.received.message_id] = self.ended",
        ),
    ),
    "an attempt changes the saved state": _in_conversations(
        checker.STATE, Edit(OpenRun.copy_of_state, "self._tracker.copy_of_state()", "self.state")
    ),
    # Promise 10.
    "an unseen outcome is not reported": _in_conversations(
        checker.UNSEEN, Edit(tools.earlier_action, "if untold_first else", "if False else")
    ),
    "a doubt does not stop its tool": _in_conversations(
        checker.UNSEEN, Edit(tools.earlier_action, 'return Earlier("block", doubts[0])', "return None")
    ),
    "a call does not wait for one that is running": _in_conversations(
        checker.UNSEEN, Edit(tools.earlier_action, "return WaitFor(key)", "return None")
    ),
    "an interrupted turn has seen its outcomes": _in_conversations(
        checker.UNSEEN, Edit(Attempt.interrupt, "engine.Progress()", "engine.Progress(seen=self.progress.seen)")
    ),
    "a new run forgets the unseen outcomes": _in_conversations(
        checker.UNSEEN, Edit(succession._unseen, "return found[-_UNSEEN_MAX:]", "return []")
    ),
    "a report counts for the calls that overlap it": _in_conversations(
        checker.UNSEEN, Edit(ToolCalls._call, "await self._report(call.action)", "pass")
    ),
    "a recorded answer is never out of date": _in_conversations(
        checker.UNSEEN, Edit(RecordedCalls._is_stale, "return has_changed or", "return False and")
    ),
    # Promise 11.
    "a reviewer's arguments are ignored": _in_conversations(
        checker.APPROVED, Edit(tools.arguments_of, "if given is None", "if True")
    ),
    "a refusal counts as an approval": _in_conversations(
        checker.APPROVED, Edit(tools.status_of, '"refused" if approval.value is None else ', "")
    ),
    "an approved call waits for a message": _in_conversations(
        checker.ENDS, Edit(tools.Situation.needs_work, " or is_due", "")
    ),
    "a decision starts no turn": _in_conversations(
        checker.EVENTS_ONCE, Edit(turns._action_cause, "not (approval or is_settled)", "True")
    ),
    # Promise 12.
    "a run at rest is never due": _in_conversations(
        checker.ENDS, Edit(Head.runnable_at.fget, "self.answers_seen else self.wake_at", "self.answers_seen else None")
    ),
    "a run goes idle over open work": _in_conversations(
        checker.NOT_EARLY, Edit(turns.next_step, "    if is_waiting:", "    if False:")
    ),
    "a writer leaves its parking out of its journal": _in_conversations(
        checker.JOURNAL, Edit(WriterState.append, "kind is Kind.CHECKPOINT", "kind in (Kind.CHECKPOINT, Kind.PARK)")
    ),
}


@contextlib.contextmanager
def mutated(name):
    with pytest.MonkeyPatch.context() as patch:
        for change in MUTANTS[name].changes:
            change.apply(patch)
        yield
