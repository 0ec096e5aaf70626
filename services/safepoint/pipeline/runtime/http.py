"""Runs a web application on a socket, for the console and the gateway."""

import asyncio
import contextlib
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from safepoint.core.errors import ConfigError
from safepoint.pipeline.runtime.connections import TimedProtocol
from safepoint.pipeline.runtime.uploads import Uploads

_STOP_SECONDS = 10
BODY_SECONDS = 30


class _Server(uvicorn.Server):
    """A server that stops at an event, and leaves signals to its caller."""

    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()

    async def on_tick(self, counter: int) -> bool:
        return self._stopping.is_set() or await super().on_tick(counter)


def listen(host: str, port: int, service: str = "service") -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"The {service} cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    # asyncio sets this only on sockets of its own making. Without it each answer waits 40 ms for an ack.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_http(
    app: ASGIApp, listener: socket.socket, stopping: asyncio.Event, *, has_uploads: bool = False, **options: Any
) -> None:
    """Serve until `stopping` is set and the open requests are answered.

    The app is put behind `Uploads`, unless it has its own. `options` are uvicorn's.
    """
    app = app if has_uploads else Uploads(app, BODY_SECONDS)
    defaults: dict[str, Any] = {
        "log_config": None,
        "access_log": False,  # The access log would contain sign-in tokens and run ids.
        "server_header": False,
        "lifespan": "off",
        "http": TimedProtocol,
        "ws": "none",
        "timeout_graceful_shutdown": _STOP_SECONDS,
    }
    await _Server(uvicorn.Config(app, **defaults | options), stopping).serve([listener])
