"""A clock that follows the event loop's clock, and can move both forward."""

import asyncio
from collections.abc import Callable
from datetime import datetime

from safepoint.core.times import microseconds


class _LoopTime:
    """Replaces `loop.time` for the rest of the loop's life, as that clock may never go back."""

    def __init__(self, time: Callable[[], float]) -> None:
        self.ahead_seconds = 0.0
        self._time = time

    def __call__(self) -> float:
        return self._time() + self.ahead_seconds


class MovableClock:
    def __init__(self, start: datetime) -> None:
        loop = asyncio.get_running_loop()
        current: object = loop.time
        self._time = current if isinstance(current, _LoopTime) else _LoopTime(loop.time)
        vars(loop)["time"] = self._time
        self._origin = microseconds(start.timestamp()) - microseconds(loop.time())

    def __call__(self) -> int:
        return self._origin + microseconds(self._time())

    def jump(self, seconds: float) -> None:
        self._time.ahead_seconds += seconds
