"""Counts each model call of a turn once, whether safepoint saw its tokens or the handler reports them.

A call that is made counts, also in an attempt that fails or is interrupted. A recorded result that is returned again
does not. The handler cannot tell the two apart, so its report is dropped when it repeats the token counts of a call
that is already counted: one whose response safepoint has read, or, once a recorded result has been returned, one of an
earlier attempt.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from safepoint.core.log.usage import ModelUsage
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.model_calls import usage_of
from safepoint.sdk.run.open_run import OpenRun


@dataclass(slots=True)
class CallInProgress:
    outer: "CallInProgress | None"
    has_reported: bool = False  # Its function has, so its response's own counts would be a repeat.


_call: ContextVar[CallInProgress | None] = ContextVar("safepoint_recorded_call", default=None)


class TurnUsage:
    def __init__(self, opened: OpenRun[Any], earlier: list[ModelUsage]) -> None:
        """`earlier` is what the turn's earlier attempts have reported."""
        self._opened, self._earlier = opened, earlier.copy()
        self._repeatable = Counter[tuple[int, int]]()  # By input and output tokens.
        self._unpriced: dict[tuple[int, int], str] = {}  # The models of those that this attempt could not price.

    @contextlib.contextmanager
    def calling(self) -> Iterator[CallInProgress]:
        """Run a function of `turn.call` in this block."""
        token = _call.set(call := CallInProgress(_call.get()))
        try:
            yield call
        finally:
            _call.reset(token)

    def call_ended(self, call: CallInProgress, attributes: dict[str, Json], *, returned: bool) -> None:
        """Count a call that was made, if its attributes show that it asked a model."""
        usage = usage_of(attributes, self._opened.connection.policy.prices, returned=returned)
        if usage is not None and not call.has_reported:
            self._add(usage)
            self._repeatable[usage.tokens] += 1
            if usage.unpriced_calls:
                self._unpriced[usage.tokens] = usage.model

    def result_returned_again(self) -> None:
        self._repeatable.update(each.tokens for each in self._earlier)
        self._earlier = []

    def report(self, usage: ModelUsage) -> None:
        """Count the handler's own report, unless it repeats one. It may still give that call its cost."""
        is_made_now = (call := _call.get()) is not None and not call.has_reported
        if is_made_now or not self._repeatable[usage.tokens]:
            return self._add(usage)
        self._repeatable[usage.tokens] -= 1
        if usage.priced_calls and (model := self._unpriced.pop(usage.tokens, None)):
            self._add(ModelUsage(model=model, cost=usage.cost, priced_calls=1))
        return None

    def _add(self, usage: ModelUsage) -> None:
        self._opened.add_usage(usage)
        call = _call.get()
        while call is not None:
            call.has_reported, call = True, call.outer
