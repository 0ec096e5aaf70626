from collections import Counter

import pytest

from safepoint import EffectInDoubt
from safepoint.common.dead_letters import read_dead_letters
from safepoint.pipeline.tracer.handler import PROBE_SPAN
from safepoint.testing.spans import attributes_of
from tests.support.pipeline import consumers
from tests.support.stores import crashing
from tests.support.waiting import until


async def test_a_run_that_resumes_three_times_is_one_trace_with_one_span_a_checkpoint(sp, settings, collector):
    def fail(card, idempotency_key):
        raise ValueError(card)

    for _ in range(4):
        async with crashing(sp, "case", customer="customer-4111") as run:
            run.state["card"] = "4111111111111111"
            await run.checkpoint("tool_called")
            await run.checkpoint("account_verified")
    async with sp.run("case") as run:
        await run.checkpoint("resolution_proposed")
        with pytest.raises(EffectInDoubt):
            await run.effect("order", fail, "4111111111111111")
    async with consumers(settings, "tracer"):
        await until(lambda: len(collector.spans) >= 17)

    spans = list(collector.spans.values())
    assert Counter((span.name, attributes_of(span)["safepoint.tier"]) for span in spans) == {
        ("run_started", "durable"): 1,
        ("run_resumed", "durable"): 4,
        ("tool_called", "ephemeral"): 4,
        ("account_verified", "durable"): 4,
        ("resolution_proposed", "supervisor_review"): 1,
        ("effect_started", "durable"): 1,
        ("effect_in_doubt", "durable"): 1,
        ("effect_held", "supervisor_review"): 1,
    }
    assert len({(span.trace_id, attributes_of(span)["safepoint.run.id"]) for span in spans}) == 1
    (root,) = [span for span in spans if not span.parent_span_id]
    assert {span.parent_span_id for span in spans if span is not root} <= collector.spans.keys()
    assert [span.name for span in spans if span.status.code] == ["effect_in_doubt", "effect_held"]
    assert not any(b"411111" in span.SerializeToString() or b"customer-" in span.SerializeToString() for span in spans)


async def test_an_unencodable_attribute_costs_no_span(sp, settings, collector):
    odd = {"object": object(), "cut": "\ud83d", "huge": 2**70, "big": 2**63, "nul": "a\x00b", "tree": {"a": [1]}}
    async with sp.run("case") as run:
        for number in range(100):
            await run.checkpoint("tool_called", number=number, **(odd if number == 50 else {}))
    async with consumers(settings, "tracer"):
        await until(lambda: len(collector.spans) == 101)
    (found,) = [found for found in map(attributes_of, collector.spans.values()) if found.get("number") == 50]
    assert found["safepoint.dropped_attributes"] == "object, cut, huge"
    assert (found["big"], found["nul"], found["tree"]) == (str(2**63), "a\x00b", '{"a":[1]}')


async def test_the_agent_goes_on_while_the_collector_hangs_or_fails_and_the_spans_arrive_late(sp, settings, collector):
    collector.answering.clear()
    collector.status_for = lambda spans: 503
    async with consumers(settings, "tracer"), sp.run("case") as run:
        await until(lambda: collector.requests)
        for _ in range(20):
            await run.checkpoint("step_completed")
        collector.answering.set()
        await until(lambda: collector.requests >= 3)
    assert not collector.spans

    collector.status_for = lambda spans: 200
    async with consumers(settings, "tracer"):
        await until(lambda: len(collector.spans) == 21)
    assert await read_dead_letters(sp._connected().backend) == []


async def test_only_the_span_that_the_collector_refuses_is_a_dead_letter(sp, settings, collector):
    collector.status_for = lambda spans: 400 if any(span.name == "account_verified" for span in spans) else 200
    async with sp.run("case") as run:
        for event in ["step_completed"] * 5 + ["account_verified"] + ["step_completed"] * 5:
            await run.checkpoint(event)
    async with consumers(settings, "tracer"):
        await until(lambda: sum(span.name != PROBE_SPAN for span in collector.spans.values()) == 11)
        (letter,) = await until(lambda: read_dead_letters(sp._connected().backend))
    assert letter.cause == "span_refused: the collector answered 400"
