"""Builds the gateway's ASGI application."""

import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from safepoint.adapters.frozen import detach_if_frozen
from safepoint.adapters.servers import server_backend
from safepoint.common.policy_file import load_policy
from safepoint.gateway.api import conversations, customers, outside, owning
from safepoint.gateway.guard import Guard
from safepoint.gateway.problems import Refused, answer_with_problems, problems
from safepoint.gateway.serving import Gateway
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.routes import webhook_router
from safepoint.pipeline.runtime.uploads import Uploads
from safepoint.sdk.connection import Connection
from safepoint.sdk.importing import configured_loaders
from safepoint.settings import Settings, load_settings


@contextlib.asynccontextmanager
async def connected(servers: Settings) -> AsyncIterator[Connection]:
    policy, loaders = load_policy(servers.config), configured_loaders(servers)
    connection = Connection(server_backend(servers), policy, loaders, servers.phone_region)
    try:
        await detach_if_frozen(connection.backend)
        yield connection
    finally:
        await connection.close()


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Describe an event stream as an array. FastAPI's `itemSchema` is not valid in OpenAPI 3.1."""
        document = super().openapi()
        for operation in (each for path in document["paths"].values() for each in path.values()):
            stream = operation["responses"].get("200", {}).get("content", {}).get("text/event-stream", {})
            if "itemSchema" in stream:
                stream["schema"] = {"type": "array", "items": stream.pop("itemSchema")}
        return document


def create_app(
    connection: Connection | None = None, settings: GatewaySettings | None = None, servers: Settings | None = None
) -> FastAPI:
    """Build the app. Omitted arguments come from SAFEPOINT_* variables, and a connection lasts for the lifespan."""
    settings, servers = settings or GatewaySettings.load(), servers or load_settings()

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with connected(servers) as own:
            app.state.gateway = Gateway(own, settings, servers.lease_seconds)
            yield

    app = _App(
        title="safepoint",
        summary="Checkpointing for agents in any language, and webhooks for contact centres.",
        version=version("safepoint"),
        lifespan=None if connection else lifespan,
        responses=problems(401, 404, 408, 413, 422, 429, 503),
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's spans would contain customers' ids, and its logs the bodies that it refuses.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        # These two pages load scripts from another host.
        docs_url=None,
        redoc_url=None,
    )
    if connection:
        app.state.gateway = Gateway(connection, settings, servers.lease_seconds)
    for router in (owning.router, outside.router, conversations.router, customers.router, webhook_router()):
        app.include_router(router)
    answer_with_problems(app)
    app.add_middleware(Uploads, seconds=None, refusal=Refused)  # The guard has each body's own limits.
    app.add_middleware(Guard, settings=settings)
    return app
