"""Serves the console on a socket."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable

from safepoint.adapters.frozen import detach_if_frozen
from safepoint.adapters.servers import server_backend
from safepoint.apps.console.app import build_app
from safepoint.apps.console.identity import Viewer, issue_token, sign_in_link
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.apps.console.visit import Site
from safepoint.common.policy_file import load_policy
from safepoint.core.errors import ConfigError
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.http import listen, serve_http
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

# The link's secret is made at the start and never stored, so the link also ends with the process.
_LOCAL_LINK_HOURS = 24 * 30


async def serve_console(
    settings: Settings, console: ConsoleSettings, tenant: str, stopping: asyncio.Event, announce: Callable[[str], None]
) -> None:
    """Serve until `stopping` is set. If there is no secret, `announce` gets a link that signs in as a senior."""
    policy = load_policy(settings.config)
    secret = console.secret.get_secret_value() if console.secret else secrets.token_hex(32)
    with _listen(console) as listener:
        address = console.address(listener.getsockname()[1])
        connection = Connection(server_backend(settings), policy)
        try:
            await detach_if_frozen(connection.backend)
            site = Site(connection, console, secret, address, tenant)
            connection.background.start(site.freshness.watch(connection.backend))
            app = build_app(site)
            if console.secret is None:
                owner = Viewer.lasting(_LOCAL_LINK_HOURS, os.environ.get("USER") or "local", Role.SENIOR, tenant)
                announce(sign_in_link(address, issue_token(secret, owner)))
            log.info("listening", address=address)
            await serve_http(app, listener, stopping)
        finally:
            await connection.close()


def _listen(console: ConsoleSettings) -> socket.socket:
    try:
        return listen(console.host, console.listen_port, "console")
    except ConfigError:
        if console.port is None and console.secret is None:  # Any port will do, as the sign-in link names it.
            return listen(console.host, 0, "console")
        raise
