"""Counts each model call of a turn once, whether safepoint saw its tokens or the handler reports them.

A call that is made counts, also in an attempt that fails or is interrupted. A recorded result that is returned again
does not. The handler cannot tell the two apart, so each `turn.call` that has returned may be reported once more without
effect: by the code that was given its result, for the same model and with the same counts. Every other report counts,
and so does each one that a function of `turn.call` makes about its own work.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.log.record_types import CallEnded
from safepoint.core.log.usage import ModelUsage
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.model_calls import UNNAMED_MODEL, usage_of
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.returned_again import ReturnedAgain


@dataclass(slots=True)
class Scope:
    """The handler, or a function of `turn.call` while it runs."""

    outer: "Scope | None" = None
    has_reported: bool = False  # So its response's own counts would be a repeat.
    # The counted calls whose results it was given, until it reports them.
    given: list[ModelUsage] = field(default_factory=list)
    # How many recorded results it was given that hold no counts. An earlier attempt may have estimated those.
    given_without_counts: int = 0


_scope: ContextVar[Scope | None] = ContextVar("safepoint_recorded_call", default=None)


class TurnUsage:
    def __init__(self, opened: OpenRun[Any], earlier: list[ModelUsage]) -> None:
        """`earlier` is what the turn's earlier attempts have reported."""
        self._opened, self._earlier, self._handler = opened, earlier.copy(), Scope()
        self._unpriced: list[ModelUsage] = []  # The calls that this attempt has read and could not price.

    @property
    def _caller(self) -> Scope:
        return _scope.get() or self._handler

    @contextlib.contextmanager
    def calling(self) -> Iterator[Scope]:
        """Run a function of `turn.call` in this block."""
        caller = self._caller
        token = _scope.set(call := Scope(caller))
        try:
            yield call
        finally:
            _scope.reset(token)
            caller.given += call.given
            caller.given_without_counts += call.given_without_counts

    def call_ended(self, call: Scope, attributes: dict[str, Json], *, returned: bool) -> None:
        """Count a call that was made, if its attributes show that it asked a model."""
        usage = usage_of(attributes, self._opened.connection.policy.prices, returned=returned)
        if usage is not None and not call.has_reported:
            self._add(usage)
            self._caller.given.append(usage)
            if usage.unpriced_calls:
                self._unpriced.append(usage)

    def result_returned_again(self, recorded: CallEnded) -> None:
        read, result = usage_of(recorded.attributes or {}, {}), ReturnedAgain(recorded.result)
        its_own = [read] if read and any(read.tokens) else [each for each in self._earlier if result.take(each)]
        for each in its_own:
            _take_same(self._earlier, each)
        self._caller.given += its_own
        self._caller.given_without_counts += not its_own

    def report(self, usage: ModelUsage) -> None:
        """Count the handler's own report, unless it repeats one. It may still give that call its cost."""
        caller = self._caller
        if _take_same(caller.given, usage):
            if usage.priced_calls and (unpriced := _take_same(self._unpriced, usage)):
                self._add(ModelUsage(model=unpriced.model, cost=usage.cost, priced_calls=1))
        elif caller.given_without_counts and _take_same(self._earlier, usage):
            caller.given_without_counts -= 1
        else:
            self._add(usage)

    def _add(self, usage: ModelUsage) -> None:
        self._opened.add_usage(usage)
        scope = _scope.get()
        while scope is not None:
            scope.has_reported, scope = True, scope.outer


def _take_same(calls: list[ModelUsage], report: ModelUsage) -> ModelUsage | None:
    """Remove and return a call of the report's model and counts. A response may add a date or a provider to a name."""
    for index, each in enumerate(calls):
        is_its_model = each.model == UNNAMED_MODEL or each.model in report.model or report.model in each.model
        if each.calls and each.tokens == report.tokens and is_its_model:
            return calls.pop(index)
    return None
