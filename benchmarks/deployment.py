"""One namespace of safepoint: its client, its consumers as processes, and how far they have got."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

import asyncpg
import httpx2
from aiokafka.admin import AIOKafkaAdminClient
from redis.asyncio import Redis

from benchmarks.processes import Child, python_module
from benchmarks.timing import check, until
from safepoint import Safepoint
from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.servers import server_backend
from safepoint.admin.migrate import migrate
from safepoint.core.names import DEFAULT_TENANT, RunRef
from safepoint.core.ports import Topic
from safepoint.settings import Settings

CONSUMERS = ("persister", "tracer", "gate", "hydrator", "notifier")
PARTITIONS = 12
# A new host reads the running runs for a while, and a connection that then idles publishes its counts 10 s later.
HOST_START_SECONDS = 14
_PAGES_READ = """
SELECT sum(heap_blks_hit + heap_blks_read + coalesce(idx_blks_hit + idx_blks_read, 0))::bigint
FROM pg_statio_user_tables WHERE schemaname = current_schema()
"""


@contextlib.asynccontextmanager
async def kafka_admin(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


class Deployment:
    def __init__(self, settings: Settings, sink: str, exits: contextlib.AsyncExitStack) -> None:
        self.settings = settings
        self.sp = Safepoint(**settings.model_dump())
        # The observer has connections of its own, so that it never queues behind the client that is measured.
        self.backend = server_backend(settings)
        self.redis = Redis.from_url(settings.redis_url)
        self.postgres: Any = None
        self.consumers: list[Child] = []
        self._sink = f"{sink}/{settings.namespace}"
        self._http = httpx2.AsyncClient(trust_env=False)
        self._exits = exits

    async def connect(self, *, sync: bool = False) -> None:
        await migrate(self.settings, partitions=PARTITIONS, sync=sync)
        schema = {"search_path": self.settings.namespace}
        self.postgres = await asyncpg.connect(self.settings.postgres_url, server_settings=schema)
        for close in (self.postgres.close, self.backend.close, self.redis.aclose, self._http.aclose):
            self._exits.push_async_callback(close)
        await self._exits.enter_async_context(self.sp)

    async def spawn(self, *arguments: str) -> Child:
        """`python -m ARGUMENTS`, until the deployment ends."""
        environment = self.settings.as_environment() | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._sink,
            "SAFEPOINT_HANDOFF_URL": f"{self._sink}/handoffs",
            "SAFEPOINT_HANDOFF_SECRET": base64.b64encode(secrets.token_bytes(32)).decode(),
            "no_proxy": "127.0.0.1",
        }
        return await self._exits.enter_async_context(python_module(*arguments, environment=environment))

    async def serve(self, *names: str) -> list[Child]:
        started = [await self.spawn("safepoint", "serve", name) for name in names]
        for child in started:
            await child.says(r"\bready\b")
        self.consumers += started
        return started

    async def written(self, topic: Topic) -> int:
        bounds = await asyncio.gather(*(self.backend.log.bounds(topic, each) for each in range(PARTITIONS)))
        return sum(end for _, end in bounds)

    async def stored(self, topic: Topic = Topic.CHECKPOINTS) -> int:
        return sum(offset for (each, _), offset in (await self.backend.store.offsets()).items() if each is topic)

    async def pages_read(self) -> int:
        return int(await self.postgres.fetchval(_PAGES_READ))

    async def spans(self) -> int:
        return int((await self._http.get(f"{self._sink}/v1/traces")).text)

    async def webhooks(self) -> int:
        return int((await self._http.get(f"{self._sink}/handoffs")).text)

    async def persisted(self, topic: Topic = Topic.CHECKPOINTS) -> None:
        """Offsets are stored in the same transaction as the rows."""
        written = await self.written(topic)

        async def caught_up() -> bool:
            return await self.stored(topic) >= written

        await until(caught_up, "the persister catches up", every=0.004)

    async def exported(self) -> None:
        written = await self.written(Topic.CHECKPOINTS) + await self.written(Topic.STEPS)

        async def caught_up() -> bool:
            return await self.spans() >= written

        await until(caught_up, "the tracer catches up")
        for child in self.consumers:
            child.check_alive()

    async def drop_hot_copy(self, run_id: str) -> None:
        """Leave a released run as a crash does once its lease has expired: with nothing in Redis."""
        key = Commands(self.settings).key(RunRef(DEFAULT_TENANT, run_id).key, "hot")
        check(await self.redis.delete(key), "a released run has a hot copy")


@contextlib.asynccontextmanager
async def deploy(settings: Settings, sink: str, *consumers: str, sync: bool = False) -> AsyncIterator[Deployment]:
    async with contextlib.AsyncExitStack() as exits:
        deployment = Deployment(settings, sink, exits)
        await deployment.connect(sync=sync)
        await deployment.serve(*consumers)
        yield deployment
