"""Tells when a report of usage is about a model's response that was returned from the record."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from safepoint.core.log.usage import ModelUsage


class ReturnedAgain:
    """A recorded result. The model calls whose token counts it holds were counted when they were made."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def take(self, usage: ModelUsage) -> bool:
        """Return whether the report's counts come from the result. Each number in it explains only one report."""
        counts = Counter(count for count in usage.tokens if count)
        if is_from_result := bool(counts) and counts <= self._numbers:
            self._numbers.subtract(counts)
        return is_from_result

    @functools.cached_property
    def _numbers(self) -> Counter[int]:
        return Counter(_whole_numbers(to_jsonable_python(self._result, bytes_mode="hex", fallback=str)))


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(each)
    elif type(value) is int:
        yield value
