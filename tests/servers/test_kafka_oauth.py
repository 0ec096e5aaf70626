"""OAUTHBEARER over TLS, on a real broker that ends each session when its token expires."""

import asyncio
import contextlib
import logging
import ssl
import time
import traceback

import pytest

from safepoint import ConfigError, Unavailable
from safepoint.adapters.kafka.common import client_options
from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.tokens import token_provider
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Topic
from safepoint.local import free_ports
from safepoint.settings import Settings
from tests.secure.certificates import Authority
from tests.support.kafka import closing, kafka_cluster
from tests.support.pipeline import client, consumers, process
from tests.support.token_endpoint import CLIENT_ID, CLIENT_SECRET, ISSUED, SCOPE, new_token, token_endpoint
from tests.support.waiting import until


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"), "ours")


@pytest.fixture(scope="module")
def identity(authority):
    certificate, key = authority.issue("server")
    (both := key.with_name("both.pem")).write_bytes(key.read_bytes() + certificate.read_bytes())
    return both


@pytest.fixture(scope="module")
def kafka(identity):
    def add_listener(broker):
        own = broker._own
        listeners = (
            f"CLIENT://127.0.0.1:{own.client},REPLICATION://127.0.0.1:{own.replication},"
            f"CONTROLLER://127.0.0.1:{own.controller},OAUTH://127.0.0.1:{port}"
        )
        module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
        broker.configure(
            {
                "listeners": listeners,
                "advertised.listeners": listeners,
                "listener.security.protocol.map": "CLIENT:PLAINTEXT,REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT,"
                "OAUTH:SASL_SSL",
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": identity,
                "sasl.enabled.mechanisms": "OAUTHBEARER",
                "listener.name.oauth.oauthbearer.sasl.jaas.config": f"{module} required "
                f'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="{SCOPE}";',
                "connections.max.reauth.ms": 3_600_000,
                "connection.failed.authentication.delay.ms": 0,
            }
        )

    [port] = free_ports(1)
    with kafka_cluster(prepare=add_listener):
        yield f"127.0.0.1:{port}"


@pytest.fixture
def endpoint(identity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity)
    with token_endpoint(context) as running:
        yield running


@pytest.fixture
def credentials(endpoint, authority):
    return {
        "kafka_ca_file": authority.file,
        "kafka_oauth_token_url": endpoint.url,
        "kafka_oauth_client_id": CLIENT_ID,
        "kafka_oauth_client_secret": CLIENT_SECRET,
        "kafka_oauth_scope": SCOPE,
        "kafka_oauth_extensions": "logicalCluster=lkc-1, identityPoolId=pool-1",
    }


@pytest.fixture
def settings_with(kafka, authority, new_namespace):
    return lambda **given: Settings(
        **new_namespace.model_dump() | {"kafka": kafka, "kafka_ca_file": authority.file} | given
    )


def assert_no_secret(text):
    assert not [each for each in ("hunter2", *ISSUED) if each in text]


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "aiokafka")
    yield
    assert_no_secret("".join(each.getMessage() for each in caplog.get_records("call")))


async def failure_of(call):
    with pytest.raises((Unavailable, RuntimeError)) as raised:
        await call
    assert_no_secret("".join(traceback.format_exception(raised.value)))
    return str(raised.value)


async def test_every_client_signs_in_with_one_token(settings_with, credentials, endpoint):
    settings = settings_with(**credentials)
    await migrate(settings, partitions=1, sync=False)
    async with client(settings, lease_seconds=30) as sp, consumers(settings, "persister"):
        async with sp.run("case") as run:
            await run.checkpoint("step_completed")
        await until(sp.runs)
    async with closing(LagReader(settings)) as reader:
        assert await reader.lags()
    assert len((await survey(settings)).topics) == len(Topic)
    assert endpoint.requests == 1
    assert_no_secret(repr(settings))


