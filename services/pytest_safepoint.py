"""The pytest plugin. It is outside the package, so that only tests that use `world` import safepoint."""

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
