"""`safepoint serve`: builds one service, or starts a process for each."""

import asyncio
import functools
import gc
import sys
from typing import Annotated, Any

import typer

from safepoint.adapters.servers import server_backend
from safepoint.cli.supervisor import Service, serve_all
from safepoint.core.errors import InvalidArgument
from safepoint.pipeline.runtime.health import Health, stop_on_signals
from safepoint.settings import Settings, load_settings


def serve(
    service: Annotated[Service, typer.Argument(help="`all` starts a process for each.")],
    host: Annotated[
        str | None,
        typer.Option(
            help="Where the console or the gateway listens. With `all`, the console.", show_default="127.0.0.1"
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="Its port. 0 is any free one.", show_default="console: 8750, gateway: 8080"
        ),
    ] = None,
    tenant: Annotated[
        str | None,
        typer.Option(help="The tenant that the console signs people in to.", show_default="SAFEPOINT_TENANT"),
    ] = None,
) -> None:
    """Run a consumer, the console or the gateway until SIGTERM or Ctrl-C. Start more copies to share the work."""
    settings = load_settings()
    given = {name: value for name, value in {"host": host, "port": port}.items() if value is not None}
    if tenant is None:
        tenant = settings.tenant
    elif service not in (Service.CONSOLE, Service.ALL):
        raise InvalidArgument(f"--tenant is only for the console. Leave it out: the {service} serves every tenant.")
    if service is Service.ALL:
        asyncio.run(serve_all([f"--{name}={value}" for name, value in (given | {"tenant": tenant}).items()]))
    elif given and service not in (Service.CONSOLE, Service.GATEWAY):
        raise InvalidArgument(
            f"--host and --port are for the console and the gateway. For the {service}'s metrics and health checks, "
            "set SAFEPOINT_METRICS_PORT."
        )
    else:
        # Not on uvloop: its error for a write to a closed connection would end aiokafka's fetcher for good.
        asyncio.run(_serve_one(service, settings, given, tenant))


async def _serve_one(service: Service, settings: Settings, given: dict[str, Any], tenant: str) -> None:
    # Imported here, so that the other commands start without them.
    from safepoint.pipeline.runtime.logs import configure_logging, log
    from safepoint.pipeline.runtime.monitoring import run_monitored

    stopping = stop_on_signals()
    configure_logging(service)
    monitored = functools.partial(run_monitored, service, settings, stopping)
    if service is Service.CONSOLE:
        from safepoint.apps.console.server import serve_console
        from safepoint.apps.console.settings import load_console_settings

        console = load_console_settings(**given)
        await monitored(lambda _: serve_console(settings, console, tenant, stopping, announce=_print_link))
    elif service is Service.GATEWAY:
        from safepoint.gateway.server import serve_gateway

        await monitored(lambda _: serve_gateway(settings, given, stopping))
    else:
        import safepoint.pipeline.consumers  # noqa: F401  Now, or it would block the checks' first calls past their deadline.

        await monitored(functools.partial(_consume, service, settings, stopping))
    log.info("stopped")


def _print_link(link: str) -> None:
    """Print the sign-in link: bare for a script, and in a terminal set apart from the services' logs."""
    typer.echo(f"\nOpen the console: {link}\n" if sys.stdout.isatty() else link)


async def _consume(service: Service, settings: Settings, stopping: asyncio.Event, health: Health) -> None:
    health.report("group", "Starting.")
    from safepoint.pipeline.consumers import build_consumer

    backend = server_backend(settings)
    try:
        consumer = build_consumer(service, settings, backend, health)
        # A batch makes thousands of short-lived objects, so look at them seldom. But collect in full each time:
        # the libraries' reference cycles would otherwise keep old batches alive.
        gc.freeze()
        gc.set_threshold(50_000, 1, 1)
        await consumer.run(stopping)
    finally:
        await backend.close()
