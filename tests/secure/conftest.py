import asyncio

import pytest

from safepoint.admin.migrate import migrate
from safepoint.local import temporary_stack
from tests.secure.rights import grant_kafka, grant_postgres, grant_redis, grant_tables
from tests.secure.servers import Secured


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Servers with TLS and passwords, the users of docs/operations/security.md, and the namespace `safepoint`."""
    with temporary_stack(start=False) as stack:
        servers = Secured(stack, tmp_path_factory.mktemp("certificates"))
        stack.up()
        grant_kafka(stack.environment()["SAFEPOINT_KAFKA"])
        grant_redis(stack.redis.url)
        asyncio.run(_migrate(servers))
        yield servers


async def _migrate(servers):
    await grant_postgres(servers.stack.postgres.url)
    await migrate(servers.settings("operator"), partitions=2, sync=False)
    await grant_tables(servers.stack.postgres.url)
