"""`safepoint serve all`: a process for each service, started and stopped together."""

import asyncio
import contextlib
import os
import signal
import sys
from enum import StrEnum

from safepoint.cli.output import errors
from safepoint.core.errors import ConfigError
from safepoint.pipeline.runtime.health import stop_on_signals

_STOP_SECONDS = 20


class Service(StrEnum):
    # Under `all`, each serves its metrics on the port after that of the service above.
    PERSISTER = "persister"
    GATE = "gate"
    HYDRATOR = "hydrator"
    TRACER = "tracer"
    NOTIFIER = "notifier"
    CONSOLE = "console"
    GATEWAY = "gateway"
    ALL = "all"


async def serve_all(console_options: list[str]) -> None:
    from safepoint.gateway.webhooks.settings import gateway_is_configured
    from safepoint.pipeline.notifier.settings import NotifierSettings

    stopping = stop_on_signals()
    names = [Service.PERSISTER, Service.GATE, Service.HYDRATOR, Service.TRACER]
    names += [Service.NOTIFIER] if NotifierSettings.load().has_endpoints else []
    listeners = {Service.CONSOLE: console_options}
    if gateway_is_configured():
        listeners[Service.GATEWAY] = []
    children = {name: await _start(name, *listeners.get(name, ())) for name in [*names, *listeners]}
    exits = {asyncio.create_task(child.wait()): name for name, child in children.items()}
    stop = asyncio.create_task(stopping.wait())
    stopped: list[Service] = []
    while not (stopped or stopping.is_set()):
        await asyncio.wait([stop, *exits], return_when=asyncio.FIRST_COMPLETED)
        for name in [exits.pop(each) for each in list(exits) if each.done() and not stopping.is_set()]:
            if name not in listeners:
                stopped.append(name)
            elif children[name].returncode:
                errors.print(f"The {name} stopped. The consumers carry on; `safepoint serve {name}` starts it again.")
    for child in children.values():
        with contextlib.suppress(ProcessLookupError):
            child.terminate()
    if exits:
        await asyncio.wait(exits, timeout=_STOP_SECONDS)
    for child in children.values():
        if child.returncode is None:
            child.kill()
    if stopped:
        raise ConfigError(
            f"The {stopped[0]} stopped, so the others were stopped too. {_exit_cause(children[stopped[0]])}"
        )


def _exit_cause(child: asyncio.subprocess.Process) -> str:
    if child.returncode == -signal.SIGKILL:
        return "It got SIGKILL, so it logged nothing. If nobody sent that, check whether memory ran out."
    if child.returncode and child.returncode < 0:
        return f"It got signal {-child.returncode}, so it logged nothing."
    return "Its last line says why."


async def _start(service: Service, *options: str) -> asyncio.subprocess.Process:
    from safepoint.pipeline.runtime.monitoring import MetricsSettings

    monitoring = MetricsSettings.load()
    if monitoring.port:
        monitoring = monitoring.model_copy(update={"port": monitoring.port + list(Service).index(service)})
    command = (sys.executable, "-m", "safepoint", "serve", service, *options)
    return await asyncio.create_subprocess_exec(*command, env=os.environ | monitoring.as_environment())
