"""Tells operators of contact events that contain a keyword that safepoint does not know."""

from safepoint import metrics
from safepoint.core.ports import Clock
from safepoint.core.times import microseconds
from safepoint.pipeline.runtime.logs import log

# A vendor that adds a keyword may send it with every call.
_LOG_EVERY_SECONDS = 60


class UnknownKeywordLog:
    def __init__(self, now: Clock) -> None:
        self._now = now
        self._quiet_until: dict[tuple[str, str], int] = {}

    def report(self, source: str, field: str) -> None:
        """Count an unknown keyword, and log its field. Its value is left out, as a sender may put anything there."""
        metrics.UNKNOWN_KEYWORDS.labels(source, field).inc()
        if (now := self._now()) >= self._quiet_until.get((source, field), 0):
            self._quiet_until[source, field] = now + microseconds(_LOG_EVERY_SECONDS)
            advice = "The event may have been an arrival. Read a copy of it with `safepoint contacts parse`."
            log.warning("unknown keyword in a contact event", source=source, field=field, advice=advice)
