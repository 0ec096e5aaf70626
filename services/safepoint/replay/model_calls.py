"""Answers `turn.call`, and so every adapter's call of a model, from the record. No function is ever called."""

import asyncio
import builtins
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from safepoint.core.conversation.history import CallKey
from safepoint.core.errors import StateMismatch
from safepoint.core.state.call_result_type import CallResultType
from safepoint.core.state.values import Json
from safepoint.replay.recorded_turns import RecordedTurn
from safepoint.replay.tool_calls import GIVE_UP_MARGIN_SECONDS
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.call_spans import CallSpan
from safepoint.sdk.conversation.recorded_calls import RecordedCalls

# A call that was still running when its turn ended has no record. The handler gets this long to end without it again.
_UNRECORDED_SECONDS = 0.25


class CallsFromRecord(RecordedCalls):
    def __init__(self, attempt: Attempt, recorded: RecordedTurn, on_unrecorded: Callable[[str], None]) -> None:
        """`on_unrecorded` is given the name of a function whose call has no usable record, and ends the attempt."""
        super().__init__(attempt)
        self._outcomes = {key: each.copy() for key, each in recorded.calls.items()}
        self._on_unrecorded = on_unrecorded

    async def _make(
        self,
        call: functools.partial[Any],
        key: CallKey,
        result_type: CallResultType,
        span: CallSpan,
        attributes: dict[str, Json],
    ) -> Any:
        (name, branch, count), span.is_recorded = key, True
        if outcomes := self._outcomes.get(key):
            ended, seconds = outcomes.pop(0) if len(outcomes) > 1 else outcomes[0]
            if ended.result is None:
                if self._counts[name, branch] == count:  # As after a real failure, the next call is this one again.
                    self._counts[name, branch] -= 1
                if ended.error_type != "CancelledError":
                    await asyncio.sleep(0)  # So that the deadline can end a handler that tries again for ever.
                    raise _error_named(ended.error_type or "Exception")
                await asyncio.sleep(seconds + GIVE_UP_MARGIN_SECONDS)  # The handler's own time-out cancels this.
            else:
                with contextlib.suppress(StateMismatch):
                    restored = result_type.restore(ended.result)
                    self._attempt.owned.opened.sources.add_enqueued(ended)
                    if ended.asked:
                        self._attempt.requests.make_again(ended.asked)
                    return restored
        await asyncio.sleep(_UNRECORDED_SECONDS)
        self._on_unrecorded(name)
        raise asyncio.CancelledError


def _error_named(name: str) -> Exception:
    """Return an exception that the handler's `except` takes for the recorded one, of which only the name is known."""
    namesakes = [getattr(builtins, name)] if hasattr(builtins, name) else _loaded_exceptions(name)
    own = {"__init__": lambda _: None, "__str__": lambda _: "the recorded call raised this", "__module__": __name__}
    for bases in (namesakes, namesakes[:1]):
        with contextlib.suppress(TypeError):  # The classes cannot be combined, or there is none.
            if isinstance(error := type(name, tuple(bases), own)(), Exception):
                return error
    return Exception(f"the recorded call raised {name}")


def _loaded_exceptions(name: str) -> list[type]:
    """Return the classes of this name, which several libraries may have, each before its own base classes."""
    seen, waiting = set[type](), list[type]([Exception])
    while waiting:
        seen.add(kind := waiting.pop())
        waiting += set[type](type.__subclasses__(kind)) - seen
    found = [each for each in seen if each.__name__ == name and each.__module__ != __name__]
    return sorted(found, key=lambda each: (-len(each.__mro__), each.__module__))
