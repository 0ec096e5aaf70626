"""One Redis connection that receives the messages of whichever channels are wanted at the time."""

import asyncio
from collections.abc import Callable
from typing import Any

from safepoint.adapters.redis.link import TIMEOUT_SECONDS
from safepoint.adapters.redis.problems import CONNECTION_ERRORS
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import Background
from safepoint.core.errors import Unavailable

_RECONNECT_SECONDS = 0.5
_HEARTBEAT_SECONDS = 2

OnMessage = Callable[[bytes], None]


class Subscriber:
    """A callback also gets an empty message whenever its subscription starts, as it may have missed some till then.

    It subscribes at any primary, as a cluster passes each message to every node.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._has_heard = False
        self._callbacks: dict[str, list[OnMessage]] = {}
        self._changed = asyncio.Event()
        self._background = Background()
        self._has_started = False

    def add(self, channel: str, callback: OnMessage) -> None:
        self._callbacks.setdefault(channel, []).append(callback)
        self._changed.set()
        if not self._has_started:
            self._has_started = True
            self._background.start(self._run())

    def remove(self, channel: str, callback: OnMessage) -> None:
        self._callbacks[channel].remove(callback)
        if not self._callbacks[channel]:
            del self._callbacks[channel]
            self._changed.set()

    async def _run(self) -> None:
        while True:
            while not self._callbacks:
                self._changed.clear()
                await self._changed.wait()
            try:
                await self._listen()
            except* (Unavailable, *CONNECTION_ERRORS):
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen(self) -> None:
        """Receive from one server, until it fails or the primaries change."""
        await self._wire.call(("PING",))  # Finds a primary that answers.
        topology = self._wire.topology
        changes, connection = topology.changes, topology.endpoint.connection(topology.locate(None))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.connect()
            async with asyncio.TaskGroup() as tasks:
                work = [tasks.create_task(each(connection)) for each in (self._keep_subscribed, self._receive)]
                await self._watch(connection, changes)
                for task in work:
                    task.cancel()
        finally:
            await connection.disconnect(nowait=True)

    async def _watch(self, connection: Any, changes: int) -> None:
        """Return once the connection is of no more use. A dead one is as silent as an idle one, so it is pinged."""
        while connection.is_connected and self._wire.topology.changes == changes:
            self._has_heard = False
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await connection.send_command("PING", check_health=False)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            # A subscribed connection cannot ask whether its server is still the primary, and this one does.
            await self._wire.call(("PING",))
            if not self._has_heard:
                return

    async def _keep_subscribed(self, connection: Any) -> None:
        subscribed: set[str] = set()
        while connection.is_connected:  # Or a command would reconnect, without the earlier subscriptions.
            self._changed.clear()
            wanted = set(self._callbacks)
            for command, channels in (("SUBSCRIBE", wanted - subscribed), ("UNSUBSCRIBE", subscribed - wanted)):
                if channels:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
                        await connection.send_command(command, *channels, check_health=False)
            # A channel that was dropped and wanted again meanwhile has stayed subscribed, so nothing was missed.
            subscribed = wanted
            await self._changed.wait()

    async def _receive(self, connection: Any) -> None:
        while True:
            message = await connection.read_response(timeout=10 * _HEARTBEAT_SECONDS)
            self._has_heard = True
            if isinstance(message, list) and len(message) == 3:  # Or it is the reply to a ping.
                kind, channel, content = message
                for callback in self._callbacks.get(channel.decode(), ()):
                    callback(content if kind == b"message" else b"")

    async def close(self) -> None:
        self._has_started = True  # So that nothing starts it afterwards.
        await self._background.close()
