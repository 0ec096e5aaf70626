"""Tells who has a review open, across copies of the console. If Redis is slow or down, nobody has."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from safepoint.apps.console.visit import Visit
from safepoint.core.errors import SafepointError
from safepoint.core.names import find_person, key_of

T = TypeVar("T")

# A page renews its entry every 20 s, but a browser runs a hidden tab's timers only once a minute.
OPEN_SECONDS = 90
_PATIENCE_SECONDS = 1


async def enter(visit: Visit, review_id: str) -> str | None:
    """Note that the viewer has the review open. If a colleague had it first, return their name instead."""
    name = visit.viewer.name
    entering = visit.backend.hot.viewers.enter(_key(visit, review_id), name, OPEN_SECONDS)
    return _unless_own(visit, await _or_else(entering, name))


async def leave(visit: Visit, review_id: str) -> None:
    await _or_else(visit.backend.hot.viewers.leave(_key(visit, review_id), visit.viewer.name), None)


async def colleagues(visit: Visit, review_ids: Sequence[str]) -> dict[str, str]:
    """Return the names of the others who have these reviews open, by review."""
    names = await _or_else(visit.backend.hot.viewers.of([_key(visit, each) for each in review_ids]), [])
    return {each: other for each, name in zip(review_ids, names, strict=False) if (other := _unless_own(visit, name))}


def _key(visit: Visit, review_id: str) -> str:
    return key_of("viewer", visit.viewer.tenant, review_id)


def _unless_own(visit: Visit, name: str | None) -> str | None:
    return None if find_person(name, [visit.viewer.name]) else name


async def _or_else(call: Awaitable[T], fallback: T) -> T:
    try:
        return await asyncio.wait_for(call, _PATIENCE_SECONDS)
    except (SafepointError, TimeoutError):
        return fallback
