"""A client's connection on one event loop, which its runs and calls share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from safepoint.common.tasks import Background
from safepoint.core.errors import ConfigError, SafepointError, Unavailable
from safepoint.core.names import RunRef, check_name
from safepoint.core.policy.model import Policy
from safepoint.core.ports import STORED_TOPICS, Backend, Topic
from safepoint.sdk.customers.finding import Finder
from safepoint.sdk.customers.loaders import Loaders
from safepoint.sdk.ephemeral import EphemeralQueue
from safepoint.sdk.hints import Hints
from safepoint.sdk.unanswered import UnansweredCalls

_CATCH_UP_SECONDS = 2


class Connection:
    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        loaders: Loaders | None = None,
        phone_region: str | None = None,
        unanswered: UnansweredCalls | None = None,
    ) -> None:
        self.backend = backend
        self.policy = policy
        self.loaders = loaders or Loaders()
        self.phone_region = phone_region
        self.unanswered = unanswered or UnansweredCalls()
        self.is_in_replay = False  # Its servers are in memory, are empty, and last for one replayed turn.
        self.loop = asyncio.get_running_loop()
        self.ephemeral = EphemeralQueue(backend)
        self.hints = Hints(backend.hot)
        self.background = Background()
        self.finder = Finder(backend, self.loaders, phone_region, self.background)

    async def reach(self) -> None:
        """Fail early only if nothing could work, or Redis never can. Some calls need no Kafka, and some no Redis."""
        from safepoint.adapters.frozen import detach_if_frozen  # Not at the top, as it imports the drivers.

        backend = self.backend
        kafka = self.background.start(_attempt(backend.log.partitions(Topic.CHECKPOINTS)))
        no_redis, frozen = await asyncio.gather(_attempt(backend.hot.probe()), detach_if_frozen(backend))
        if isinstance(no_redis, ConfigError) and not frozen:
            raise no_redis
        if no_redis and not frozen and (error := await kafka):
            raise error

    async def persisted(self, topic: Topic, offsets: dict[int, int] | None = None) -> None:
        """Give the persister a moment to store what is acknowledged, so that a query sees the caller's own writes."""
        with contextlib.suppress(Unavailable):
            await self.require_persisted(topic, offsets, _CATCH_UP_SECONDS)

    async def require_persisted(self, topic: Topic, offsets: dict[int, int] | None, seconds: float) -> None:
        backend = self.backend
        try:
            async with asyncio.timeout(seconds):
                offsets = offsets or await backend.log.ends(topic)
                while True:
                    stored = await backend.store.offsets()
                    if all(stored.get((topic, partition), 0) >= end for partition, end in offsets.items()):
                        return
                    await asyncio.sleep(0.015)
        except TimeoutError:
            raise Unavailable(
                f"Postgres did not catch up with the log in {seconds:g} s. Check the persister, then try again."
            ) from None

    async def require_all_persisted(self, seconds: float) -> None:
        """Wait for runs, and for profiles with the holds and erasures among them: up to `seconds` for each."""
        for topic in STORED_TOPICS:
            await self.require_persisted(topic, None, seconds)

    async def close(self) -> None:
        """Close once every started effect has recorded its outcome, and every run that was left is released."""
        try:
            await self.background.finish_protected()
            await self.ephemeral.close()
        finally:
            await self.background.close()
            await self.backend.close()


class Calls:
    """The base of each group of the client's calls."""

    def __init__(self, connected: Callable[[], Connection], tenant: str) -> None:
        self._connected = connected
        self._default_tenant = tenant

    def _tenant(self, tenant: str | None) -> str:
        return self._default_tenant if tenant is None else check_name(tenant, "tenant")

    def _ref(self, run_id: str, tenant: str | None) -> RunRef:
        return RunRef(self._tenant(tenant), run_id)


async def _attempt(call: Awaitable[object]) -> SafepointError | None:
    try:
        await call
    except SafepointError as error:
        return error
    return None
