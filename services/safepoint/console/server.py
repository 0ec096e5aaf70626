"""Runs the console's application on a socket."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Iterator

import uvicorn

from safepoint.adapters.policy_file import load_policy
from safepoint.adapters.servers import server_backend
from safepoint.console.app import build_app
from safepoint.console.identity import Role, Viewer, issue_token, sign_in_link
from safepoint.console.settings import ConsoleSettings
from safepoint.console.visit import Site
from safepoint.core.errors import ConfigError
from safepoint.runtime.logs import log
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

# The link's secret is made at the start and never stored, so the link also ends with the process.
_LOCAL_LINK_HOURS = 24 * 30
_STOP_SECONDS = 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The caller handles signals."""
        yield


async def serve_console(
    settings: Settings, console: ConsoleSettings, tenant: str, stopping: asyncio.Event, announce: Callable[[str], None]
) -> None:
    """With no secret configured, `announce` gets a link that signs in to `tenant` as a senior reviewer."""
    policy = load_policy(settings.config)
    secret = console.secret.get_secret_value() if console.secret else secrets.token_hex(32)
    with _listen(console) as listener:
        address = console.address(listener.getsockname()[1])
        connection = Connection(server_backend(settings), policy)
        try:
            app = build_app(Site(connection, console, secret, address))
            # An access log would hold sign-in tokens and run ids.
            config = uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_STOP_SECONDS,
            )
            server = _Server(config)
            if console.secret is None:
                owner = Viewer.lasting(_LOCAL_LINK_HOURS, os.environ.get("USER") or "local", Role.SENIOR, tenant)
                announce(sign_in_link(address, issue_token(secret, owner)))
            log.info("listening", address=address)
            stop = connection.background.start(_stop_when(stopping, server))
            await server.serve([listener])
            stop.cancel()
        finally:
            await connection.close()
    log.info("stopped")


async def _stop_when(stopping: asyncio.Event, server: uvicorn.Server) -> None:
    await stopping.wait()
    server.should_exit = True


def _listen(console: ConsoleSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in console.host else socket.AF_INET
    try:
        listener = socket.create_server((console.host, console.listen_port), family=family)
        # asyncio sets this only on sockets of its own making. Without it each page waits 40 ms for an ack.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except OSError as error:
        if console.port is None and console.secret is None:  # Nobody expects it anywhere: the link says where it is.
            return _listen(console.model_copy(update={"port": 0}))
        raise ConfigError(
            f"The console cannot listen on {console.host}, port {console.listen_port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
