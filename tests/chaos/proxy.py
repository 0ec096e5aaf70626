"""A loopback TCP proxy whose connections can be cut, stalled in mid-reply or silenced, or have requests held back."""

import asyncio
import contextlib

from safepoint.local.ports import HOST


class Link(asyncio.Protocol):
    """One client's connection. What waits in it is bounded, as each protocol here has few requests in flight."""

    def __init__(self, proxy):
        self.client_port = 0
        self.requests = []  # Not yet passed on.
        self.replies_seen = 0
        self.broken = 0  # Replies cut or stalled.
        self._proxy = proxy
        self._client = self._server = None
        self._holding = False
        self._hold_from = None
        self._on_reply = None
        self._stalled = None
        self._is_silent = False

    @property
    def is_open(self):
        return not self._client.is_closing()

    def connection_made(self, transport):
        self._client = transport
        self.client_port = (transport.get_extra_info("peername") or (HOST, 0))[1]
        self._proxy.links.add(self)
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        try:
            loop = asyncio.get_running_loop()
            self._server, _ = await loop.create_connection(lambda: _ServerSide(self), HOST, self._proxy.server_port)
        except OSError:
            self.close()
            return
        self._forward()
        if self._client.is_closing():
            self.close()

    def data_received(self, data):
        if self._is_silent:
            return
        self._holding = self._holding or bool(self._hold_from and self._hold_from.search(data))
        self.requests.append(data)
        self._forward()

    def _forward(self):
        if self._server and not self._holding and not self._server.is_closing():
            self._server.writelines(self.requests)
            self.requests = []

    def connection_lost(self, error):
        # What is held is already on the network, and outlives its sender.
        if not self._holding:
            self.close()

    def reply_received(self, data):
        self.replies_seen += 1
        if self._client.is_closing():
            self.close()
        elif self._is_silent:
            return
        elif self._stalled is not None:
            self._stalled.append(data)
        elif self._on_reply and len(data) > 1:
            act, self._on_reply = self._on_reply, None
            self.broken += 1
            self._client.write(data[: len(data) // 2])
            act(data[len(data) // 2 :])
        else:
            self._client.write(data)

    def cut_next_reply(self):
        self._on_reply = lambda _: self.close()

    def stall_next_reply(self, seconds):
        def stall(rest):
            self._stalled = [rest]
            asyncio.get_running_loop().call_later(seconds, resume)

        def resume():
            rest, self._stalled = self._stalled, None
            if not self._client.is_closing():
                self._client.writelines(rest)

        self._on_reply = stall

    def spare_next_reply(self):
        self._on_reply = None

    def silence(self):
        """Drop all that either end sends from now on, and tell neither."""
        self._is_silent = True

    def hold_requests(self):
        self._holding = True

    def hold_requests_from(self, pattern):
        """The first in which it is found, and all after that."""
        self._hold_from = pattern

    def release_requests(self):
        self._holding, self._hold_from = False, None
        if self._client.is_closing() and not self.requests:
            self.close()
        self._forward()

    def close(self):
        self._proxy.links.discard(self)
        self._client.close()
        if self._server:
            self._server.close()


class _ServerSide(asyncio.Protocol):
    def __init__(self, link):
        self.data_received = link.reply_received
        self.connection_lost = lambda _: link.close()


class Proxy:
    def __init__(self, server_port):
        self.server_port = server_port
        self.port = 0
        self.links = set()


@contextlib.asynccontextmanager
async def running_proxy(server_port, port=0):
    proxy = Proxy(server_port)
    listener = await asyncio.get_running_loop().create_server(lambda: Link(proxy), HOST, port, backlog=1024)
    proxy.port = listener.sockets[0].getsockname()[1]
    try:
        yield proxy
    finally:
        listener.close()
        for link in list(proxy.links):
            link.close()
