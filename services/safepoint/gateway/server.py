"""`safepoint serve gateway`. The web libraries are imported late, so that `serve all` starts without them."""

import asyncio
from typing import Any

from safepoint.core.errors import ConfigError
from safepoint.gateway.settings import GatewaySettings
from safepoint.settings import Settings


def gateway_is_configured() -> bool:
    """Return whether the gateway has a secret for agents or for any webhook source."""
    from safepoint.gateway.webhooks.settings import load_source
    from safepoint.gateway.webhooks.vendors import VENDORS

    return bool(GatewaySettings.load().secrets) or any(load_source(source).secrets for source in VENDORS)


async def serve_gateway(servers: Settings, given: dict[str, Any], stopping: asyncio.Event) -> None:
    from safepoint.gateway.app import connected, create_app
    from safepoint.pipeline.runtime.http import listen, serve_http
    from safepoint.pipeline.runtime.logs import log

    settings = GatewaySettings.load(**given)
    if not gateway_is_configured():
        raise ConfigError(
            "The gateway would refuse every request. For agents, set SAFEPOINT_GATEWAY_SECRET "
            "(`openssl rand -hex 32` makes a good one). For webhooks, set a source's secret: docs/contact-centres.md."
        )
    try:
        listener = listen(settings.host, settings.port)
    except OSError as error:
        raise ConfigError(
            f"The gateway cannot listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    with listener:
        async with connected(servers) as connection:
            app = create_app(connection, settings, servers)
            log.info("listening", host=settings.host, port=listener.getsockname()[1])
            # Idle connections outlast a load balancer's usual 60 s, so that it never sends on one that is closing.
            await serve_http(app, listener, stopping, proxy_headers=False, timeout_keep_alive=75)
