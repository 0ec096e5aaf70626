"""The tracer against collectors on loopback, over both protocols."""

import asyncio
import contextlib
import ssl

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from safepoint import ConfigError, Unavailable, metrics
from safepoint.adapters.memory.servers import MemoryServers
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.tracer.handler import PROBE_SPAN, Tracer, exporter_from_environment
from safepoint.pipeline.tracer.otlp_settings import load_otlp_settings
from safepoint.testing.spans import Collector, attributes_of
from safepoint.tools.demo.loopback import Request
from tests.secure.certificates import Authority
from tests.support import otlp
from tests.support.records import seal

REF = RunRef("default", "case")
GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INTERNAL,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.UNKNOWN,
}


def batch(count, **fields):
    notes = (seal(REF, Kind.NOTE, f"e{number}", 1, {"salt": ""}, **fields) for number in range(count))
    return [Message(Topic.STEPS, 0, offset, REF.key.encode(), note.raw) for offset, note in enumerate(notes)]


def names(collector):
    return {span.name for span in collector.spans.values()} - {PROBE_SPAN}


@contextlib.asynccontextmanager
async def over_grpc(collector, credentials=None):
    class Service:
        async def Export(self, export, context):
            request = Request("POST", "", dict(context.invocation_metadata()), b"")
            status, reply = await asyncio.to_thread(collector.take, export, request)
            if status != 200:
                await context.abort(GRPC_CODES.get(status, grpc.StatusCode.UNAVAILABLE))
            return ExportTraceServiceResponse.FromString(reply)

    server = grpc.aio.server()
    add_TraceServiceServicer_to_server(Service(), server)
    address = "127.0.0.1:0"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(0)


@contextlib.asynccontextmanager
async def answering(reply, tls=None):
    """A server that gives every request this reply. Yields its address and the requests."""
    requests = []

    async def serve(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %b\r\ncontent-length: 0\r\nconnection: close\r\n\r\n" % reply)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests


@pytest.fixture(params=["http/protobuf", "grpc"])
async def collector(request, otel):
    with otlp.collector() as running:
        if request.param == "grpc":
            async with over_grpc(running) as address:
                otel(protocol="grpc", endpoint=address, insecure="true")
                yield running
        else:
            otel(endpoint=running.url)
            yield running


@contextlib.asynccontextmanager
async def tracing():
    tracer = Tracer(MemoryServers(lambda: 1).backend(), exporter_from_environment())
    try:
        yield tracer
    finally:
        await tracer.close()


@pytest.fixture
def counted():
    def now():
        return {each: metrics.SPANS.labels(each).collect()[0].samples[0].value for each in ("exported", "rejected")}

    before = now()
    return lambda: {result: count - before[result] for result, count in now().items()}


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
async def test_the_standard_variables_are_honoured(collector, otel, monkeypatch, compression):
    otel(headers="x-key=general", traces_headers="X-Key=Bearer%20abc==", compression=compression)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "cards")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging")
    async with tracing() as tracer:
        await tracer.handle(batch(3))
    assert len(collector.spans) == 3
    request = collector.last_request
    assert request.headers["x-key"] == "Bearer abc=="
    if request.body:  # gRPC's server does not show how a call was compressed.
        assert request.headers["content-encoding"] == compression
        assert request.body.startswith(b"\x1f\x8b") == (compression == "gzip")
    resource = attributes_of(collector.last_export.resource_spans[0].resource)
    assert (resource["service.name"], resource["deployment.environment.name"]) == ("cards", "staging")


