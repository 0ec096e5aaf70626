"""`safepoint serve`: builds one consumer, or starts a process for each."""

import asyncio
import contextlib
import gc
import sys
from enum import StrEnum
from typing import Annotated

import typer
import uvloop

from safepoint.adapters.servers import server_backend
from safepoint.core.errors import ConfigError
from safepoint.runtime.lifetime import stop_on_signals
from safepoint.settings import Settings, load_settings

_STOP_SECONDS = 20


class Service(StrEnum):
    PERSISTER = "persister"
    GATE = "gate"
    HYDRATOR = "hydrator"
    TRACER = "tracer"
    NOTIFIER = "notifier"
    ALL = "all"


def serve(service: Annotated[Service, typer.Argument(help="`all` starts a process for each.")]) -> None:
    """Run a consumer until SIGTERM or Ctrl-C. Start more copies to share its work."""
    settings = load_settings()
    uvloop.run(_serve_all() if service is Service.ALL else _serve_one(service, settings))


async def _serve_one(service: Service, settings: Settings) -> None:
    # Imported here, so that the other commands start without them.
    from safepoint.consumers import build_consumer
    from safepoint.runtime.logs import configure_logging, log

    stopping = stop_on_signals()
    configure_logging(service)
    backend = server_backend(settings)
    try:
        consumer = build_consumer(service, settings, backend)
        # A batch makes thousands of short-lived objects, and none of them is in a cycle.
        gc.freeze()
        gc.set_threshold(50_000)
        await consumer.run(stopping)
    finally:
        await backend.close()
    log.info("stopped")


async def _serve_all() -> None:
    from safepoint.notifier.handler import Webhook

    stopping = stop_on_signals()
    services = [Service.PERSISTER, Service.GATE, Service.HYDRATOR, Service.TRACER]
    services += [Service.NOTIFIER] if Webhook().url else []
    children = {
        service: await asyncio.create_subprocess_exec(sys.executable, "-m", "safepoint", "serve", service)
        for service in services
    }
    exits = [asyncio.create_task(child.wait()) for child in children.values()]
    await asyncio.wait([*exits, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)
    stopped = [] if stopping.is_set() else [name for name, child in children.items() if child.returncode is not None]
    for child in children.values():
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
    await asyncio.wait(exits, timeout=_STOP_SECONDS)
    for child in children.values():
        if child.returncode is None:
            child.kill()
    if stopped:
        raise ConfigError(f"The {stopped[0]} stopped, so the other consumers were stopped too. Its last line says why.")
