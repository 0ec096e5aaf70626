"""Cuts a report's period into hours, days or weeks of a time zone."""

from datetime import UTC, timedelta, tzinfo
from zoneinfo import ZoneInfo

from safepoint.core.errors import InvalidArgument
from safepoint.core.times import from_datetime, to_datetime

INTERVALS_MAX = 2000
_STEPS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}


def zone_named(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError):
        raise InvalidArgument("`timezone` must be the name of a time zone, such as Europe/Paris or UTC.") from None


def interval_starts(since: int, until: int, every: str, zone: tzinfo) -> list[int]:
    """Return `since`, and each later start of an interval before `until`. Weeks start on Monday."""
    if (step := _STEPS.get(every)) is None:
        raise InvalidArgument("`every` must be hour, day or week.")
    if timedelta(microseconds=until - since) > step * INTERVALS_MAX:
        raise InvalidArgument(f"That period has more than {INTERVALS_MAX:,} {every}s. Shorten it, or use longer steps.")
    edge = to_datetime(since).astimezone(zone).replace(minute=0, second=0, microsecond=0)
    # Python adds to a local time by the wall clock. That suits days, but would skip an hour that the clocks repeat.
    edge = edge.astimezone(UTC) if every == "hour" else edge.replace(hour=0)
    if every == "week":
        edge -= timedelta(days=edge.weekday())
    starts = [since]
    while (start := from_datetime(edge := edge + step)) < until:
        starts.append(start)
    return starts
