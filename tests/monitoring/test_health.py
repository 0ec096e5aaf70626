"""Liveness and readiness, asked over HTTP of services in this process."""

import asyncio
import contextlib
import socket
from base64 import b64encode

import asyncpg
import httpx2
import pytest
from aiokafka import AIOKafkaConsumer, errors

from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.servers import server_backend
from safepoint.apps.worker.worker import Worker
from safepoint.core.errors import ConfigError, KeyMissing
from safepoint.core.ports import Topic
from safepoint.pipeline.runtime import consumer, health_checks, middleware, monitoring
from safepoint.pipeline.runtime.consumer import Consumer
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.health import Health
from safepoint.pipeline.runtime.middleware import Pace
from safepoint.pipeline.runtime.monitoring import run_monitored
from tests.chaos.proxy import running_proxy
from tests.monitoring.reading import from_now, value
from tests.support.pipeline import client, consumers
from tests.support.waiting import until, until_sync
from tests.workers.hosting import hosting


class Probe:
    def __init__(self, port):
        self.port = port
        self.client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", verify=False, trust_env=False, timeout=30)

    def problems(self, path):
        try:
            answer = self.client.get(path)
        except httpx2.ConnectError:
            return {"port": "Not listening yet."}
        assert answer.status_code == (503 if answer.json()["problems"] else 200)
        return answer.json()["problems"]

    def is_ready(self):
        return not self.problems("/readyz")

    def says(self, text):
        return lambda: text in " ".join(self.problems("/readyz").values())


@pytest.fixture
def probe(monkeypatch):
    with socket.socket() as reserved:  # Bound and not listening, so that only a server that reuses addresses gets it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        made = Probe(reserved.getsockname()[1])
        monkeypatch.setenv("SAFEPOINT_METRICS_PORT", str(made.port))
        for pause in ("_CHECK_SECONDS", "_RETRY_SECONDS", "_BACKLOG_SECONDS"):
            monkeypatch.setattr(health_checks, pause, 0.2)
        with made.client:
            yield made


@contextlib.asynccontextmanager
async def monitored(service, settings, handler=None):
    """Runs the handler as that service. Without one, the service does nothing."""
    stopping, backend = asyncio.Event(), server_backend(settings)

    async def work(health):
        await (Consumer(settings, handler(backend), Pace(), health).run(stopping) if handler else stopping.wait())

    task = asyncio.create_task(run_monitored(service, settings, stopping, work))
    try:
        yield task
    finally:
        stopping.set()
        await task
        await backend.close()


class Reading(Handler):
    name = "notifier"
    topics = (Topic.HANDOFFS,)

    async def handle(self, messages):
        await self.parse(messages, self.read)

    def read(self, message):
        return message


async def append(settings, topic, count=1):
    backend = server_backend(settings)
    await backend.log.append_all(topic, [(str(each).encode(), b"value") for each in range(count)])
    await backend.close()


async def test_a_wedged_loop_is_not_alive_and_still_answers(settings, probe, monkeypatch):
    monkeypatch.setattr(monitoring, "_LOOP_TIMEOUT_SECONDS", 0.6)
    monkeypatch.setattr(monitoring, "_BEAT_SECONDS", 0.01)
    async with monitored("gateway", settings):
        await until(probe.is_ready)
        assert list(until_sync(lambda: probe.problems("/healthz"))) == ["event loop"]  # This wait is the wedge.
        assert not probe.is_ready()
        assert 'safepoint_ready{component="gateway"} 0' in probe.client.get("/metrics").text
        await until(lambda: probe.is_ready() and not probe.problems("/healthz"))
        assert probe.client.get("/other").status_code == 404
    assert "port" in probe.problems("/healthz")


async def test_a_service_waits_alive_for_its_server_and_its_migrations(settings, probe):
    address = httpx2.URL(settings.postgres_url)
    async with running_proxy(address.port) as gone:
        through = settings.model_copy(update={"postgres_url": str(address.copy_with(port=gone.port))})
    postgres = await asyncpg.connect(settings.postgres_url)
    table = f'"{settings.namespace}".migrations'
    last = await postgres.fetchval(f"DELETE FROM {table} WHERE name = (SELECT max(name) FROM {table}) RETURNING name")

    async def waits_alive(text):
        await until(probe.says(text))
        assert not probe.problems("/healthz")
        assert not service.done()

    async with monitored("persister", through) as service:
        await waits_alive("SAFEPOINT_POSTGRES_URL")
        async with running_proxy(address.port, gone.port):
            await waits_alive(f"lacks the migration {last}")
            await postgres.execute(f"INSERT INTO {table} (name) VALUES ($1)", last)
            await until(lambda: probe.is_ready() and value("reviews_open", kind="claim") == 0)
        await waits_alive("SAFEPOINT_POSTGRES_URL")
        assert value("server_up", server="postgres") == 0
        await until(lambda: value("reviews_open", kind="claim") is None)
        await append(settings, Topic.PROFILES, 3)
        await until(lambda: value("consumer_lag_records", consumer="persister", topic="profiles") == 3)
    await postgres.close()


