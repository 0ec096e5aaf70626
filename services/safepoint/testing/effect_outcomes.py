"""Keeps how each effect really ended, so that a crash test can settle a doubt as a person who asks the provider."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace

from safepoint.core.errors import EffectRejected
from safepoint.core.log.span_ids import short
from safepoint.core.state.values import error_text, thaw
from safepoint.sdk.calls.settling import Settlement
from safepoint.sdk.run.effect_call import EffectCall, observer
from safepoint.testing.process import Process, running_in_dead_process


@dataclass(frozen=True, slots=True)
class TrueOutcome:
    outcome: Settlement
    result: Any = None
    note: str | None = None


class EffectOutcomes:
    def __init__(self) -> None:
        self._provider = Process()
        # The latest call of each effect, by the span id of its intent.
        self._calls: dict[int, tuple[EffectCall, asyncio.Task[Any]]] = {}

    @contextlib.asynccontextmanager
    async def observing(self) -> AsyncIterator[None]:
        """Observe the effects of every task that is started inside this block."""
        token = observer.set(self._observe)
        try:
            yield
        finally:
            observer.reset(token)
            self._provider.kill()
            await self._provider.unwound()

    async def of(self, intent_id: str) -> TrueOutcome | None:
        """Return how the effect ended, or None if its function raised or was cut off, so that nobody can know."""
        if (found := self._calls.get(int(short(intent_id), 16))) is None:
            return TrueOutcome("not_applied")
        call, task = found
        await asyncio.wait([task])
        if task.cancelled():
            return None
        if isinstance(error := task.exception(), EffectRejected):
            return TrueOutcome("rejected", note=error_text(error, with_type=False))
        if error is not None:
            return None
        recorded = call.result_type.capture(task.result())
        return TrueOutcome("applied", thaw(recorded.value if recorded.declared is None else recorded.declared))

    async def _observe(self, call: EffectCall, running: Coroutine[Any, Any, Any]) -> Any:
        """Call the effect's function. If a person would be asked about it, a crash of its caller does not stop it.

        A provider finishes a request whose sender has died, and only a finished call has an outcome to report.
        """
        start = self._provider.spawn if call.request.policy == "review" else asyncio.create_task
        task = start(running)
        self._calls[trace.get_current_span().get_span_context().span_id] = call, task
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not running_in_dead_process():
                task.cancel()
            raise
