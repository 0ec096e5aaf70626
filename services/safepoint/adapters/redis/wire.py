"""Sends each command to the Redis server that has its key, and follows failovers and slots that move."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    MovedError,
    OutOfMemoryError,
    ResponseError,
    TryAgainError,
)

from safepoint.adapters.redis.commands import IN_DOUBT, Command, key_of_command
from safepoint.adapters.redis.endpoint import Address, Endpoint, describe
from safepoint.adapters.redis.link import TIMEOUT_SECONDS, Link
from safepoint.adapters.redis.problems import Unsuitable, failure
from safepoint.adapters.redis.topology import Mode, Topology, slot_of
from safepoint.common.tasks import Background, batched
from safepoint.core.errors import Unavailable
from safepoint.settings import Settings

Item = TypeVar("Item")

_MOVING_SLOT_POLL_SECONDS = 0.02
_REFRESH_WAIT_SECONDS = 0.1


class OutOfMemory(Unavailable):
    """Redis refused a write because it is full."""


class Wire:
    """Routes commands over one connection to each primary, so a shard that hangs delays only its own keys."""

    def __init__(
        self, settings: Settings, shared: Topology | None = None, timeout_seconds: float = TIMEOUT_SECONDS
    ) -> None:
        self.topology = shared or Topology(Endpoint(settings))
        self._owns_topology = shared is None
        self._timeout_seconds = timeout_seconds
        self._links: dict[Address, Link] = {}
        self._changes = 0
        self._background = Background()

    async def call(self, command: Command, *, at: Address | None = None, is_alone: bool = False) -> Any:
        """Send a command that may run twice. A second try replaces a connection that a restart or failover left."""
        try:
            return await self.call_once(command, at=at, is_alone=is_alone)
        except (Unsuitable, OutOfMemory):
            raise
        except Unavailable:
            if self.topology.mode is None and self.topology.endpoint.primary_name:
                raise  # Each Sentinel has been asked twice.
            return await self.call_once(command, at=at, is_alone=is_alone)

    async def call_once(self, command: Command, *, at: Address | None = None, is_alone: bool = False) -> Any:
        """Return the command's reply, or raise `Unavailable`. It is sent again only if it is known not to have run.

        `at` chooses the primary. `is_alone` promises that no other call overlaps this one, which saves a queue.
        """
        topology, deadline = self.topology, None
        while True:
            if topology.mode is None:
                await topology.discover()
            address = at or topology.locate(key_of_command(command))
            link = self._link(address)
            try:
                reply = (await link.send([command]))[0] if is_alone else await link.enqueue(command)
            except Unavailable:
                await self._look_again(address)
                raise
            if not isinstance(reply, ResponseError):
                if reply == IN_DOUBT:
                    await self._require_primary(link)
                return reply
            deadline = deadline or time.monotonic() + TIMEOUT_SECONDS
            if time.monotonic() > deadline or not await self._follow(address, reply):
                error = failure(topology.endpoint, address, reply)
                raise OutOfMemory(str(error)) if isinstance(reply, OutOfMemoryError) else error

    async def _follow(self, address: Address, refusal: ResponseError) -> bool:
        """Learn from a refusal, and return whether to send the command again."""
        if self.topology.mode is Mode.SINGLE and isinstance(refusal, AskError | ClusterCrossSlotError):
            self.topology.forget()
            return False
        if not isinstance(refusal, AskError | TryAgainError):
            if not isinstance(refusal, OutOfMemoryError):
                await self._look_again(address)
            return False
        if isinstance(refusal, MovedError):
            self.topology.note_moved(refusal.slot_id, (refusal.host or address[0], refusal.port))
        else:
            # ASK is not followed. Until the move ends, the node that is to have the slot has its old incarnation,
            # under which a key that once left it would count again. Redis refuses most scripts there in any case.
            await asyncio.sleep(_MOVING_SLOT_POLL_SECONDS)
        return True

    async def _look_again(self, address: Address) -> None:
        if self.topology.mode is not Mode.SINGLE:
            self.topology.note_failure(address)
            await self.topology.wait_for_refresh(_REFRESH_WAIT_SECONDS)

    async def _require_primary(self, link: Link) -> None:
        """Raise unless the Sentinels or the URL still lead to this server, which has lost its replicas.

        A cluster's primary steps down by itself.
        """
        if self.topology.mode is Mode.SENTINEL:
            await self.topology.refresh()
            is_primary = link.address in self.topology.primaries
        else:
            is_primary = self.topology.mode is Mode.CLUSTER or not link.reopen_unless_fresh()
        if not is_primary:
            raise Unavailable(f"Redis at {describe(link.address)} may have been replaced by a failover. Try again.")

    def note_lease_gone(self) -> None:
        """Follow the URL again, as the lease may be on a new primary while this connection is to the old one."""
        if self.topology.mode is Mode.SINGLE:
            for link in self._links.values():
                link.reopen_unless_fresh()

    async def batches(self, items: Sequence[Item], key: Callable[[Item], str], size: int) -> list[Sequence[Item]]:
        """Split items into groups whose keys one script may use. On a cluster, those must be in one slot."""
        if not items or await self.topology.discover() is not Mode.CLUSTER:
            return list(batched(items, size))
        slots: dict[int, list[Item]] = {}
        for item in items:
            slots.setdefault(slot_of(key(item)), []).append(item)
        return [batch for together in slots.values() for batch in batched(together, size)]

    def _link(self, address: Address) -> Link:
        topology = self.topology
        if self._changes != topology.changes:
            self._changes = topology.changes
            for former in self._links.keys() - set(topology.primaries):
                self._background.protect(self._links.pop(former).close())
        if address not in self._links:
            self._links[address] = Link(topology.endpoint, address, topology.note_demoted, self._timeout_seconds)
        return self._links[address]

    async def close(self) -> None:
        if self._owns_topology:
            await self.topology.close()
        await self._background.finish_protected()
        while self._links:
            await self._links.popitem()[1].close()
