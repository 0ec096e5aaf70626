"""`safepoint serve`: builds one consumer or the console, or starts a process for each."""

import asyncio
import contextlib
import gc
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from safepoint.adapters.servers import server_backend
from safepoint.cli.common import Tenant
from safepoint.cli.output import errors
from safepoint.core.errors import ConfigError, InvalidArgument
from safepoint.core.names import DEFAULT_TENANT
from safepoint.runtime.lifetime import stop_on_signals
from safepoint.settings import Settings, load_settings

_STOP_SECONDS = 20


class Service(StrEnum):
    PERSISTER = "persister"
    GATE = "gate"
    HYDRATOR = "hydrator"
    TRACER = "tracer"
    NOTIFIER = "notifier"
    CONSOLE = "console"
    ALL = "all"


def serve(
    service: Annotated[Service, typer.Argument(help="`all` starts a process for each.")],
    host: Annotated[str | None, typer.Option(help="Where the console listens.", show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The console's port. 0 is any free one.", show_default="8750")
    ] = None,
    tenant: Tenant = DEFAULT_TENANT,
) -> None:
    """Run a consumer or the review console until SIGTERM or Ctrl-C. Start more copies to share the work."""
    settings = load_settings()
    given = {name: value for name, value in {"host": host, "port": port}.items() if value is not None}
    if service is Service.CONSOLE:
        asyncio.run(_serve_console(settings, given, tenant))
    elif service is Service.ALL:
        asyncio.run(_serve_all([f"--{name}={value}" for name, value in (given | {"tenant": tenant}).items()]))
    elif given:
        raise InvalidArgument(f"The {service} listens on no port. --host and --port are for the console.")
    else:
        asyncio.run(_serve_one(service, settings))


async def _serve_console(settings: Settings, given: dict[str, Any], tenant: str) -> None:
    from safepoint.console.server import serve_console
    from safepoint.console.settings import load_console_settings
    from safepoint.runtime.logs import configure_logging

    stopping = stop_on_signals()
    configure_logging(Service.CONSOLE)
    await serve_console(settings, load_console_settings(**given), tenant, stopping, announce=typer.echo)


async def _serve_one(service: Service, settings: Settings) -> None:
    # Imported here, so that the other commands start without them.
    from safepoint.consumers import build_consumer
    from safepoint.runtime.logs import configure_logging, log

    stopping = stop_on_signals()
    configure_logging(service)
    backend = server_backend(settings)
    try:
        consumer = build_consumer(service, settings, backend)
        # A batch makes thousands of short-lived objects, so look at them seldom. But collect in full each time:
        # the libraries' reference cycles would otherwise keep old batches alive.
        gc.freeze()
        gc.set_threshold(50_000, 1, 1)
        await consumer.run(stopping)
    finally:
        await backend.close()
    log.info("stopped")


async def _serve_all(console_options: list[str]) -> None:
    from safepoint.notifier.handler import Webhook

    stopping = stop_on_signals()
    services = [Service.PERSISTER, Service.GATE, Service.HYDRATOR, Service.TRACER]
    services += [Service.NOTIFIER] if Webhook().url else []
    consumers = {service: await _start(service) for service in services}
    console = await _start(Service.CONSOLE, *console_options)
    children = [*consumers.values(), console]
    exits = [asyncio.create_task(child.wait()) for child in children]
    ends = [*exits[:-1], asyncio.create_task(stopping.wait())]
    await asyncio.wait([*ends, exits[-1]], return_when=asyncio.FIRST_COMPLETED)
    if console.returncode:
        errors.print("The console stopped. The consumers carry on; `safepoint serve console` starts it again.")
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    stopped = [] if stopping.is_set() else [name for name, child in consumers.items() if child.returncode is not None]
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
    await asyncio.wait(exits, timeout=_STOP_SECONDS)
    for child in children:
        if child.returncode is None:
            child.kill()
    if stopped:
        raise ConfigError(f"The {stopped[0]} stopped, so the other consumers were stopped too. Its last line says why.")


async def _start(service: Service, *options: str) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(sys.executable, "-m", "safepoint", "serve", service, *options)
