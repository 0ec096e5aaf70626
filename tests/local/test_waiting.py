"""The helpers that other tests wait with."""

import asyncio

import pytest

from tests.support.waiting import until, until_sync


async def test_the_first_truthy_value_is_returned():
    values = iter([None, 0, "sync", "", "async", [], "twin"])

    async def later():
        return next(values)

    assert await until(lambda: next(values)) == "sync"
    assert await until(later) == "async"
    assert until_sync(lambda: next(values)) == "twin"


async def test_a_condition_that_stays_false_or_hangs_fails_at_the_deadline():
    with pytest.raises(AssertionError, match=r"still gave \[\]"):
        until_sync(list, timeout=0.05)
    with pytest.raises(AssertionError, match="still gave None"):
        await until(asyncio.Event().wait, timeout=0.05)
