"""Keeps how each effect really ended, so that a crash test can settle a doubt as a person who asks the provider."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from safepoint.core.errors import EffectRejected
from safepoint.core.state.values import error_text, thaw
from safepoint.sdk.calls.settling import Settlement
from safepoint.sdk.conversation.tool import ToolEffect
from safepoint.sdk.run.effect_call import EffectCall, observer
from safepoint.testing.process import Process, current_process, running_in_dead_process
from safepoint.testing.side_effects import after_side_effect

_HAND_OVER_SECONDS = 30


@dataclass(frozen=True, slots=True)
class TrueOutcome:
    outcome: Settlement
    result: Any = None
    note: str | None = None


class EffectOutcomes:
    def __init__(self, reach: Callable[[Process, str], None]) -> None:
        """`reach` is told of each point inside a tool at which its process could die."""
        self._reach = reach
        self._loop = asyncio.get_running_loop()
        self._provider = Process()
        # The latest call of each effect, by its intent's id.
        self._calls: dict[str, tuple[EffectCall, asyncio.Task[Any]]] = {}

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
        if (found := self._calls.get(intent_id)) is None:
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

    async def _observe(self, call: EffectCall, intent_id: str, running: Coroutine[Any, Any, Any]) -> Any:
        """Call the effect's function. If a person would be asked about it, a crash of its caller does not stop it.

        A provider finishes a request whose sender has died, and only a finished call has an outcome to report.
        """
        start = self._provider.spawn if call.request.policy == "review" else asyncio.create_task
        if isinstance(call, ToolEffect) and (process := current_process()):
            after_side_effect.set(functools.partial(self._reach_from_any_thread, process, call.name))
        task = start(running)
        self._calls[intent_id] = call, task
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not running_in_dead_process():
                task.cancel()
            raise

    def _reach_from_any_thread(self, process: Process, action: str, side_effect: str) -> None:
        point = f"inside the tool's action {action!r}, just after {side_effect!r}"

        async def reach() -> None:
            self._reach(process, point)

        try:
            asyncio.get_running_loop()
        except RuntimeError:  # The tool is a plain function.
            asyncio.run_coroutine_threadsafe(reach(), self._loop).result(_HAND_OVER_SECONDS)
        else:
            self._reach(process, point)
