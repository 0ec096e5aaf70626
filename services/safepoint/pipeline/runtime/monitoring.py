"""Runs a service with its health checks and its metrics."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from prometheus_client import disable_created_metrics
from pydantic import Field
from pydantic_settings import SettingsConfigDict

from safepoint import metrics
from safepoint.common.tasks import Background
from safepoint.core.errors import ConfigError
from safepoint.pipeline.runtime.endpoints import serving_endpoints
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.health_checks import HealthChecks
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings, Variables

# Far longer than any batch blocks the loop, so that a busy machine is not taken for a stuck process.
_LOOP_TIMEOUT_SECONDS = 60
_BEAT_SECONDS = 1
_START_POLL_SECONDS = 0.05


class MetricsSettings(Variables):
    model_config = SettingsConfigDict(env_prefix="SAFEPOINT_METRICS_")

    host: str = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)


async def run_monitored(
    service: str, settings: Settings, stopping: asyncio.Event, work: Callable[[Health], Awaitable[None]]
) -> None:
    """Run `work`. With a metrics port, first wait unready for the servers, as exiting would start a restart loop."""
    address, health = MetricsSettings.load(), Health()
    if address.port is None:
        await work(health)
        return
    health.report("service", "Starting.")
    disable_created_metrics()  # type: ignore[no-untyped-call]
    metrics.start_at_zero(service)
    metrics.READY.labels(service).set_function(lambda: not health.why_unready())
    async with contextlib.AsyncExitStack() as stack:
        try:
            port = stack.enter_context(serving_endpoints(address.host, address.port, health))
        except (OSError, TypeError) as error:  # TypeError is for a host name that cannot be encoded.
            raise ConfigError(
                f"The {service} cannot serve its metrics on {address.host}, port {address.port} ({error}). "
                "Check SAFEPOINT_METRICS_HOST, and give each process on a host its own SAFEPOINT_METRICS_PORT."
            ) from None
        log.info("monitoring", host=address.host, port=port)
        background, checks = Background(), HealthChecks(service, settings, health)
        stack.push_async_callback(checks.close)
        stack.push_async_callback(background.close)
        background.start(_beat(health))
        background.start(_report_stopping(health, stopping))
        checks.start(background)
        while health.why_unready().keys() != {"service"} and not stopping.is_set():
            await asyncio.sleep(_START_POLL_SECONDS)
        if not stopping.is_set():
            health.report("service", None)
            await work(health)


async def _beat(health: Health) -> None:
    while True:
        health.beat("event loop", _LOOP_TIMEOUT_SECONDS)
        await asyncio.sleep(_BEAT_SECONDS)


async def _report_stopping(health: Health, stopping: asyncio.Event) -> None:
    await stopping.wait()
    health.report("service", "Stopping.")
