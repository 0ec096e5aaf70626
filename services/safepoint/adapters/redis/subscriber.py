"""One Redis connection that receives the messages of whichever channels are wanted at the time."""

import asyncio
from collections.abc import Callable
from typing import Any

from safepoint.adapters.redis.wire import CONNECTION_ERRORS, TIMEOUT_SECONDS, make_connection
from safepoint.common.tasks import Background
from safepoint.settings import Settings

_RECONNECT_SECONDS = 0.5
_SILENCE_SECONDS = 30

OnMessage = Callable[[bytes], None]


class Subscriber:
    """A callback also gets an empty message whenever its subscription starts, as it may have missed some till then."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        connection = make_connection(self._settings)
        while True:
            while not self._callbacks:
                self._changed.clear()
                await self._changed.wait()
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await connection.connect()
                async with asyncio.TaskGroup() as tasks:
                    subscribing = tasks.create_task(self._keep_subscribed(connection))
                    await self._receive(connection)
                    subscribing.cancel()
            except* CONNECTION_ERRORS:
                await asyncio.sleep(_RECONNECT_SECONDS)
            finally:
                await connection.disconnect(nowait=True)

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
        """Return after a silence, as a dead connection is silent too."""
        while message := await connection.read_response(timeout=_SILENCE_SECONDS):
            kind, channel, content = message
            for callback in self._callbacks.get(channel.decode(), ()):
                callback(content if kind == b"message" else b"")

    async def close(self) -> None:
        self._has_started = True  # So that nothing starts it afterwards.
        await self._background.close()
