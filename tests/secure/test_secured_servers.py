"""Real Kafka, Redis and Postgres, with TLS, passwords and the rights of docs/operations/security.md."""

import asyncio
import base64
import contextlib
import logging
import traceback

import pytest
from confluent_kafka.admin import AdminClient

from safepoint import ConfigError, Evidence, GatePolicy, Policy, Unavailable
from safepoint.adapters.kafka.lag import CONSUMER_TOPICS, LagReader
from safepoint.adapters.postgres.database import Database
from safepoint.adapters.servers import server_backend
from safepoint.admin.access import revoke_name
from safepoint.admin.migrate import migrate
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Lease, Topic
from safepoint.settings import load_settings
from safepoint.tools.doctor.examine import examine
from tests.console.harness import console_app, person
from tests.console.test_revocation import becomes, is_signed_out, status
from tests.gateway.copies import Copy, token
from tests.secure.rights import CONSUMERS, set_kafka_passwords
from tests.secure.servers import SECRET, password_of
from tests.support.otlp import collector
from tests.support.pipeline import client, consumers
from tests.support.stores import crashing, redis_of
from tests.support.waiting import until

KEY = base64.b64encode(bytes(range(32))).decode()
NO_PASSWORD = {"kafka_username": None, "kafka_password": None}
WRONG = f"not-{SECRET}"


@contextlib.asynccontextmanager
async def backend_of(settings):
    backend = server_backend(settings)
    try:
        yield backend
    finally:
        await backend.close()


async def refused(expected, call, settings, error=Unavailable):
    with pytest.raises(error, match=expected) as raised:
        async with backend_of(settings) as backend:
            await call(backend)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def append(backend):
    return backend.log.append(Topic.STEPS, b"key", b"anything")


def hint(backend):
    return backend.hot.hint(["anything"])


def offsets(backend):
    return backend.store.offsets()


def mutual(secured, authority, password=None):
    certificate, key = authority.issue("admin", password)
    return {"kafka": secured.kafka("MUTUAL"), "kafka_cert_file": certificate, "kafka_key_file": key} | NO_PASSWORD


@pytest.fixture(autouse=True)
def no_password_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not [each.name for each in caplog.get_records("call") if SECRET in each.getMessage()]


