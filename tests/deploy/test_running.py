"""The deployments' own commands and environments, on real servers."""

import asyncio
import contextlib
import queue
import secrets as randomness
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from standardwebhooks import Webhook

from safepoint.testing.spans import attributes_of
from tests.conftest import _drop_namespace
from tests.deploy import image
from tests.deploy.containers import Copy, from_compose, from_manifests
from tests.deploy.rendering import SERVICES, compose, triggers
from tests.support.otlp import collector
from tests.support.pipeline import client
from tests.support.waiting import until

PERSISTERS = 3


@pytest.fixture
def centre():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.put((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts = queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder():
    """Not tmp_path, which another user cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


class Lag:
    """Reads lag as KEDA's Kafka scaler does: each partition's end, less the group's committed offset or 0."""

    def __init__(self, settings, manifests, admin, reader):
        self._admin, self._reader = admin, reader
        self._prefix = settings.namespace
        self._triggers = triggers(manifests)

    async def by_consumer(self):
        lags = {}
        for consumer, trigger in self._triggers:
            group, topic = (
                self._prefix + trigger[each].removeprefix("safepoint") for each in ("consumerGroup", "topic")
            )
            ends = await self._reader.end_offsets([TopicPartition(topic, number) for number in range(12)])
            assert any(ends.values()), f"Nothing was written to {topic}."
            committed = await self._admin.list_consumer_group_offsets(group)
            lag = sum(end - (committed[each].offset if each in committed else 0) for each, end in ends.items())
            lags[consumer] = max(lags.get(consumer, 0), abs(lag))
        return lags

    async def members(self, consumer):
        (answer,) = await self._admin.describe_consumer_groups([f"{self._prefix}.{consumer}"])
        (group,) = answer.to_object()["groups"]
        return len(group["members"]) if group["state"] == "Stable" else None


async def one_run_through(copies, sp, centre, traces, secrets):
    gateway, console = copies["gateway"], copies["console"]
    _, token = await gateway.execute("safepoint", "tokens", "issue", "bot", "--role", "agent")
    bearer = {"Authorization": f"Bearer {token}"}

    await sp.profiles.put("c-7", addresses=["+447700900123"], plan="gold")
    await sp.contacts.send("call-1", address="+447700900123", customer="c-7")
    context = await gateway.get(8080, "/v1/contexts/call-1?wait=20", headers=bearer)
    assert context.is_success, context.text
    assert (context.json()["staged"], context.json()["profile"]["plan"]) == (True, "gold")

    await sp.start("lost-card", "case-1", "I left my card on the bus", customer="c-7")
    post = await asyncio.to_thread(centre.posts.get, timeout=120)
    handoff = Webhook(secrets["SAFEPOINT_HANDOFF_SECRET"]).verify(*post)["data"]
    await sp.reviews.hand_back(handoff["id"], "reissue", reviewer="desk")
    assert await sp.result("case-1", wait=120) == {"intent": "committed", "desk": "reissue"}
    assert (await gateway.get(8080, "/v1/runs/case-1/status", headers=bearer)).json() == {"status": "completed"}
    await until(
        lambda: "case-1" in {attributes_of(span).get("safepoint.run.id") for span in list(traces.spans.values())}
    )

    _, link = await console.execute("safepoint", "tokens", "issue", "alice", "--link")
    link = urlsplit(link)
    welcome = await console.get(8750, f"{link.path}?{link.query}", headers={"Host": link.netloc})
    session = {"Host": link.netloc, "Cookie": welcome.headers["set-cookie"].partition(";")[0]}
    assert "case-1" in (await console.get(8750, "/runs", headers=session)).text


async def check_deployment(containers, built, settings, manifests, secrets, centre, folder):
    postgres = urlsplit(containers["persister"].environment["SAFEPOINT_POSTGRES_URL"])
    async with contextlib.AsyncExitStack() as stack:
        traces = stack.enter_context(collector())
        addresses = {
            "SAFEPOINT_KAFKA": settings.kafka,
            "SAFEPOINT_REDIS_URL": settings.redis_url,
            "SAFEPOINT_POSTGRES_URL": postgres._replace(
                netloc=f"{postgres.username}@{settings.postgres_url.rpartition('@')[2].partition('/')[0]}"
            ).geturl(),
            "OTEL_EXPORTER_OTLP_ENDPOINT": traces.url,
            "SAFEPOINT_HANDOFF_URL": f"http://127.0.0.1:{centre.server_port}/",
        }

        async def start(name):
            return await stack.enter_async_context(Copy(name, containers[name], built, addresses, folder).running())

        early = await start("persister")
        await early.until_answering("/healthz")
        assert not await early.passes_its_checks()
        assert await (await start("migrate")).exit_status() == 0
        copies = {"persister": early} | {name: await start(name) for name in SERVICES - {"persister"}}
        persisters = [early, *[await start("persister") for _ in range(PERSISTERS - 1)]]
        everyone = {*copies.values(), *persisters}
        for each in everyone:
            await each.until_answering("/readyz")
            await until(each.passes_its_checks, timeout=120)

        admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
        stack.push_async_callback(admin.close)
        await admin.start()
        reader = await stack.enter_async_context(AIOKafkaConsumer(bootstrap_servers=settings.kafka))
        lag = Lag(settings, manifests, admin, reader)

        async def shared_by_all():
            return await lag.members("persister") == PERSISTERS

        await until(shared_by_all, timeout=120)
        keys = secrets["SAFEPOINT_ENCRYPTION_KEYS"]
        sp = await stack.enter_async_context(
            client(settings, encryption_keys=keys, lease_seconds=30, timeout_seconds=20)
        )
        await one_run_through(copies, sp, centre, traces, secrets)

        async def lagging_are(*consumers):
            async def so():
                await asyncio.sleep(0.2)
                return {name for name, records in (await lag.by_consumer()).items() if records} == set(consumers)

            await until(so, timeout=120)

        async def stop(stopping):
            for each in stopping:
                each.process.terminate()
            assert {each.name for each in stopping if await each.exit_status()} == set()

        await lagging_are()
        await stop(persisters)
        await sp.start("another-agent", "case-2")
        await lagging_are("persister")
        await stop(everyone - set(persisters))
        assert await (await start("retention")).exit_status() == 0


def with_password_of(settings, secrets):
    return secrets | {"SAFEPOINT_POSTGRES_PASSWORD": urlsplit(settings.postgres_url).password}


@pytest.mark.timeout(600)
async def test_a_run_passes_through_the_services_of_the_compose_file(stack, manifests, secrets, centre, folder):
    settings = stack.settings(namespace=f"test_{randomness.token_hex(6)}")
    containers = from_compose(compose(with_password_of(settings, secrets), folder))
    for each in containers.values():
        each.environment["SAFEPOINT_NAMESPACE"] = settings.namespace
    try:
        await check_deployment(containers, image.borrowed(folder), settings, manifests, secrets, centre, folder)
    finally:
        await _drop_namespace(settings)


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_a_run_passes_through_the_manifests_pods_on_the_image_s_install(
    own_stack, manifests, secrets, centre, folder
):
    settings = own_stack.settings()
    containers = from_manifests(manifests, with_password_of(settings, secrets))
    (folder / "image").mkdir()
    await check_deployment(containers, image.built(folder / "image"), settings, manifests, secrets, centre, folder)
