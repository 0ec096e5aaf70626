"""Picks values out of a vendor's event. Whatever is absent or has another shape is None: vendors add event types."""

from datetime import datetime
from typing import Any

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.gateway.bodies import parse_json
from safepoint.gateway.problems import Refused

# The most in one request, which must be read and published within the vendor's deadline.
EVENTS_MAX = 10_000

_INSTANT = TypeAdapter(AwareDatetime)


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