async def test_the_pipeline_works_with_the_least_rights(secured, monkeypatch):
    delivered = []

    async def webhook(reader, writer):
        delivered.append(await reader.readuntil(b"}"))
        writer.write(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
        writer.close()

    async with contextlib.AsyncExitStack() as stack:
        spans = stack.enter_context(collector())
        desk = await stack.enter_async_context(await asyncio.start_server(webhook, "127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", spans.url)
        monkeypatch.setenv("SAFEPOINT_HANDOFF_URL", f"http://127.0.0.1:{desk.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("SAFEPOINT_HANDOFF_SECRET", KEY)
        server = await stack.enter_async_context(redis_of(secured.stack.settings()))
        await server.acl_log_reset()
        for name in CONSUMERS:
            await stack.enter_async_context(consumers(secured.settings(name), name))
        sp = await stack.enter_async_context(client(secured.settings("agent"), lease_seconds=30))
        console = await stack.enter_async_context(client(secured.settings("console")))

        budgeted = client(secured.settings("agent"), policy=Policy(gate=GatePolicy(max_error=0.03)))
        async with budgeted, budgeted.run(tenant="budgeted") as run:
            assert "needs_more_reviews" in (await run.claim("tone", "calm", confidence=1, evidence=[], wait=30)).reasons

        await sp.profiles.put("c-7", addresses=["+447700900123"], account_status="active")

        async def staged():
            await sp.contacts.send("call-1", address="+447700900123")
            return (await sp.contacts.context("call-1", wait=1)).staged

        await until(staged, 60)

        async with crashing(sp, "case", customer="c-7") as run:
            assert (await run.context()).profile["account_status"] == "active"
            await run.checkpoint("thinking")
            await run.claim("intent", "new card", confidence=1, evidence=[Evidence(source="turn:1")], wait=30)
            handoff = await run.handoff("fraud", "A stolen card.")
        await until(lambda: delivered)
        await until(console.reviews.list)
        await console.reviews.hand_back(handoff.id, "reissue", reviewer="desk")
        async with sp.run("case") as run:
            assert (await run.handoff("fraud", "A stolen card.", wait=30)).value == "reissue"
        async with sp.run("case") as run:
            await run.finish(run.facts["intent"])
        assert await console.result("case") == "new card"
        async with sp.run("unwanted", customer="c-7") as run:
            await run.checkpoint("account_verified")
        await console.cancel("unwanted")
        await until(lambda: console.runs(status="canceled"))
        await until(lambda: any(span.name == "thinking" for span in spans.spans.copy().values()))

        @sp.conversation("support")
        async def support(turn):
            turn.emit("Hel")
            return "Hello"

        async def has_subscriptions(count):
            return len(await server.pubsub_channels("*:chunks")) == count

        async with contextlib.aclosing(sp.listen("support", "chat-1")) as utterances:
            await sp.send("support", "chat-1", "Hi", message_id="m1", customer="c-7")
            assert [(await anext(utterances)).value for _ in range(2)] == ["Hel", "Hello"]
            await until(lambda: has_subscriptions(1))
        await until(lambda: has_subscriptions(0))

        async with client(secured.settings("operator")) as officer:
            assert (await officer.erase("c-7")).runs == 3
        assert await server.keys("*:chunks") == []

        operator = await stack.enter_async_context(backend_of(secured.settings("operator")))

        async def all_have_written_a_dead_letter():
            writers = {name for each in await read_dead_letters(operator) for name in each.consumer.split(", ")}
            return writers == set(CONSUMERS)

        for topic in {topic for topics in CONSUMER_TOPICS.values() for topic in topics}:
            await operator.log.append(topic, b"key", b"not a record")
        await until(all_have_written_a_dead_letter)
        assert await migrate(secured.settings("operator")), "The operator may make the topics sync."
        assert [each for each in await examine(secured.settings("operator")) if each.level == "problem"] == []
        assert [(each["username"], each["object"]) for each in await server.acl_log()] == []  # These fail in silence.


async def test_each_service_reports_lag_on_the_topics_that_it_can_read(secured):
    async with backend_of(secured.settings("operator")) as backend:
        await backend.log.append(Topic.CLAIMS, b"key", b"waiting")
    for service in (*CONSUMERS, "console"):
        reader = LagReader(secured.settings(service))
        try:
            waiting = sum(each.records for each in await reader.lags() if each.consumer == "gate")
            assert bool(waiting) == (service in ("persister", "gate"))
        finally:
            await reader.close()


async def test_those_rights_allow_no_more(secured):
    def read_checkpoints(backend):
        return backend.log.read(Topic.CHECKPOINTS, 0, 0)

    await refused("denied this user", append, secured.settings("tracer"))
    await refused("denied this user", read_checkpoints, secured.settings("gate"))
    await refused("that this user may describe", append, secured.settings("stranger"), ConfigError)
    await refused("denied this user.*offsets", offsets, secured.settings("gate"))
    await refused("denied this user", hint, secured.settings("agent", namespace="another"))
    for user in ("gate", "persister", "hydrator"):
        await refused(
            "denied this user", lambda backend: backend.hot.acquire(Lease("run", "t")), secured.settings(user)
        )
    with pytest.raises(ConfigError, match="TopicAuthorizationFailed"):
        await migrate(secured.settings("agent", namespace="another"))
    with pytest.raises(Unavailable, match=r"denied this user.*GroupAuthorizationFailed"):
        async with consumers(secured.settings("agent"), "gate") as tasks:
            await asyncio.wait(tasks, timeout=30)
    database = Database(secured.settings("agent"))
    with pytest.raises(Unavailable, match="permission denied for table records"):
        async with database.connection(30) as connection:
            await connection.execute("DELETE FROM safepoint.records")
    await database.close()


@pytest.mark.parametrize("way", ["mutual_tls", "plain", "scram_sha_256", "scram_without_tls"])
async def test_every_kafka_client_can_sign_in_each_way(secured, way):
    changes = {
        "mutual_tls": mutual(secured, secured.authority, SECRET) | {"kafka_key_password": SECRET},
        "plain": {"kafka_sasl_mechanism": "PLAIN"},
        "scram_sha_256": {"kafka_sasl_mechanism": "SCRAM-SHA-256"},
        "scram_without_tls": {"kafka": secured.kafka("CLEAR"), "kafka_tls": False},
    }[way]
    others = {"redis_url": secured.stack.redis.url, "postgres_url": secured.stack.postgres.url}
    settings = secured.settings("admin", namespace=way, redis_password=None, postgres_password=None, **others | changes)
    await migrate(settings, partitions=1)
    async with client(settings, lease_seconds=30) as sp, consumers(settings, "gate"), sp.run() as run:
        await run.claim("intent", "new card", confidence=1, evidence=[Evidence(source="turn:1")], wait=30)
        assert run.facts["intent"] == "new card"


async def test_leases_are_renewed_over_mutual_tls_with_a_password_from_a_file(secured, tmp_path, monkeypatch):
    (tmp_path / "password").write_text(password_of("agent") + "\n")
    monkeypatch.setenv("SAFEPOINT_REDIS_PASSWORD_FILE", str(tmp_path / "password"))
    certificate, key = secured.authority.issue("agent")
    url = secured.redis_url("agent:outdated")
    with_certificate = f"{url}&ssl_certfile={certificate}&ssl_keyfile={key}"
    async with redis_of(secured.stack.settings()) as server:
        await server.config_set("tls-auth-clients", "yes")
        try:
            await refused("certificate", hint, secured.settings("agent", redis_url=url))
            settings = load_settings(redis_url=with_certificate, lease_seconds=60)
            async with backend_of(settings) as backend:
                assert await backend.hot.acquire(Lease("renewed", "token"))
                await server.pexpire("safepoint:{renewed}:lease", 30_000)

                async def renewed():
                    return await server.pttl("safepoint:{renewed}:lease") > 30_000

                await until(renewed)
        finally:
            await server.config_set("tls-auth-clients", "no")


async def test_a_kafka_password_that_is_changed_under_a_client_is_named_and_can_be_put_back(secured):
    admin = AdminClient({"bootstrap.servers": secured.stack.settings().kafka})

    async def outcome():
        if connected := backend.log._writes._client:
            for connection in list(connected._conns.values()):
                connection.close()
        try:
            await append(backend)
        except Unavailable as error:
            return str(error)
        return "written"

    async def becomes(expected):
        async def seen():
            return expected in await outcome()

        await until(seen)

    async with backend_of(secured.settings("agent", timeout_seconds=1)) as backend:
        await becomes("written")
        set_kafka_passwords(admin, "SCRAM_SHA_512", {"agent": WRONG})
        try:
            await becomes("refused the user name or password")
        finally:
            set_kafka_passwords(admin, "SCRAM_SHA_512", {"agent": password_of("agent")})
        await becomes("written")


async def test_a_kafka_refusal_names_its_cause(secured):
    cases = [
        ("refused the user name or password", {"kafka_password": WRONG}),
        ("refused the user name or password", {"kafka_username": "nobody"}),
        ("refused the user name or password", {"kafka_password": WRONG, "kafka_sasl_mechanism": "PLAIN"}),
        ("wants a password", NO_PASSWORD),
        ("not trusted.*SAFEPOINT_KAFKA_CA_FILE", {"kafka_ca_file": secured.other_authority.file}),
        ("not trusted.*SAFEPOINT_KAFKA_CA_FILE", {"kafka_ca_file": None}),
        ("certificate for another host", {"kafka": secured.kafka("SASL").replace("127.0.0.1", "localhost")}),
        ("wants TLS", {"kafka_tls": False}),
        ("SAFEPOINT_KAFKA_TLS=false", {"kafka": secured.kafka("CLEAR")}),
        (
            "does not offer PLAIN",
            {"kafka": secured.kafka("CLEAR"), "kafka_tls": False, "kafka_sasl_mechanism": "PLAIN"},
        ),
        ("takes no password", {"kafka": secured.stack.settings().kafka, "kafka_tls": False}),
        ("client certificate", {"kafka": secured.kafka("MUTUAL")} | NO_PASSWORD),
        ("client certificate", mutual(secured, secured.other_authority)),
    ]
    for expected, changes in cases:
        await refused(expected, append, secured.settings("admin", **changes))

    wrong = secured.settings("gate", kafka_password=WRONG)
    with pytest.raises(Unavailable, match="refused the user name or password"):
        await migrate(wrong)
    with pytest.raises(Unavailable, match="refused the user name or password"):
        async with consumers(wrong, "gate") as tasks:
            await asyncio.wait(tasks, timeout=30)
    (finding,) = [each for each in await examine(wrong) if each.check == "kafka"]
    assert "refused the user name or password" in finding.message
    assert "SAFEPOINT_KAFKA_PASSWORD" in finding.fix


async def test_a_redis_refusal_names_its_cause(secured):
    plain_port = secured.stack.redis.port
    cases = [
        ("refused the user name or password", {"redis_password": WRONG}),
        ("refused the user name or password", {"redis_password": None}),
        ("not trusted.*ssl_ca_certs", {"redis_url": secured.redis_url("gate", authority=secured.other_authority.file)}),
        ("certificate for another host", {"redis_url": secured.redis_url("gate", host="localhost")}),
        ("each PEM file", {"redis_url": secured.redis_url("gate", authority="/no/such.pem")}),
        ("rediss:// for a port with TLS", {"redis_url": f"redis://gate@127.0.0.1:{secured.redis_port}"}),
        ("redis:// for a port with no TLS", {"redis_url": f"rediss://gate@127.0.0.1:{plain_port}"}),
    ]
    for expected, changes in cases:
        await refused(expected, hint, secured.settings("gate", **changes))


async def test_a_postgres_refusal_names_its_cause(secured):
    url = secured.postgres_url("agent")
    cases = [
        ("refused the user name or password", {"postgres_password": WRONG}),
        ("refused the user name or password", {"postgres_password": None}),
        (
            "not trusted.*sslrootcert",
            {"postgres_url": secured.postgres_url("agent", authority=secured.other_authority.file)},
        ),
        ("certificate for another host", {"postgres_url": secured.postgres_url("agent", host="localhost")}),
        ("each PEM file", {"postgres_url": secured.postgres_url("agent", authority="/no/such.pem")}),
        ("no encryption.*sslmode", {"postgres_url": url.replace("verify-full", "disable")}),
        ("no database", {"postgres_url": url.replace("/safepoint?", "/other?")}),
    ]
    for expected, changes in cases:
        await refused(expected, offsets, secured.settings("agent", **changes))


async def test_the_gateway_and_the_console_hear_of_a_revocation_that_no_agent_could_write(secured):
    async with (
        client(secured.settings("agent")) as sp,
        console_app(secured.settings("console")) as console,
        person(console, "leaver", "senior") as browser,
        backend_of(secured.settings("operator")) as operator,
    ):
        gateway, issued = Copy(sp), token(name="leaver")
        assert await status(gateway, issued) == 200
        with pytest.raises(Unavailable):
            await revoke_name(gateway.backend.log, "default", "leaver", "agent")
        await revoke_name(operator.log, "default", "leaver", "operator")
        await becomes(gateway, issued, 401)
        await is_signed_out(browser)
