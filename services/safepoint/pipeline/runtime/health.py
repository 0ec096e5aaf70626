"""Whether a service is alive, and whether it can do its work. The event loop writes this, and any thread reads it."""

import time

# Something that has used this share of its patience makes the service unready, well before it counts as wedged.
_UNREADY_SHARE = 1 / 6


class Health:
    """Alive means that a restart would not help: an outage leaves a service alive, and makes it unready."""

    def __init__(self) -> None:
        self._beats: dict[str, tuple[float, float]] = {}
        self._problems: dict[str, str] = {}

    def beat(self, part: str, patience_seconds: float) -> None:
        """The part is wedged unless it beats again, or rests, within that time."""
        self._beats[part] = time.monotonic(), patience_seconds

    def rest(self, part: str) -> None:
        self._beats.pop(part, None)

    def report(self, part: str, problem: str | None) -> None:
        """Why a part cannot work, or None once it can. Never any customer content."""
        if problem is None:
            self._problems.pop(part, None)
        else:
            self._problems[part] = problem

    def why_dead(self) -> dict[str, str]:
        return self._silent(1)

    def why_unready(self) -> dict[str, str]:
        return self._problems | self._silent(_UNREADY_SHARE)

    def _silent(self, share: float) -> dict[str, str]:
        now = time.monotonic()
        return {
            part: f"It has not moved for {now - at:.0f} s."
            for part, (at, patience) in self._beats.copy().items()
            if now - at > share * patience
        }
