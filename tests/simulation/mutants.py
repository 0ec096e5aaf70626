"""Each takes one safeguard out of the real code, for as long as a test lasts."""

import contextlib
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from safepoint.core.engine import claims as facts
from safepoint.core.log import fold
from safepoint.sdk.chain.opening import Opening
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.effect_log import EffectLog
from safepoint.sdk.run.effects import Effects
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run

DUELS, MIXED, PAYMENTS = range(0, 4000, 2), range(1, 4000, 4), range(3, 4000, 4)
_AT_MOST_ONCE = ("each action at most once",)


@dataclass(frozen=True)
class Mutant:
    function: Callable
    piece: str  # Of the function's source.
    replacement: str
    breaks: tuple[str, ...] = ("no boundary lost", "one history")  # The checker must object under one of these.
    seeds: range = DUELS


MUTANTS = {
    "no fence": Mutant(
        Opening._fence,
        "fields = self.adopt(cursor.head) if self.adopt else {}",
        "if not self.adopt: return Writer(self.backend, self.background, self.ref, lease, position), loaded\n"
        "        fields = self.adopt(cursor.head)",
    ),
    "no lease check after the ack": Mutant(
        Writer._confirm, "await self.backend.hot.check(self._lease)", "LeaseState.HELD"
    ),
    "no check before the fence": Mutant(Opening._fence, "    await self._check(lease)\n", "    pass\n"),
    "an unclean release leaves a hot copy": Mutant(Writer.release, "not (self._unconfirmed or ", "not ("),
    "no log confirmation without Redis": Mutant(Writer._confirm, "state is None or ", ""),
    "a retaken lease is trusted": Mutant(Writer._retake, "self._lease_is_new = True", "pass"),
    "a doubt is retried by default": Mutant(Run.effect, 'else "review"', 'else "retry"', _AT_MOST_ONCE, PAYMENTS),
    "a new name is a new effect": Mutant(
        EffectLog._earlier_effects, "journal.unseen_effects.items()", "()", _AT_MOST_ONCE, PAYMENTS
    ),
    "a result counts as seen once it is recorded": Mutant(
        Effects._record_result,
        "await self._writer.flush()",
        "self._tracker.see_effect(name); await self._writer.flush()",
        _AT_MOST_ONCE,
        PAYMENTS,
    ),
    "an effect is cancelled with its caller": Mutant(
        Effects._attempt_to_the_end,
        "return await attempt.result()",
        "await attempt.task; return await attempt.result()",
        ("a started effect outlasts its caller",),
        PAYMENTS,
    ),
    "a blocking doubt gets no review": Mutant(
        EffectLog._block_on, "self.enqueue_reviews(to_review)", "pass", ("a blocking doubt has a review",), PAYMENTS
    ),
    "a run finishes over a doubt": Mutant(
        OpenRun._enqueue_end,
        "await self.effect_log.refuse_to_end_in_doubt()",
        "pass",
        ("no ending hides a doubt",),
        PAYMENTS,
    ),
    "an ending withdraws nothing": Mutant(
        OpenRun._enqueue_end, ', "withdraws": True', "", ("an ending withdraws its requests",), PAYMENTS
    ),
    "a settlement is used while it can be corrected": Mutant(
        EffectLog.use_settlement,
        "not self._can_be_corrected(name)",
        "True",
        ("a used settlement is final", *_AT_MOST_ONCE),
        PAYMENTS,
    ),
    "a late copy of a settlement counts": Mutant(
        fold.rejection,
        "return Rejection.OUTDATED",
        "pass",
        ("Postgres holds the log", *_AT_MOST_ONCE),
        PAYMENTS,
    ),
    "a contested fact stays": Mutant(
        facts.facts_of, " if not contested[field]", "", ("no fact that a newer claim contests",), MIXED
    ),
}


@contextlib.contextmanager
def mutated(name):
    """Swap the function's code in place, so that every module that has imported it gets the mutant."""
    mutant = MUTANTS[name]
    function, source = mutant.function, textwrap.dedent(inspect.getsource(mutant.function))
    assert source.count(mutant.piece) == 1, f"{function.__qualname__} has changed. Update the mutant {name!r}."
    defined = {}
    exec(source.replace(mutant.piece, mutant.replacement), function.__globals__, defined)
    intact, function.__code__ = function.__code__, defined[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = intact