async def test_a_service_that_waits_for_a_migration_stops_when_asked(settings, probe):
    async with monitored("gate", settings.model_copy(update={"namespace": "never_migrated"}), Reading):
        await until(probe.says("safepoint migrate"))
        with pytest.raises(ConfigError, match="its own SAFEPOINT_METRICS_PORT"):
            async with monitored("gate", settings):
                pass


async def test_a_missing_key_is_retried_unready_and_never_a_dead_letter(settings, probe):
    keys, grown = [], from_now()

    class Decrypting(Reading):
        def read(self, message):
            if not keys:
                raise KeyMissing("Add the key 2.")

    async with monitored("notifier", settings, Decrypting):
        await until(probe.is_ready)
        await append(settings, Topic.HANDOFFS)
        await until(lambda: grown("consumer_retries_total", consumer="notifier") >= 3)
        assert probe.says("Add the key 2.")()
        assert not probe.problems("/healthz")
        keys.append("the key")
        await until(lambda: grown("consumed_records_total", consumer="notifier") == 1 and probe.is_ready())
    assert grown("dead_letters_total", consumer="notifier") == 0


async def test_a_try_that_never_ends_is_not_alive(settings, probe, monkeypatch):
    monkeypatch.setattr(middleware, "_ATTEMPT_SECONDS_MAX", 0.3)
    freed = asyncio.Event()

    class Stuck(Reading):
        async def handle(self, messages):
            await freed.wait()

    await append(settings, Topic.HANDOFFS)
    async with monitored("notifier", settings, Stuck):
        await until(lambda: "work" in probe.problems("/healthz"))
        freed.set()
        await until(probe.is_ready)


async def test_a_rebalance_is_unready_and_a_copy_with_no_partition_is_ready(settings):
    class Remembering(Health):
        rebalances = 0

        def report(self, part, problem):
            self.rebalances += "rebalancing" in (problem or "")
            super().report(part, problem)

    class OnOnePartition(Reading):
        topics = (Topic.DEAD_LETTERS,)

    backend, stopping, healths, tasks = server_backend(settings), asyncio.Event(), [Remembering(), Remembering()], []
    for health in healths:
        before = healths[0].rebalances
        tasks.append(asyncio.create_task(Consumer(settings, OnOnePartition(backend), Pace(), health).run(stopping)))
        assert health.why_unready()
        await until(lambda: not any(each.why_unready() for each in healths))
    assert healths[0].rebalances > before
    stopping.set()
    await asyncio.gather(*tasks)
    await backend.close()


async def test_a_failed_poll_is_unready_until_polling_works_again(settings, probe, monkeypatch):
    monkeypatch.setattr(consumer, "_POLL_ERROR_SECONDS", 2)
    poll, failures = AIOKafkaConsumer.getmany, [errors.TopicAuthorizationFailedError()]

    async def denied_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return await poll(*arguments, **options)

    monkeypatch.setattr(AIOKafkaConsumer, "getmany", denied_once)
    async with monitored("notifier", settings, Reading):
        await until(probe.says("denied this user a request"))
        await until(probe.is_ready)


async def test_lag_is_known_of_a_consumer_that_stopped_before_its_first_record(settings):
    reader = LagReader(settings)

    async def lags(stored=None):
        return {(each.consumer, each.topic): each for each in await reader.lags(stored)}

    async def hydrator_is_known():
        return ("hydrator", "contacts") in await lags()

    assert {name for name, _ in await lags()} == {"persister", "gate"}
    async with consumers(settings, "hydrator"):
        await until(hydrator_is_known)
    await append(settings, Topic.CONTACTS, 7)
    await append(settings, Topic.PROFILES, 2)
    first, second = [(await lags())["hydrator", "contacts"] for _ in range(2)]
    assert (first.records, first.retention_seconds) == (7, 24 * 3600)
    assert 0 < first.seconds < second.seconds
    stored = {(Topic.PROFILES, each): 2 for each in range(3)}
    assert [(await lags(each))["persister", "profiles"].records for each in (None, stored)] == [2, 0]
    await reader.close()


async def test_a_worker_without_a_runs_key_is_unready_and_does_the_run_no_harm(settings):
    async def agent(run, text):
        return text

    keyless, health, stopping = client(settings), Health(), asyncio.Event()
    keys = f"k1:{b64encode(bytes(range(32))).decode()}"
    async with client(settings, encryption_keys=keys) as sp, consumers(settings, "persister"):
        for each in (keyless, sp):
            each.agent("echo", attempts=1)(agent)
        await sp.start("echo", "case", input="hello")
        working = asyncio.create_task(Worker(keyless, health=health).run(stopping))
        assert "k1" in await until(lambda: health.why_unready().get("keys"))
        stopping.set()
        await working
        async with hosting(sp):
            assert await sp.result("case") == "hello"
