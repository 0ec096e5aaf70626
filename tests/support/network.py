"""Loopback endpoints that fail as networks do: in silence."""

import asyncio
import contextlib
import socket

from safepoint.local.ports import HOST


@contextlib.contextmanager
def silent_host():
    """Yield an address that accepts connections, and never reads or answers."""
    with socket.create_server((HOST, 0), backlog=1024) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"


class LoadBalancer:
    """Forwards connections to a server's port."""

    def __init__(self, server_port):
        self.server_port = server_port
        self.accepted = 0
        self._dropped_up_to = 0
        self._flows = {}

    def drop_flows(self, *, and_next=0):
        """Forget the open connections, and this many new ones. Neither end is told."""
        self._dropped_up_to = self.accepted + and_next

    async def _serve(self, reader, writer):
        self.accepted = number = self.accepted + 1
        writers = self._flows[asyncio.current_task()] = [writer]

        async def forward(source, target):
            with contextlib.suppress(OSError):
                while data := await source.read(65_536):
                    if number > self._dropped_up_to:
                        target.write(data)
                        await target.drain()
            target.close()

        with contextlib.suppress(OSError), contextlib.closing(writer):
            from_server, to_server = await asyncio.open_connection(HOST, self.server_port)
            writers.append(to_server)
            await asyncio.gather(forward(reader, to_server), forward(from_server, writer))

    async def _close(self):
        for writers in self._flows.values():
            for writer in writers:
                writer.transport.abort()
        await asyncio.gather(*self._flows)


@contextlib.asynccontextmanager
async def load_balancer(server_port, port):
    """Listen on `port`. Give that to `Broker.advertise`, so that clients keep coming through it."""
    balancer = LoadBalancer(server_port)
    listener = await asyncio.start_server(balancer._serve, HOST, port)
    try:
        yield balancer
    finally:
        listener.close()
        await balancer._close()
