"""These tests stop and freeze servers, so they share a stack that no other test uses."""

import asyncio
import contextlib
import secrets

import psutil
import pytest

from safepoint.admin.migrate import migrate
from safepoint.local import temporary_stack


@pytest.fixture(scope="package")
def stack():
    with temporary_stack() as private:
        yield private


@pytest.fixture
async def settings(stack):
    await asyncio.to_thread(stack.up)
    fresh = stack.settings(namespace=f"test_{secrets.token_hex(6)}", lease_seconds=1)
    await migrate(fresh, partitions=2, sync=False)
    return fresh


@contextlib.asynccontextmanager
async def _killed(server):
    await asyncio.to_thread(server.kill)
    yield
    await asyncio.to_thread(server.start)


@contextlib.asynccontextmanager
async def _frozen(server):
    """It accepts connections and never answers, which is worse than being down."""
    parent = psutil.Process(server.pid)
    parent.suspend()
    processes = [parent, *parent.children(recursive=True)]
    try:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.suspend()
        yield
    finally:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()


@pytest.fixture(params=[_killed, _frozen], ids=["killed", "frozen"])
def down(request):
    return request.param
