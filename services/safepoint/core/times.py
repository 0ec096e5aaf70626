"""Checks durations where they enter, and converts instants, which are microseconds since 1970."""

from datetime import UTC, datetime, timedelta

from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import DURATION_SECONDS_MAX

Duration = float | timedelta
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def seconds(duration: Duration, what: str) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= DURATION_SECONDS_MAX:
        raise InvalidArgument(f"`{what}` must be a timedelta or a number of seconds, from 0 to ten years.")
    return float(value)


def optional_seconds(duration: Duration | None, what: str) -> float | None:
    return None if duration is None else seconds(duration, what)


def microseconds(duration_seconds: float) -> int:
    return round(duration_seconds * 1_000_000)


def from_datetime(moment: datetime) -> int:
    """Return the instant of a datetime that has a time zone. Unlike `timestamp`, this never rounds."""
    return (moment - _EPOCH) // timedelta(microseconds=1)


def to_datetime(at_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at_us)
