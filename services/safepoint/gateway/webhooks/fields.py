"""Picks values out of a vendor's event. Whatever is absent or has another shape is None: vendors add event types."""

import re
from collections.abc import Container
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.gateway.bodies import parse_json
from safepoint.gateway.problems import Refused

# The most in one request, which must be read and published within the vendor's deadline.
EVENTS_MAX = 10_000

_INSTANT = TypeAdapter(AwareDatetime)
# A value that does not look like this may be an address or a message in the wrong field.
_SAFE_TO_QUOTE = re.compile(r"(?!.*\d{3})[A-Za-z][\w.:{}-]{0,79}", re.ASCII)
_HEADER_KEYWORDS_MAX = 10


def json_object(body: bytes) -> dict[str, Any]:
    if not isinstance(event := parse_json(body), dict):
        raise InvalidArgument("The body must be one JSON object. Send the event as the vendor made it.")
    return event


def batch(events: list[Any]) -> list[Any]:
    if len(events) > EVENTS_MAX:
        raise Refused(413, "body_too_large", f"Send at most {EVENTS_MAX:,} events at once.")
    return events


def field(event: Any, *path: str) -> Any:
    for name in path:
        event = event.get(name) if isinstance(event, dict) else None
    return event


def text(event: Any, *path: str) -> str | None:
    """Return the text or whole number at `path` as stripped text, or None if that is empty."""
    value = field(event, *path)
    return str(value).strip() or None if type(value) in (str, int) else None


def instant(event: Any, *path: str) -> datetime | None:
    """Return the time at `path`, given in ISO 8601 or in seconds or milliseconds since 1970."""
    try:
        return _INSTANT.validate_python(field(event, *path))
    except ValidationError:
        return None


class UnknownKeyword(NamedTuple):
    field: str
    value: str | None  # None if the field is absent, or holds no text.


class Keywords:
    def __init__(self) -> None:
        self._unknown: dict[UnknownKeyword, None] = {}  # A set that keeps its order.

    @property
    def unknown(self) -> list[UnknownKeyword]:
        return list(self._unknown)

    def read(self, event: Any, *path: str, known: Container[str] | re.Pattern[str], optional: bool = False) -> str:
        """Return the keyword at `path` in lower case, and collect it unless it is `known`.

        An absent keyword is collected too, unless it is `optional`. Vendors' own samples spell one keyword in several
        cases, so write `known` in lower case.
        """
        value = text(event, *path)
        keyword = (value or "").lower()
        is_known = known.fullmatch(keyword) if isinstance(known, re.Pattern) else keyword in known
        if not is_known and not (optional and field(event, *path) in (None, "")):
            self._unknown[UnknownKeyword(".".join(path), value)] = None
        return keyword

    def as_header(self) -> str:
        """Return `field=value` for each unknown keyword, or only the field if its value is not safe to quote."""
        named = (
            f"{name}={value}" if value and _SAFE_TO_QUOTE.fullmatch(value) else name for name, value in self._unknown
        )
        return ", ".join(list(dict.fromkeys(named))[:_HEADER_KEYWORDS_MAX])