async def test_writes_go_on_as_tokens_and_sessions_expire(settings_with, credentials, endpoint):
    await migrate(settings_with(kafka_oauth_token_function=new_token), partitions=1, sync=False)
    endpoint.seconds, offsets = 2, []
    async with closing(KafkaLog(settings_with(**credentials))) as log:

        async def has_had_three_tokens():
            offsets.append(await log.append(Topic.STEPS, b"key", b"value"))
            return endpoint.requests >= 3

        await until(has_had_three_tokens)
        await until(lambda: not log._writes._client._connections)  # Each closes before its session ends.
    assert offsets == list(range(len(offsets)))


async def test_the_command_line_imports_the_function_that_its_variable_names(settings_with, tmp_path):
    (tmp_path / "bank_tokens.py").write_text(f"def token():\n    return {new_token()!r}, {time.time() * 1000 + 3e5}\n")
    settings = settings_with(kafka_oauth_token_function="bank_tokens:token")
    async with process(settings, "-P", "-m", "safepoint", "migrate", "--partitions", "1", cwd=tmp_path) as command:
        assert await command.wait() == 0

    async def token():
        return new_token()

    assert (await survey(settings_with(kafka_oauth_token_function=token))).topics


async def test_a_refused_token_is_named_and_replaced(settings_with):
    tokens = iter([new_token(scope="another"), new_token()])
    settings = settings_with(kafka_oauth_token_function=lambda: (next(tokens), time.time() + 300))
    assert "insufficient_scope" in await failure_of(survey(settings))

    async def signs_in():
        with contextlib.suppress(Unavailable):
            return await survey(settings)

    await until(signs_in)


async def test_a_wrong_secret_is_named_and_does_not_flood_the_endpoint(settings_with, credentials, endpoint):
    settings = settings_with(**credentials | {"kafka_oauth_client_secret": "not-hunter2"})
    for said in await asyncio.gather(*(failure_of(survey(settings)) for _ in range(10))):
        assert "HTTP 401 invalid_client: ... is not its secret" in said
    assert endpoint.requests < 5


@pytest.mark.parametrize(
    ("reply", "expected"), [((307, {}), "HTTP 307"), ((200, []), "no access_token"), ((503, "down"), "HTTP 503")]
)
async def test_an_endpoints_bad_reply_is_named(credentials, endpoint, reply, expected):
    endpoint.reply = reply
    assert expected in await failure_of(token_provider(Settings(**credentials)).token())
    assert endpoint.requests == 1


async def test_an_endpoint_that_is_not_trusted_gets_no_secret(credentials, endpoint):
    settings = Settings(**credentials | {"kafka_ca_file": None})
    assert "not trusted" in await failure_of(token_provider(settings).token())
    assert endpoint.requests == 0


async def test_a_valid_token_outlasts_an_outage_of_its_endpoint(credentials, endpoint, monkeypatch):
    provider, began = token_provider(Settings(**credentials)), time.time()
    token, endpoint.reply = await provider.token(), (503, {})
    monkeypatch.setattr(time, "time", lambda: began + 280)
    assert await provider.token() == token
    await until(lambda: endpoint.requests == 2)
    monkeypatch.setattr(time, "time", lambda: began + 400)
    assert "HTTP 503" in await failure_of(provider.token())


def leaky():
    raise PermissionError(CLIENT_SECRET)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (leaky, "raised PermissionError"),
        (lambda: None, "must return a token"),
        (lambda: "two\x01fields", "must return a token"),
        ("no_such_module:token", "No module named"),
    ],
)
async def test_a_functions_failure_is_named(function, expected):
    assert expected in await failure_of(token_provider(Settings(kafka_oauth_token_function=function)).token())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"kafka_oauth_token_url": "http://login.example.com/token"}, "https://"),
        ({"kafka_oauth_client_secret": None}, "CLIENT_SECRET"),
        ({"kafka_oauth_token_function": "app:token"}, "not both"),
        ({"kafka_username": "agent"}, "KAFKA_USERNAME"),
        ({"kafka_oauth_extensions": "cluster"}, "NAME=VALUE"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_connection(credentials, changes, expected):
    with pytest.raises(ConfigError, match=expected):
        client_options(Settings(**credentials | changes))
