"""The pytest plugin. It stands outside the package, so that a test run that does not use it imports none of that."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from safepoint.testing import World

fixture: Any
try:
    from pytest_asyncio import fixture
except ImportError:  # AnyIO's plugin runs plain fixtures.
    fixture = pytest.fixture


@fixture  # type: ignore[untyped-decorator]
async def world() -> AsyncIterator["World"]:
    """Safepoint in memory: `world.sp` is a connected client, and the consumers and a worker are running."""
    from safepoint.testing import World

    async with World() as started:
        yield started
