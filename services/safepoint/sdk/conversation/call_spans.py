"""Gives each call that a turn makes one span, whether the call is recorded or cut off."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safepoint.core.log.conversation_entries import ConversationEntry
from safepoint.core.log.record_types import Ephemeral
from safepoint.core.log.records import Outcome
from safepoint.core.log.span_ids import short
from safepoint.core.log.turn_spans import turn_span
from safepoint.core.names import key_of
from safepoint.core.state.values import Json
from safepoint.sdk.run.open_run import OpenRun


@dataclass(slots=True)
class CallSpan:
    id: str
    began: int
    is_recorded: bool = False  # The caller has enqueued a record with this id.


class CallSpans:
    """The spans of one attempt's calls.

    A call that died with its process has no span. Its id passes to the same call in the next attempt, which so becomes
    the parent of the agent's own spans from both.
    """

    def __init__(self, opened: OpenRun[Any], conversation: ConversationEntry) -> None:
        turn, in_hand = conversation.turns + 1, conversation.turn
        self._opened, self._turn, self._parent = opened, turn, turn_span(opened.ref.key, turn)
        self._recorded = frozenset(in_hand.call_spans if in_hand else ())
        # An attempt that stopped in good order may have used ids that are in no record of the chain.
        self._epoch = str(in_hand.stops if in_hand else 0)
        self._numbers = defaultdict[str, Iterator[int]](itertools.count)

    @contextlib.contextmanager
    def of(self, name: str, attributes: dict[str, Json] | None) -> Iterator[CallSpan]:
        """Yield a call's span. If no record takes it, as when its turn is interrupted, an ephemeral checkpoint does."""
        ids = (short(key_of(self._parent, self._epoch, name, str(number))) for number in self._numbers[name])
        span = CallSpan(next(each for each in ids if each not in self._recorded), self._opened.connection.backend.now())
        try:
            yield span
        except GeneratorExit:  # The event loop is gone.
            raise
        except BaseException:
            if not span.is_recorded:
                cut_off = Ephemeral(
                    event="call_interrupted",
                    name=name,
                    turn=self._turn,
                    outcome=Outcome.INTERRUPTED,
                    began=span.began,
                    span=span.id,
                    labels=self._opened.head.labels or None,
                    attributes=attributes,
                )
                self._opened.tracing.emit(cut_off, under=self._parent)
            raise
