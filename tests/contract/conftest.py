"""Every test here runs on the memory adapters and on the real ones."""

import pytest

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.adapters.servers import server_backend, system_clock


@pytest.fixture(params=["memory", "real"])
def new_backend(request):
    """Both have three partitions, and leases of one second."""
    if request.param == "memory":
        servers = MemoryServers(system_clock, partitions=3)
        return lambda: servers.backend(lease_seconds=1)
    settings = request.getfixturevalue("settings")
    return lambda: server_backend(settings)


@pytest.fixture
async def backend(new_backend):
    opened = new_backend()
    yield opened
    await opened.close()


@pytest.fixture
async def other(new_backend):
    """A second process's."""
    opened = new_backend()
    yield opened
    await opened.close()
