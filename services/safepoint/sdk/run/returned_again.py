"""Tells when a report of usage is about a model's response that an effect returned from the record."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from safepoint.core.log.usage import ModelUsage


def repeats(usage: ModelUsage, recorded_result: Any) -> bool:
    """Whether the report's token counts come from this result, so that its call was counted when it was made."""
    counts = {count for count in usage.tokens if count}
    return bool(counts) and counts <= set(
        _whole_numbers(to_jsonable_python(recorded_result, bytes_mode="hex", fallback=str))
    )


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(each)
    elif type(value) is int:
        yield value
