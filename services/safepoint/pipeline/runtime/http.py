"""Runs a web application on a socket, for the console and the gateway."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

_STOP_SECONDS = 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The caller handles signals."""
        yield


def listen(host: str, port: int) -> socket.socket:
    """Raises OSError, as only the caller knows which setting to name."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # asyncio sets this only on sockets of its own making. Without it each answer waits 40 ms for an ack.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_http(app: ASGIApp, listener: socket.socket, stopping: asyncio.Event, **options: Any) -> None:
    """Until `stopping` is set and the requests in hand are answered. `options` are uvicorn's."""
    defaults: dict[str, Any] = {
        "log_config": None,
        "access_log": False,  # It would hold sign-in tokens and run ids.
        "server_header": False,
        "lifespan": "off",
        "ws": "none",
        "timeout_graceful_shutdown": _STOP_SECONDS,
    }
    server = _Server(uvicorn.Config(app, **defaults | options))
    stop = asyncio.create_task(_stop_when(stopping, server))
    try:
        await server.serve([listener])
    finally:
        stop.cancel()


async def _stop_when(stopping: asyncio.Event, server: uvicorn.Server) -> None:
    await stopping.wait()
    server.should_exit = True
