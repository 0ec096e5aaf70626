"""HTTP clients that are slow or stop, for a server on loopback that the test has started."""

import asyncio
import contextlib

from tests.support.waiting import until


class SlowClient(asyncio.Protocol):
    def __init__(self):
        self.received, self.is_closed = b"", False

    def data_received(self, data):
        self.received += data

    def connection_lost(self, exc):
        self.is_closed = True

    @property
    def status(self):
        return int(self.received.split()[1]) if self.received else None

    async def answered(self):
        return await until(lambda: self.status)


class SlowClients(contextlib.AsyncExitStack):
    """Closes its connections at the end of the block."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    async def send(self, data, *, trickle=False, reads=True):
        """Send these bytes on a new connection. With `trickle`, go on with a byte now and then."""
        transport, client = await asyncio.get_running_loop().create_connection(SlowClient, "127.0.0.1", self._port)
        self.callback(transport.abort)
        if not reads:
            transport.pause_reading()
        transport.write(data)

        async def keep_sending():
            while not transport.is_closing():
                transport.write(b"x")
                await asyncio.sleep(0.02)

        if trickle:
            self.callback(asyncio.create_task(keep_sending()).cancel)
        return client

    async def upload(self, path, size, headers=None, *, unsent=0):
        """Post a body of spaces, but for its last `unsent` bytes."""
        fields = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nContent-Length: {size}\r\n{fields}\r\n"
        return await self.send(head.encode() + b" " * (size - unsent))
