"""Every test here runs on the memory adapters and on the real ones. Those of Redis run on a cluster too."""

import pytest

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.adapters.servers import server_backend, system_clock
from safepoint.local import temporary_stack
from tests.support.redis_groups import ClusteredRedis

_OF_REDIS = ("test_hot_tier.py", "test_contexts.py")


def pytest_generate_tests(metafunc):
    if "new_backend" in metafunc.fixturenames:
        on_cluster = metafunc.definition.path.name in _OF_REDIS and "test_the_store" not in metafunc.definition.name
        metafunc.parametrize("new_backend", ["memory", "real", *["cluster"] * on_cluster], indirect=True)


@pytest.fixture(scope="session")
def redis_cluster():
    with temporary_stack(start=False) as scratch, ClusteredRedis(scratch, shards=3) as cluster:
        yield cluster


@pytest.fixture
def new_backend(request):
    """All have three partitions, and leases of one second."""
    if request.param == "memory":
        servers = MemoryServers(system_clock, partitions=3)
        return lambda: servers.backend(lease_seconds=1)
    settings = request.getfixturevalue("settings")
    if request.param == "cluster":
        settings = settings.model_copy(update={"redis_url": request.getfixturevalue("redis_cluster").url})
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
