"""Hot tiers on Redis servers of a test's own, with no Kafka and no Postgres."""

import asyncio
import contextlib
import secrets

from safepoint.adapters.redis.hot import RedisHotTier
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Lease
from safepoint.settings import Settings
from tests.secure.certificates import Authority
from tests.support.redis_groups import Tls
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def hot_tiers(url, count=2, **changes):
    """As many processes, in a new namespace."""
    settings = Settings(
        **{"redis_url": url, "namespace": f"test_{secrets.token_hex(6)}", "lease_seconds": 30} | changes
    )
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(contextlib.aclosing(_Closing(settings))) for _ in range(count)]


class _Closing(RedisHotTier):
    aclose = RedisHotTier.close


def key_name(hot, owner, part):
    return hot._commands.key(owner, part)


def lease_on(key):
    return Lease(key, secrets.token_hex(16))


def new_tls(folder):
    authority = Authority(folder, "ours")
    return Tls(*authority.issue("server"), authority.file)


async def eventually(call, timeout=30):
    """Repeat a call until it is available and gives a truthy value, and return that."""

    async def attempt():
        with contextlib.suppress(Unavailable):
            return await call()

    return await until(attempt, timeout)


async def leave_hot_copy(hot, key, copy):
    lease = lease_on(key)
    assert await hot.acquire(lease)
    await hot.release(lease, copy)


async def stage(hot, key, value=b"context"):
    (ticket,) = await hot.contexts.tickets([key])
    return await hot.contexts.stage([(ticket, value)], 600)


async def hears_hints(speaker, heard):
    """Return once a listener, which appends to `heard`, gets a new hint."""
    word = secrets.token_hex(4)

    async def is_heard():
        await speaker.hint([word])
        return word in heard

    await eventually(is_heard)


class MovableAddress:
    """Stands for a DNS name or a Kubernetes Service: new connections go to `target`, and open ones stay as they are."""

    def __init__(self, target):
        self.target = target
        self._relays = {}
        self._silenced = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"redis://:{self.target.password}@127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writers in self._relays.values():
            for writer in writers:
                writer.close()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def silence(self):
        """Drop what the open connections send, as a load balancer does that has forgotten them."""
        self._silenced |= set(self._relays)

    async def _relay(self, reader, writer):
        relay = asyncio.current_task()

        async def copy(source, sink):
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(65536):
                    if relay not in self._silenced:
                        sink.write(data)

        with contextlib.suppress(OSError), contextlib.closing(writer):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.target.port)
            self._relays[relay] = writer, server_writer
            await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))
