"""Runs that are really killed, as real Jaeger's query API shows them."""

import pytest

from safepoint import Evidence
from safepoint.common.trace_context import called_from
from safepoint.core.log.codec import read_record
from safepoint.core.ports import Topic
from tests.support.jaeger import parent_of, running_jaeger
from tests.support.pipeline import consumers, process
from tests.support.stores import messages_of
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

CALLER = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331")
KILLED_IN_AN_EFFECT = """
import asyncio, os, signal
from safepoint import Safepoint

async def verify(run):
    await asyncio.sleep(0.05)

async def main():
    async with Safepoint() as sp, sp.run(os.environ["SAFEPOINT_NAMESPACE"]) as run:
        await run.step(verify, event="account_verified")
        await run.effect("order", lambda idempotency_key: os.kill(os.getpid(), signal.SIGKILL))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def jaeger():
    with running_jaeger() as running:
        yield running


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_killed_run_is_one_trace_with_no_span_missing_its_parent(jaeger, sp, settings, otel, protocol):
    otel(protocol=protocol, endpoint=jaeger.endpoints[protocol], compression="gzip")
    run_id = settings.namespace
    async with process(settings, "-c", KILLED_IN_AN_EFFECT) as child:
        assert await child.wait() == -9
    async with consumers(settings, "gate", "tracer"):
        with called_from("00-{}-{}-01".format(*CALLER)):
            async with sp.run(run_id, wait=60) as run:
                await run.effect("order", lambda idempotency_key: "ordered", in_doubt="retry")
                await run.claim("stolen", True, confidence=0.99, evidence=[Evidence(source="call")], wait=60)
                await run.finish()
        await until(lambda: messages_of(settings, Topic.STEPS))
        messages = await messages_of(settings, Topic.CHECKPOINTS) + await messages_of(settings, Topic.STEPS)
        records = {read_record(message).id for message in messages}
        await until(lambda: sum(len(each["spans"]) for each in jaeger.traces_of(run_id)) >= len(records))

    (trace,) = jaeger.traces_of(run_id)
    spans = {span["operationName"]: span for span in trace["spans"]}
    names = {span["spanID"]: name for name, span in spans.items()}
    assert {name: parent_of(span) and names[parent_of(span)] for name, span in spans.items()} == {
        "run_started": None,
        "account_verified": "run_started",
        "effect_started": "run_started",
        "effect_in_doubt": "effect_started",
        "run_resumed": "run_started",
        "effect_retried": "effect_started",
        "effect_completed": "effect_started",
        "claim_made": "run_resumed",
        "claim_judged": "claim_made",
        "run_completed": "run_started",
    }
    tags = {name: {tag["key"]: tag["value"] for tag in span["tags"]} for name, span in spans.items()}
    assert {each["safepoint.checkpoint.id"] for each in tags.values()} == records
    assert [name for name, each in tags.items() if each.get("error")] == ["effect_in_doubt"]
    assert "warnings" not in jaeger.as_otlp(trace["traceID"])
    assert spans["account_verified"]["duration"] >= 45_000
    assert CALLER in [(each["traceID"], each["spanID"]) for each in spans["run_resumed"]["references"]]
