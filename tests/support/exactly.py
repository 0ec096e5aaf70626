"""A strict comparer for tests. It shares no code with the product's."""

import dataclasses
import datetime as dt
from collections import deque
from typing import Any

from pydantic import BaseModel


def exactly(value: Any) -> Any:
    """Describe all that code can observe of a value, so that `==` on two descriptions misses nothing."""
    kind = type(value)
    if isinstance(value, BaseModel):
        return kind, exactly(dict(sorted(vars(value).items()))), exactly(value.model_extra)
    if dataclasses.is_dataclass(value):
        return kind, [exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return kind, getattr(value, "default_factory", None), [(exactly(k), exactly(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), [exactly(each) for each in value]
    if isinstance(value, set | frozenset):
        return kind, sorted((exactly(each) for each in value), key=repr)
    if isinstance(value, dt.datetime | dt.time):
        zone = value.tzinfo
        seasons = zone and [zone.utcoffset(dt.datetime(2026, month, 1)) for month in (1, 7)]
        name = (value.tzname() or "").removeprefix("UTC").strip("+-:0123456789")
        return kind, value.isoformat(), value.fold, seasons, name
    return kind, repr(value)
