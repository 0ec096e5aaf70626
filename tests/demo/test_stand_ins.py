import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from safepoint import EffectRejected, Unavailable
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from safepoint.pipeline.tracer.spans import add_span
from safepoint.tools.demo.bank import running_bank
from safepoint.tools.demo.collector import running_collector
from safepoint.tools.demo.processes import running, start_python
from tests.support.records import seal


async def test_the_bank_applies_a_key_once_and_lists_every_call():
    key = "a key/with + signs"
    async with running_bank() as bank:
        assert await bank.look_up(key) is None
        first = await bank.call("pay", {"amount": 5}, idempotency_key=key)
        assert await bank.call("pay", {"amount": 5}, "another reply", idempotency_key=key) == first
        assert await bank.look_up(key) == first
        with pytest.raises(EffectRejected):
            await bank.call("pay", {"amount": 6}, idempotency_key=key)
        assert await bank.call("pay", idempotency_key=None) != await bank.call("pay", idempotency_key=None)
        assert [call.applied for call in await bank.ledger()] == [True, False, False, True, True]


def test_the_collector_keeps_a_redelivered_span_once():
    ref, request = RunRef("default", "call"), ExportTraceServiceRequest()
    record = seal(ref, Kind.FENCE, "run_started", 1, {"salt": ""})
    add_span(request.resource_spans.add().scope_spans.add(), ref.key, record)
    with running_collector() as collector, httpx2.Client(base_url=collector.url, trust_env=False) as http:
        bodies = [request.SerializeToString()] * 2 + [b"\xff"]
        assert [http.post("/v1/traces", content=body).status_code for body in bodies] == [200, 200, 400]
    assert list(collector.spans) == [record.id]
    assert [span.name for span in collector.of_run("call")] == ["run_started"]


async def test_a_child_that_dies_before_it_is_ready_is_quoted():
    async with running(await start_python("gate", "-c", "raise SystemExit('no such topic')")) as child:
        with pytest.raises(Unavailable, match=r"(?s)The gate ended with status 1\..*no such topic"):
            await child.expect("ready")
