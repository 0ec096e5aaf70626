"""The checks that a service repeats in the background: of its servers, of every consumer's lag, and of the backlog."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from prometheus_client import Gauge

from safepoint import metrics
from safepoint.adapters.kafka.lag import CONSUMER_TOPICS, LagReader
from safepoint.adapters.postgres.probes import Probes
from safepoint.adapters.redis.wire import Wire
from safepoint.adapters.servers import server_backend
from safepoint.common.error_text import describe_error
from safepoint.common.tasks import Background
from safepoint.core.errors import SafepointError
from safepoint.core.ports import Topic
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.logs import log
from safepoint.settings import Settings

_CHECK_SECONDS = 5
_BACKLOG_SECONDS = 15  # Measuring the backlog reads every open review.
_RETRY_SECONDS = 1


class _Servers(NamedTuple):
    needed: tuple[str, ...]  # The service is unready while any of these servers is down.
    optional: tuple[str, ...] = ()


_SERVERS = {
    "persister": _Servers(("kafka", "postgres"), ("redis",)),
    "gate": _Servers(("kafka",), ("redis",)),
    "hydrator": _Servers(("kafka", "postgres", "redis")),
    "tracer": _Servers(("kafka",)),
    "notifier": _Servers(("kafka", "postgres")),
    "console": _Servers(("kafka", "postgres"), ("redis",)),
    # With Kafka alone the gateway still takes webhooks, which a load balancer that dropped every copy would lose.
    "gateway": _Servers(("kafka",), ("postgres", "redis")),
    "worker": _Servers(("kafka", "postgres", "redis")),
}


async def _repeat(what: str, check: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Run a check until cancelled, and log when it starts to fail and when it recovers."""
    failing = False
    while True:
        try:
            await check()
            if failing:
                log.info(f"can {what} again")
            failing = False
        except Exception as error:
            if not failing:
                log.warning(f"cannot {what}", error=describe_error(error))
            failing = True
        await asyncio.sleep(_RETRY_SECONDS if failing else seconds)


class HealthChecks:
    """Checks on connections of its own, so that a check neither waits behind the service's work nor delays it."""

    def __init__(self, service: str, settings: Settings, health: Health) -> None:
        self._service = service
        self._health = health
        self._servers = _SERVERS[service]
        self._backend = server_backend(settings)
        self._settings = settings
        self._redis = Wire(settings)
        self._probes = Probes(settings)
        self._lag = LagReader(settings)
        self._labels: dict[Gauge, set[tuple[str, ...]]] = {}

    def start(self, background: Background) -> None:
        for server in self._servers.needed:
            self._health.report(server, "Not checked yet.")
        for server in self._servers.needed + self._servers.optional:
            background.start(_repeat(f"reach {server}", functools.partial(self._check, server), _CHECK_SECONDS))
        # Gateways and workers may be many, and would only repeat what these services report.
        if self._service in (*CONSUMER_TOPICS, "console"):
            background.start(_repeat("measure lag", self._measure_lag, _CHECK_SECONDS))
        if self._service == "persister":
            background.start(_repeat("measure the backlog", self._measure_backlog, _BACKLOG_SECONDS))

    async def _check(self, server: str) -> None:
        problem = None
        try:
            if server == "kafka":
                await self._backend.log.ends(Topic.CHECKPOINTS, [0])
            elif server == "redis":
                await self._check_redis()
            else:
                await self._check_postgres()
        except Exception as error:
            problem = describe_error(error)
            raise
        finally:
            metrics.SERVER_UP.labels(server).set(problem is None)
            if server in self._servers.needed:
                self._health.report(server, problem)

    async def _check_redis(self) -> None:
        """Send PING, the one command that every service's Redis user may run."""
        await self._redis.call(("PING",))

    async def _check_postgres(self) -> None:
        missing = await self._probes.missing_migrations()
        advice = f"Postgres lacks the migration {missing[0]}. Run `safepoint migrate`." if missing else None
        if advice and "migrations" not in self._health.why_unready():
            log.error("not migrated", error=advice)
        self._health.report("migrations", advice)

    async def _measure_lag(self) -> None:
        stored, lags = None, []
        if "postgres" in self._servers.needed and "postgres" not in self._health.why_unready():
            with contextlib.suppress(SafepointError):
                stored = await self._backend.store.offsets()
        try:
            lags = await self._lag.lags(stored)
        finally:
            self._set_gauge(metrics.LAG_RECORDS, {(each.consumer, each.topic): each.records for each in lags})
            self._set_gauge(metrics.LAG_SECONDS, {(each.consumer, each.topic): each.seconds for each in lags})
            self._set_gauge(metrics.RETENTION_SECONDS, {(each.topic,): each.retention_seconds for each in lags})

    async def _measure_backlog(self) -> None:
        reviews, doubts, messages = {}, {}, {}
        try:
            reviews = await self._probes.open_reviews(self._backend.now())
            doubts = await self._probes.effects_in_doubt(self._backend.now())
            messages = await self._probes.messages_waiting(self._backend.now(), metrics.CONVERSATION_NAMES_MAX)
        finally:
            self._set_gauge(metrics.REVIEWS_OPEN, {(kind,): count for kind, (count, _) in reviews.items()})
            self._set_gauge(metrics.REVIEW_AGE_SECONDS, {(kind,): age for kind, (_, age) in reviews.items()})
            self._set_gauge(metrics.EFFECTS_IN_DOUBT, {(waits_for,): count for waits_for, count in doubts.items()})
            self._set_gauge(metrics.MESSAGES_WAITING, {(name,): count for name, (count, _) in messages.items()})
            self._set_gauge(metrics.MESSAGE_AGE_SECONDS, {(name,): age for name, (_, age) in messages.items()})

    def _set_gauge(self, gauge: Gauge, values: Mapping[tuple[str, ...], float]) -> None:
        """Set a gauge's series, and remove those that were not measured: an old value would say that all is well."""
        for labels, value in values.items():
            gauge.labels(*labels).set(value)
        for labels in self._labels.get(gauge, set()) - values.keys():
            gauge.remove(*labels)
        self._labels[gauge] = set(values)

    async def close(self) -> None:
        await self._lag.close()
        await self._probes.close()
        await self._redis.close()
        await self._backend.close()
