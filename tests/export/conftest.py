import pytest

from safepoint.testing import World


@pytest.fixture
async def world():
    async with World() as world:
        yield world
