"""Knows which server has each key: the URL's own, the primary that Sentinels name, or a cluster's node."""

import asyncio
import math
import random
import time
from enum import StrEnum

from redis.crc import key_slot

from safepoint.adapters.redis.discovery import Sentinels, read_cluster
from safepoint.adapters.redis.endpoint import Address, Endpoint
from safepoint.adapters.redis.link import Link
from safepoint.adapters.redis.problems import unsuitable
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable

# After a failover that an operator asked for, the old primary goes on answering for some seconds.
_SENTINEL_POLL_SECONDS = 1
# While a server is down every call fails, and each would ask again.
_REFRESH_GAP_SECONDS = 0.5


class Mode(StrEnum):
    SINGLE = "single"
    SENTINEL = "sentinel"
    CLUSTER = "cluster"


def slot_of(key: str) -> int:
    return key_slot(key.encode())


class Topology:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.mode: Mode | None = None  # None until a server has answered.
        self.primaries: list[Address] = []
        self.changes = 0  # How often the primaries have changed, or one was found to be a replica.
        self._slots: dict[int, Address] = {}
        self._nodes: list[Address] = []
        self._suspect: Address | None = None
        self._sentinels = Sentinels(endpoint) if endpoint.primary_name else None
        self._seeds = [] if self._sentinels else [Link(endpoint, each) for each in endpoint.addresses]
        self._background = Background()
        self._refreshing: asyncio.Task[Unavailable | None] | None = None
        self._refreshed_at = -math.inf

    async def discover(self) -> Mode:
        """Return the mode, once it is known where the primaries are."""
        while self.mode is None:
            await self.refresh()
        return self.mode

    def locate(self, key: str | None) -> Address:
        """Return the primary that has the key. Any primary serves a command with no key, or redirects it."""
        if self.mode is Mode.CLUSTER and key is not None:
            return self._slots.get(slot_of(key), self.primaries[0])
        if self.mode is Mode.SENTINEL and time.monotonic() - self._refreshed_at > _SENTINEL_POLL_SECONDS:
            self._start_refresh()
        return self.primaries[0]

    def layout(self) -> tuple[set[Address], dict[int, Address]]:
        """Return a copy of the primaries, and of each slot's primary."""
        return set(self.primaries), dict(self._slots)

    def note_moved(self, slot: int, address: Address) -> None:
        self._slots[slot] = address
        if address not in self.primaries:
            self._set_primaries([*self.primaries, address])
        self.note_failure(None)  # Slots seldom move alone.

    def note_demoted(self) -> None:
        self.changes += 1

    def note_failure(self, address: Address | None) -> None:
        """Look again, in the background, as another server may have taken the place of this one."""
        if self.mode is Mode.SINGLE:
            return
        self._suspect = address
        self.primaries.sort(key=lambda each: each == address)
        if time.monotonic() - self._refreshed_at > _REFRESH_GAP_SECONDS:
            self._start_refresh()

    def forget(self) -> None:
        """Start again from the URL, which has come to lead to another kind of server."""
        self.mode = None

    async def wait_for_refresh(self, seconds: float) -> None:
        if self._refreshing is not None:
            await asyncio.wait([self._refreshing], timeout=seconds)

    async def refresh(self) -> None:
        refreshing = self._start_refresh()
        await asyncio.wait([refreshing])
        if refreshing.cancelled():
            raise Unavailable("The client was closed while this call waited.")
        if error := refreshing.result():
            raise type(error)(str(error))  # Each caller gets its own, or one traceback would grow with them all.

    def _start_refresh(self) -> asyncio.Task[Unavailable | None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = self._background.start(self._try_refresh())
        return self._refreshing

    async def _try_refresh(self) -> Unavailable | None:
        try:
            if self._sentinels:
                self._set_primaries([await self._sentinels.primary()])
                self.mode = Mode.SENTINEL
            elif self.mode is Mode.CLUSTER:
                # The URL's hosts too, as every node may have a new address.
                known = dict.fromkeys([*self._nodes, *self.endpoint.addresses])
                await self._read_cluster([each for each in known if each != self._suspect] or [*known])
            else:
                await self._greet_seeds()
        except Unavailable as error:
            return error
        finally:
            self._refreshed_at = time.monotonic()
        return None

    async def _greet_seeds(self) -> None:
        """Learn the mode from the first of the URL's hosts that answers."""
        for seed in self._seeds:
            try:
                await seed.send([])
            except Unavailable:
                if seed is self._seeds[-1]:
                    raise
                continue
            await seed.close()
            if seed.greeting.get(b"mode") == b"sentinel":
                problem = "is a Sentinel. Write SAFEPOINT_REDIS_URL as redis+sentinel://HOST:PORT,HOST:PORT/NAME."
                raise unsuitable(seed.address, problem)
            if seed.greeting.get(b"mode") == b"cluster":
                await self._read_cluster([seed.address])
                self.mode = Mode.CLUSTER
            elif len(self._seeds) > 1:
                problem = "is in no cluster, and SAFEPOINT_REDIS_URL lists several hosts. List only the primary."
                raise unsuitable(seed.address, problem)
            else:
                self._set_primaries([seed.address])
                self.mode = Mode.SINGLE
            return

    async def _read_cluster(self, nodes: list[Address]) -> None:
        self._slots, self._nodes = await read_cluster(self.endpoint, nodes)
        self._set_primaries([*set(self._slots.values())])

    def _set_primaries(self, primaries: list[Address]) -> None:
        if set(primaries) != set(self.primaries):
            # Shuffled, so that the processes' subscriptions spread over a cluster.
            self.primaries = random.SystemRandom().sample(primaries, len(primaries))
            self.changes += 1

    async def close(self) -> None:
        await self._background.close()
        for seed in self._seeds:
            await seed.close()
        if self._sentinels:
            await self._sentinels.close()
