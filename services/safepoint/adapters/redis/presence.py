"""Shows Redis that this process lives, so that others need not wait for its leases to expire once it has died.

The process subscribes to a channel of its own on every primary, and the operating system closes those connections when
it dies. It also registers as an owner, which tells `losses.py` whose connections to look for.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from redis.exceptions import AuthenticationError, NoPermissionError, ResponseError

from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.endpoint import Address, describe
from safepoint.adapters.redis.forks import forks_so_far, keep_from_children
from safepoint.adapters.redis.link import TIMEOUT_SECONDS
from safepoint.adapters.redis.problems import CONNECTION_ERRORS
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable

_PING_SECONDS = 1
# The pause between tries to connect doubles from the first to the second. Both are well within `ABSENCE_SECONDS`.
_RETRY_SECONDS_MIN = 0.005
_RETRY_SECONDS_MAX = 0.08
_REFUSED_SECONDS = 5
# A primary that was replaced may go on answering others for this long, and must not tell them of a death.
_FORMER_PRIMARY_SECONDS = 10

_logger = logging.getLogger("safepoint")


class Presence:
    def __init__(self, owner: str, commands: Commands, wire: Wire, on_connect: Callable[[], None]) -> None:
        self._owner, self._commands, self._wire, self._on_connect = owner, commands, wire, on_connect
        self._subscriptions: dict[Address, asyncio.Task[None]] = {}
        self._was_primary_at: dict[Address, float] = {}
        self._tried: set[Address] = set()
        self._registering = asyncio.Event()
        self._moves = 0  # How often the URL has come to lead to a server that has no subscription.
        self._has_warned = False
        self._background = Background()

    async def run(self, interval_seconds: float, on_registered: Callable[[], None]) -> None:
        """Stay subscribed and registered until this is cancelled. `on_registered` is called after each try."""
        loop = asyncio.get_running_loop()
        while True:
            self._registering.clear()
            try:
                await self._wire.topology.discover()
                if self._follow_primaries():
                    self._moves += not await self._wire.call(self._commands.register(self._owner))
                    on_registered()
            except Unavailable:
                on_registered()
            timer = loop.call_later(interval_seconds, self._registering.set)
            await self._registering.wait()
            timer.cancel()

    def _follow_primaries(self) -> bool:
        """Subscribe at each primary. Return False while the first tries are under way."""
        now, primaries = time.monotonic(), self._wire.topology.primaries
        for address in primaries:
            self._was_primary_at[address] = now
            if address not in self._subscriptions:
                self._subscriptions[address] = self._background.start(self._stay_subscribed(address))
        for address in [each for each, at in self._was_primary_at.items() if now - at > _FORMER_PRIMARY_SECONDS]:
            del self._was_primary_at[address]
            self._subscriptions.pop(address).cancel()
        return not self._tried.isdisjoint(primaries)

    async def _stay_subscribed(self, address: Address) -> None:
        """Close a connection only once it has been replaced, as Redis may merely be slow and would see a death."""
        current, pause = None, 0.0
        try:
            while True:
                began = time.monotonic()
                if new := await self._try_to_subscribe(address):
                    former, current = current, new
                    if former:
                        await former.disconnect(nowait=True)
                        self._on_connect()
                    self._registering.set()
                    await self._watch(current)
                    pause = pause if time.monotonic() - began < _RETRY_SECONDS_MAX else 0
                if pause:
                    await asyncio.sleep(pause)
                pause = min(max(2 * pause, _RETRY_SECONDS_MIN), _RETRY_SECONDS_MAX)
        finally:
            if current:
                await current.disconnect(nowait=True)

    async def _try_to_subscribe(self, address: Address) -> Any:
        """Return a connection that is subscribed, or None."""
        try:
            return await self._subscribe(address)
        except (ResponseError, AuthenticationError) as refusal:
            if isinstance(refusal, NoPermissionError) and not self._has_warned:
                self._has_warned = True
                _logger.warning(
                    "Redis at %s denied this user the channels %s*, so if this process dies, its runs wait for their "
                    "leases. Grant the rights that docs/operations/security.md lists.",
                    describe(address),
                    self._commands.owner_channels,
                )
            self._note_try(address)
            await asyncio.sleep(_REFUSED_SECONDS)
        except CONNECTION_ERRORS:
            pass
        finally:
            self._note_try(address)

    def _note_try(self, address: Address) -> None:
        if address not in self._tried:
            self._tried.add(address)
            self._registering.set()

    async def _subscribe(self, address: Address) -> Any:
        connection, forks = self._wire.topology.endpoint.connection(address), forks_so_far()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.connect()
                keep_from_children(connection._writer.get_extra_info("socket"))  # noqa: SLF001
                if forks != forks_so_far():
                    raise ConnectionError("A child may have inherited the connection.")
                channel = self._commands.owner_channels + self._owner
                await connection.send_command("SUBSCRIBE", channel, check_health=False)
                await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    async def _watch(self, connection: Any) -> None:
        """Return once the connection has closed, has left a ping unanswered, or may lead to the wrong server."""
        moves, has_pinged = self._moves, False
        with contextlib.suppress(*CONNECTION_ERRORS):
            while moves == self._moves:
                if await connection.read_response(timeout=_PING_SECONDS) is not None:
                    has_pinged = False
                elif has_pinged:
                    return
                else:
                    has_pinged = True
                    await connection.send_command("PING", check_health=False)

    async def deregister(self) -> None:
        """Say that this process leaves no lease behind, so that no host looks for its runs."""
        with contextlib.suppress(Unavailable):
            await self._wire.call(self._commands.deregister(self._owner))

    async def close(self) -> None:
        await self._background.close()
