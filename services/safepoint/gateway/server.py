"""Serves the gateway on a socket."""

import asyncio
from typing import Any

from safepoint.core.errors import ConfigError
from safepoint.gateway.app import connected, create_app
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.settings import gateway_is_configured
from safepoint.pipeline.runtime.http import listen, serve_http
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings


async def serve_gateway(servers: Settings, given: dict[str, Any], stopping: asyncio.Event) -> None:
    settings = GatewaySettings.load(**given)
    if not gateway_is_configured():
        raise ConfigError(
            "The gateway would refuse every request. For agents, set SAFEPOINT_GATEWAY_SECRET "
            "(`openssl rand -hex 32` makes a good one). For webhooks, set a source's secret: "
            "docs/guides/contact-centres.md."
        )
    with listen(settings.host, settings.port, "gateway") as listener:
        async with connected(servers) as connection:
            app = create_app(connection, settings, servers)
            log.info("listening", host=settings.host, port=listener.getsockname()[1])
            connection.background.start(app.state.gateway.streams.close_when(stopping))
            # Idle connections outlast a load balancer's usual 60 s, so that it never sends on one that is closing.
            await serve_http(app, listener, stopping, has_uploads=True, proxy_headers=False, timeout_keep_alive=75)
