"""Serves the console on a socket."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable

from safepoint.adapters.frozen import detach_if_frozen, live_log
from safepoint.adapters.memory.link import Link
from safepoint.adapters.memory.log import MemoryKafka, MemoryLog
from safepoint.adapters.servers import server_backend
from safepoint.apps.console.app import build_app
from safepoint.apps.console.identity import Viewer, issue_token, sign_in_link
from safepoint.apps.console.sessions import Sessions
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.apps.console.visit import Site
from safepoint.common.policy_file import load_policy
from safepoint.core.customers.addresses import check_region
from safepoint.core.errors import ConfigError
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.access_list import AccessList
from safepoint.pipeline.runtime.http import listen, serve_http
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.connection import Connection
from safepoint.sdk.importing import configured_loaders
from safepoint.settings import Settings

# The link's secret is made at the start and never stored, so the link also ends with the process.
_LOCAL_LINK_HOURS = 24 * 30


async def serve_console(
    settings: Settings, console: ConsoleSettings, tenant: str, stopping: asyncio.Event, announce: Callable[[str], None]
) -> None:
    """Serve until `stopping` is set. If there is no secret, `announce` gets a link that signs in as a senior."""
    check_region(settings.phone_region)
    policy, loaders = load_policy(settings.config), configured_loaders(settings)
    secret = console.secret.get_secret_value() if console.secret else secrets.token_hex(32)
    with _listen(console) as listener:
        address = console.address(listener.getsockname()[1])
        connection = Connection(server_backend(settings), policy, loaders, settings.phone_region)
        try:
            site = Site(connection, console, secret, address, tenant, await _sessions(connection, console))
            connection.background.start(site.freshness.watch(connection.backend))
            connection.background.start(site.freshness.watch_gate(settings, connection.backend))
            app = build_app(site)
            if console.secret is None:
                owner = Viewer.lasting(_LOCAL_LINK_HOURS, os.environ.get("USER") or "local", Role.SENIOR, tenant)
                announce(sign_in_link(address, issue_token(secret, owner)))
            log.info("listening", address=address)
            # Idle connections outlast a load balancer's usual 60 s, so that it never sends on one that is closing.
            await serve_http(app, listener, stopping, timeout_keep_alive=75)
        finally:
            await connection.close()


async def _sessions(connection: Connection, console: ConsoleSettings) -> Sessions:
    """Check sessions against the live log, even if Postgres is a copy that is frozen in the past.

    A console with no secret takes no token but its own link, so on such a copy it can do without Kafka.
    """
    backend = connection.backend
    is_alone = await detach_if_frozen(backend) and console.secret is None
    kafka = MemoryLog(MemoryKafka(backend.now, partitions=1), Link()) if is_alone else live_log(backend)
    return Sessions(AccessList(kafka, connection.background, backend.timeout_seconds, with_sessions=True))


def _listen(console: ConsoleSettings) -> socket.socket:
    try:
        return listen(console.host, console.listen_port, "console")
    except ConfigError:
        if console.port is None and console.secret is None:  # Any port will do, as the sign-in link names it.
            return listen(console.host, 0, "console")
        raise
