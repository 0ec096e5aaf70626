"""Starts what both demos run on: a fresh namespace, its consumers, the stand-in bank and a collector."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from safepoint.adapters.servers import server_backend
from safepoint.admin.migrate import migrate
from safepoint.common.scanning import unstored_records, whole_topic
from safepoint.core.log.codec import read_record
from safepoint.core.log.records import Status
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.ports import Backend, Topic
from safepoint.sdk.client import Safepoint
from safepoint.settings import Settings
from safepoint.tools.demo.bank import Bank, running_bank
from safepoint.tools.demo.collector import Collector, running_collector
from safepoint.tools.demo.processes import SAFEPOINT, Child, start_python

_PARTITIONS = 3
_POLL_SECONDS = 0.05
_STALL_SECONDS = 60


@dataclass(frozen=True)
class Stage:
    settings: Settings
    sp: Safepoint
    backend: Backend
    bank: Bank
    collector: Collector
    consumers: dict[str, Child]

    async def checkpoints_on_topics(self) -> set[str]:
        """Read the id of every record of every tier from Kafka."""
        log, topics = self.backend.log, (Topic.CHECKPOINTS, Topic.STEPS)
        return {read_record(message).id for topic in topics async for message in whole_topic(log, topic)}

    async def unpersisted(self) -> int:
        """Count the log's records that have yet to reach Postgres."""
        return await unstored_records(self.backend, await self.backend.log.ends(Topic.CHECKPOINTS))

    async def catch_up(self, checkpoints: set[str]) -> None:
        """Wait for the persister and the tracer. Spans that never come are left for the caller to count."""

        async def untraced() -> int:
            return len(checkpoints - self.collector.spans.copy().keys())

        if await self.drain(self.consumers["persister"], self.unpersisted):
            raise self.consumers["persister"].failure("stopped storing checkpoints")
        await self.drain(self.consumers["tracer"], untraced)

    async def wait_for_end(self, run: str) -> None:
        """Wait for a run to complete. One that does not is left for the caller to report."""
        deadline = time.monotonic() + _STALL_SECONDS
        while await self.sp.status(run) is not Status.COMPLETED and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def drain(self, child: Child, backlog: Callable[[], Awaitable[int]]) -> int:
        """Wait while a process's backlog shrinks, and return what is left of it."""
        least, since = None, time.monotonic()
        while left := await backlog():
            if child.process.returncode is not None:
                raise child.failure(f"ended with status {child.process.returncode}")
            if least is None or left < least:
                least, since = left, time.monotonic()
            elif time.monotonic() - since > _STALL_SECONDS:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return left


def fresh_settings(servers: Settings) -> Settings:
    """Return settings for a new namespace, without the user's tenant, policy, or loaders, which call real systems."""
    defaults = {"tenant": DEFAULT_TENANT, "config": Path(os.devnull), "loaders": None}
    return servers.model_copy(update={"namespace": f"demo_{secrets.token_hex(4)}", **defaults})


@contextlib.asynccontextmanager
async def open_stage(settings: Settings) -> AsyncIterator[Stage]:
    await migrate(settings, partitions=_PARTITIONS)
    async with contextlib.AsyncExitStack() as stack:
        backend = server_backend(settings)
        stack.push_async_callback(backend.close)
        await backend.hot.owned(["ping"])  # `migrate` has tried the other two servers.
        sp = await stack.enter_async_context(Safepoint(**settings.model_dump()))
        collector = stack.enter_context(running_collector())
        bank = await stack.enter_async_context(running_bank())
        consumers: dict[str, Child] = {}
        stack.push_async_callback(lambda: asyncio.gather(*(child.stop() for child in consumers.values())))
        environment = settings.as_environment() | collector.environment
        for name in ("hydrator", "persister", "gate", "tracer"):
            consumers[name] = await start_python(name, *SAFEPOINT, "serve", name, env=environment)
        for child in consumers.values():
            await child.expect("ready")
        yield Stage(settings, sp, backend, bank, collector, consumers)
