"""Reads the start and the end of a period, as people write them."""

import re
from datetime import UTC, date, datetime, time, timedelta

from safepoint.core.errors import InvalidArgument
from safepoint.core.times import from_datetime, to_datetime

# A time, or how long ago. As text: "7d", "2026-03-31" or "2026-03-31T09:00+01:00".
Moment = datetime | timedelta | str

_AGO = re.compile(r"([0-9]{1,6})([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAY = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})(Z|[+-][0-9]{2}:[0-9]{2})?")


def period(since: Moment | None, until: Moment | None, now: int) -> tuple[int | None, int | None]:
    """Return the period's first instant and the first after it. A day as `until` is part of the period."""
    start = None if since is None else _instant(since, "since", now)
    end = None if until is None else _instant(until, "until", now)
    if start is not None and end is not None and start >= end:
        raise InvalidArgument("`since` must be before `until`.")
    return start, end


def _instant(given: Moment, what: str, now: int) -> int:
    try:
        moment = _parsed(given.strip(), is_end=what == "until") if isinstance(given, str) else given
        if isinstance(moment, timedelta) and moment >= timedelta():
            moment = to_datetime(now) - moment
        if isinstance(moment, datetime) and moment.utcoffset() is not None:
            return from_datetime(moment)
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument(
        f"`{what}` must be how long ago, such as 7d or 12h; a day, such as 2026-03-31; or a time, such as "
        "2026-03-31T09:00+01:00. A datetime needs a time zone."
    )


def _parsed(text: str, *, is_end: bool) -> datetime | timedelta:
    if ago := _AGO.fullmatch(text):
        return timedelta(**{_UNITS[ago[2]]: int(ago[1])})
    if day := _DAY.fullmatch(text):
        midnight = time.fromisoformat(f"00:00{day[2] or 'Z'}")
        return datetime.combine(date.fromisoformat(day[1]), midnight) + timedelta(days=is_end)
    if ":" not in text:
        raise ValueError
    moment = datetime.fromisoformat(text.upper())
    return moment.replace(tzinfo=moment.tzinfo or UTC)
