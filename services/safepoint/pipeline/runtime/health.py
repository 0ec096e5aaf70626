"""Whether a service is alive, can do its work, or must stop. The event loop writes this, and any thread reads it."""

import asyncio
import math
import signal
import time

# A part that has used this share of its timeout makes the service unready, well before the part counts as stuck.
_UNREADY_SHARE = 1 / 6


class Health:
    """Alive means that a restart would not help: an outage leaves a service alive, and makes it unready."""

    def __init__(self) -> None:
        self._beats: dict[str, tuple[float, float]] = {}
        self._problems: dict[str, tuple[str | None, float]] = {}

    def beat(self, part: str, timeout_seconds: float) -> None:
        """Record a heartbeat. The part is stuck unless it beats again, or clears the beat, within the timeout."""
        self._beats[part] = time.monotonic(), timeout_seconds

    def clear_beat(self, part: str) -> None:
        self._beats.pop(part, None)

    def report(self, part: str, problem: str | None, seconds: float = math.inf) -> None:
        """Record why a part cannot work, for that long, or None once it can. Never give customer content."""
        self._problems[part] = problem, time.monotonic() + seconds

    def why_dead(self) -> dict[str, str]:
        return self._overdue(1)

    def why_unready(self) -> dict[str, str]:
        now = time.monotonic()
        problems = {
            part: problem for part, (problem, until) in self._problems.copy().items() if problem and now < until
        }
        return problems | self._overdue(_UNREADY_SHARE)

    def _overdue(self, share: float) -> dict[str, str]:
        now = time.monotonic()
        return {
            part: f"It has not moved for {now - at:.0f} s."
            for part, (at, timeout) in self._beats.copy().items()
            if now - at > share * timeout
        }


def stop_on_signals() -> asyncio.Event:
    stopping = asyncio.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, stopping.set)
    return stopping
