"""Carries out `turn.call`: returns what an earlier attempt recorded, or calls the function and records its result."""

import functools
from collections.abc import Callable
from typing import Any

from safepoint.core.conversation.history import CallKey
from safepoint.core.errors import SafepointError, StateMismatch, StateTooLarge
from safepoint.core.evidence.own_words import has_chat_messages
from safepoint.core.log.record_types import CallEnded
from safepoint.core.state.call_result_type import CallResultType
from safepoint.core.state.callables import underlying
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.asking import Asking
from safepoint.sdk.conversation.attempt import Attempt
from safepoint.sdk.conversation.call_spans import CallSpan
from safepoint.sdk.conversation.model_calls import request_attributes, response_attributes
from safepoint.sdk.run.effect_call import call_anywhere
from safepoint.sdk.run.tracing import error_type

_NAME_CHARS_MAX = 120


def _name_of(fn: Callable[..., Any]) -> str:
    """Name a function alike in every process. Its module is left out, as that is `__main__` in some of them."""
    function = underlying(fn).function
    name = str(function.__qualname__)
    if name.endswith("<lambda>"):  # All the lambdas of one function share a name.
        name += f"({','.join(function.__code__.co_names + function.__code__.co_freevars)})"
    return name[-_NAME_CHARS_MAX:]


class RecordedCalls:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._recorded = dict(attempt.owned.follower.history.calls)  # In the order in which they ended.
        self._counts = attempt.requests.call_counts

    async def call(
        self, call: functools.partial[Any], branch: str | None = None, attributes: dict[str, Json] | None = None
    ) -> Any:
        """`attributes` describe a model's call for its span. The call may add to them before it returns."""
        attempt, name = self._attempt, _name_of(call)
        attempt.check_running()
        result_type = CallResultType(call.func, name)
        self._counts[name, branch] += 1
        key = name, branch, self._counts[name, branch]
        if (recorded := self._recorded.get(key)) and recorded.result is not None and not self._is_stale(recorded):
            try:
                restored = result_type.restore(recorded.result)
            except StateMismatch:
                pass  # The code has changed its return type since. The function is safe to call again.
            else:
                attempt.usage.result_returned_again(recorded)
                if recorded.asked:
                    attempt.requests.make_again(recorded.asked)
                attempt.requests.note_call(key)
                return restored
        attributes = request_attributes(call) if attributes is None else attributes
        with attempt.call_spans.of(name, attributes or None) as span:
            returned = await self._make(call, key, result_type, span, attributes)
        attempt.requests.note_call(key)
        return returned

    def _is_stale(self, recorded: CallEnded) -> bool:
        """Whether the call was made in ignorance of an outcome that this attempt has been given.

        A model that was told `in_doubt`, or nothing, may have asked again. After `applied`, that would be a repeat.
        """
        now, then = self._attempt.progress.seen, recorded.given or {}
        has_changed = any(status == "not_started" or now.get(key, status) != status for key, status in then.items())
        return has_changed or (recorded.unanswered and not now.keys() <= then.keys())

    async def _make(
        self,
        call: functools.partial[Any],
        key: CallKey,
        result_type: CallResultType,
        span: CallSpan,
        attributes: dict[str, Json],
    ) -> Any:
        attempt, (name, branch, count) = self._attempt, key
        ended = CallEnded(
            function=name,
            turn=attempt.turn,
            began=span.began,
            span=span.id,
            attributes=attributes or None,
            count=count,
            is_model=has_chat_messages({"args": call.args, "kwargs": call.keywords}),
            branch=branch,
            given=attempt.progress.seen.copy() or None,
            unanswered=attempt.unanswered_calls > 0,
        )
        asking, state = Asking(), attempt.state
        if state is not None and any(each is state for each in (*call.args, *call.keywords.values())):
            asking.watch_state(attempt.requests)
        try:
            with attempt.owned.opened.tracing.within(span.id), attempt.usage.calling() as calling, asking:
                returned = await call_anywhere(call)
            result, restored = result_type.capture(returned)
        except BaseException as error:
            attempt.usage.call_ended(calling, attributes, returned=False)
            if self._counts[name, branch] == count:  # So that code which tries again makes the same call.
                self._counts[name, branch] -= 1
            if not attempt.is_over:
                ended.error_type = error_type(error)
                self._record(ended)
                span.is_recorded = True
            raise
        ended.attributes = attributes | response_attributes(result.get("value")) or None
        attempt.usage.call_ended(calling, ended.attributes or {}, returned=True)
        attempt.check_running()
        ended.asked = asking.stored()
        self._record_result(key, ended, result)
        return restored

    def _record_result(self, key: CallKey, ended: CallEnded, result: dict[str, Json]) -> None:
        ended.result, ended.diverges = result, key in self._recorded
        while key in self._recorded:
            self._recorded.popitem()
        self._record(ended)

    def _record(self, ended: CallEnded) -> None:
        """Write the call without waiting for Kafka. If the process dies first, the call is merely made again."""
        try:
            self._attempt.owned.opened.enqueue_without_state(ended)
        except StateTooLarge:
            raise
        except SafepointError as error:
            self._attempt.abort(error)
        self._attempt.owned.flush_soon()