@pytest.mark.parametrize(("variable", "value"), [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none")])
async def test_a_tracer_that_is_turned_off_sends_nothing(otel, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with otlp.collector() as collector:
        otel(endpoint=collector.url)
        async with tracing() as tracer:
            await tracer.handle(batch(1))
    assert collector.requests == 0


@pytest.mark.parametrize("status", [400, 401, 429, 500, 503])
async def test_spans_wait_for_a_collector_that_takes_nothing(collector, counted, status):
    collector.status_for = lambda spans: status if spans else 200  # The Collector answers an empty request itself.
    async with tracing() as tracer:
        with pytest.raises(Unavailable, match="wait in Kafka"):
            await tracer.handle(batch(8))
        assert await read_dead_letters(tracer.backend) == []
    assert counted() == {"exported": 0, "rejected": 0}


async def test_a_collector_that_hangs_is_given_up_on_at_the_timeout(collector, otel):
    otel(timeout=100)
    collector.answering.clear()
    async with tracing() as tracer:
        with pytest.raises(Unavailable, match=r"TimeoutError|DEADLINE_EXCEEDED"):
            await tracer.handle(batch(1))
    collector.answering.set()


async def test_a_runs_record_of_any_kind_is_a_span_and_only_a_first_one_is_a_root():
    collector = Collector()
    records = [seal(REF, kind, kind, 1, {"salt": ""}) for kind in Kind]
    tracer = Tracer(MemoryServers(lambda: 1).backend(), collector)
    await tracer.handle([Message(Topic.CHECKPOINTS, 0, 0, REF.key.encode(), record.raw) for record in records])
    assert {span.name: span.parent_id for span in collector.spans.values()} == {
        kind: None if kind in ("submit", "fork", "fence", "conversation") else REF.key[:16]
        for kind in Kind
        if kind is not Kind.BUDGET
    }


@pytest.mark.parametrize("status", [400, 422, 500])
async def test_a_refused_span_is_found_and_kept(collector, counted, status):
    collector.status_for = lambda spans: status if any(span.name == "e5" for span in spans) else 200
    async with tracing() as tracer:
        await tracer.handle(batch(8))
        assert [letter.id for letter in await read_dead_letters(tracer.backend)] == ["steps:0:5"]
    assert (len(names(collector)), counted()) == (7, {"exported": 7, "rejected": 1})


@pytest.mark.parametrize("length", [1, 2, 4, 1000])
async def test_an_outage_that_begins_at_any_moment_of_the_search_blames_no_span(collector, length):
    for start in range(1, 10):
        collector.requests, collector.spans, outage = 0, {}, range(start, start + length)
        collector.status_for = lambda spans, down=outage: 500 if len(spans) > 2 or collector.requests in down else 200
        async with tracing() as tracer:
            with contextlib.suppress(Unavailable):
                await tracer.handle(batch(8))
            collector.requests = outage.stop
            await tracer.handle(batch(8))
            assert (len(names(collector)), await read_dead_letters(tracer.backend)) == (8, [])


async def test_a_batch_over_the_collectors_size_limit_goes_in_parts(collector):
    async with tracing() as tracer:
        await tracer.handle(batch(300, attributes={"text": "x" * 16_000}))  # gRPC's default limit is 4 MiB.
    assert len(names(collector)) == 300


async def test_spans_that_the_collector_drops_are_counted_and_kept_if_it_is_known_which(collector, counted, caplog):
    async with tracing() as tracer:
        collector.drops = lambda span: span.name in ("e1", "e2")
        await tracer.handle(batch(8))
        assert (collector.requests, counted()) == (1, {"exported": 6, "rejected": 2})
        assert all(part in caplog.text for part in ("dropped spans", "over quota", "steps:0:0-7"))
        collector.drops = lambda span: True
        await tracer.handle(batch(3))
        causes = [letter.cause for letter in await read_dead_letters(tracer.backend)]
    assert causes == ["span_refused: the collector dropped it (over quota)"] * 3
    assert counted() == {"exported": 6, "rejected": 5}


@pytest.mark.parametrize(
    ("reply", "problem", "calls"),
    [(b"200 OK\r\ncontent-type: text/html", "a web page", 2), (b"429 Busy\r\nretry-after: 60", "429|a pause", 1)],
)
async def test_a_web_page_is_no_collector_and_retry_after_is_kept_to(otel, reply, problem, calls):
    async with answering(reply) as (address, requests):
        otel(endpoint=f"http://user:hunter2@{address}")
        async with tracing() as tracer:
            for _ in range(2):
                with pytest.raises(Unavailable, match=problem) as raised:
                    await tracer.handle(batch(1))
    assert len(requests) == calls
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_mutual_tls_needs_both_certificates(otel, tmp_path, protocol, counted):
    authority, stranger = Authority(tmp_path, "authority"), Authority(tmp_path, "stranger")
    (certificate, key), (client, client_key) = authority.issue("collector"), authority.issue("tracer")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.file)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    pair = (key.read_bytes(), certificate.read_bytes())
    credentials = grpc.ssl_server_credentials([pair], authority.file.read_bytes(), require_client_auth=True)
    async with answering(b"200 OK", tls) as (web, _), over_grpc(otlp.Collector(), credentials) as rpc:
        otel(protocol=protocol, endpoint=f"https://{rpc if protocol == 'grpc' else web}")
        for variables in (
            {"certificate": authority.file},
            {"certificate": stranger.file, "client_certificate": client, "client_key": client_key},
        ):
            otel(**variables)
            async with tracing() as tracer:
                with pytest.raises(Unavailable):
                    await tracer.handle(batch(1))
        otel(certificate=authority.file)
        async with tracing() as tracer:
            await tracer.handle(batch(1))
    assert counted()["exported"] == 1


@pytest.mark.parametrize(
    ("variables", "endpoint", "timeout_seconds"),
    [
        ({}, "http://localhost:4318/v1/traces", 10),
        ({"protocol": "GRPC", "timeout": 2500}, "http://localhost:4317", 2.5),
        ({"endpoint": "https://otel.example/base/", "timeout": 5}, "https://otel.example/base/v1/traces", 5),
        ({"endpoint": "http://a", "traces_endpoint": "http://b/in", "traces_timeout": 500}, "http://b/in", 0.5),
    ],
)
def test_endpoint_and_timeout(otel, variables, endpoint, timeout_seconds):
    otel(**variables)
    settings = load_otlp_settings()
    assert (settings.endpoint, settings.timeout_seconds) == (endpoint, timeout_seconds)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("endpoint", "collector:4318"),
        ("endpoint", "http://user:hunter2@collector:port"),
        ("protocol", "http/json"),
        ("traces_compression", "zip"),
        ("timeout", "10s"),
        ("headers", "Authorization: Bearer hunter2=="),
        ("headers", "key=hunter2%0Aother"),
        ("certificate", "missing.pem"),
        ("certificate", __file__),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_variable_is_named_at_the_start(otel, caplog, name, value):
    otel(**{name: value})
    with pytest.raises(ConfigError, match=f"OTEL_EXPORTER_OTLP_{name.upper()}") as raised:
        exporter_from_environment()
    assert "hunter2" not in str(raised.value) + caplog.text
