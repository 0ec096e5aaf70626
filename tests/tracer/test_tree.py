"""The shape of a run's trace, with the real SDK, worker, gate and tracer in memory."""

import asyncio
import contextlib

import pytest

from safepoint import EffectInDoubt, EffectRejected, Evidence
from safepoint.common.trace_context import called_from
from safepoint.testing import Crashed
from tests.tracer.reading import SECRET, edges, seconds, whole_trace

DAY = 86_400
EVIDENCE = [Evidence(source="transcript", excerpt=SECRET)]


async def killed_in(world, work):
    """Run `work(run, stuck)` until it awaits `stuck()`, and kill its process there."""
    reached = asyncio.Event()

    async def stuck(idempotency_key=None):
        reached.set()
        await asyncio.Event().wait()

    async def agent():
        async with world.sp.run("case") as run:
            await work(run, stuck)

    task = asyncio.create_task(agent())
    await reached.wait()
    await world.crash()
    task.cancel()
    with contextlib.suppress(Crashed, asyncio.CancelledError):
        await task
    await world.advance(10)


async def test_a_hosted_run_that_waits_two_days_for_a_person_is_one_tree(world):
    async def verify(run):
        run.state["card"] = SECRET
        await asyncio.sleep(30)

    async def order(card, idempotency_key):
        await asyncio.sleep(60)
        return card

    @world.sp.agent("cards")
    async def cards(run, input):
        await run.step(verify, event="account_verified")
        await run.claim("stolen", SECRET, confidence=0.99, evidence=EVIDENCE)
        await run.propose("refund", SECRET, action=SECRET, confidence=0.5, evidence=EVIDENCE)
        await run.checkpoint("tool_called", tool="list_cards")
        return await run.effect("order", order, SECRET)

    await world.sp.start("cards", "case", SECRET, customer=SECRET)
    await world.advance(30)
    await world.advance(1)
    await world.advance(2 * DAY)
    await whole_trace(world)
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.assess(review.id, SECRET, reviewer="supervisor")
    await world.sp.reviews.decide(review.id, "approve", reviewer="supervisor", note=SECRET)
    await world.advance(1)
    await world.advance(60)

    spans = await whole_trace(world)
    assert edges(spans) == [
        ("run_submitted", "run_started"),
        ("run_started", "account_verified"),
        ("run_started", "claim_made"),
        ("claim_made", "claim_judged"),
        ("run_started", "resolution_proposed"),
        ("run_started", "run_parked"),
        ("resolution_proposed", "review_assessed"),
        ("resolution_proposed", "review_decided"),
        ("run_submitted", "run_resumed"),
        ("run_resumed", "tool_called"),
        ("run_resumed", "effect_started"),
        ("effect_started", "effect_completed"),
        ("run_submitted", "run_completed"),
    ]
    span = {each.name: each for each in spans}
    assert 30 <= seconds(span["account_verified"]) < 60 <= seconds(span["effect_completed"]) < 120
    assert 2 * DAY <= seconds(span["review_decided"]) < seconds(span["run_completed"]) < 2 * DAY + 300
    assert not any(each.failed for each in spans)
    for name, expected in {
        "run_submitted": {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "cards"},
        "tool_called": {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "list_cards"},
        "effect_completed": {"gen_ai.tool.name": "order", "gen_ai.conversation.id": "case"},
        "claim_made": {"safepoint.name": "stolen", "safepoint.confidence": 0.99},
        "claim_judged": {"safepoint.outcome": "committed"},
        "review_decided": {"safepoint.outcome": "approved", "safepoint.actor": "supervisor"},
    }.items():
        assert expected.items() <= span[name].attributes.items()


async def test_failures_and_effects_in_doubt_are_errors_that_name_only_a_type(world):
    def broken(run=None, idempotency_key=None):
        raise KeyError(SECRET)

    def refused(idempotency_key):
        raise EffectRejected(SECRET)

    def times_out(idempotency_key):
        raise TimeoutError(SECRET)

    await killed_in(world, lambda run, stuck: run.effect("cut off", stuck))
    async with world.sp.run("case") as run:
        await run.effect("cut off", lambda idempotency_key: 1, in_doubt="retry")
        with pytest.raises(KeyError):
            await run.step(broken)
        with pytest.raises(EffectRejected):
            await run.effect("refused", refused)
        with pytest.raises(EffectInDoubt):
            await run.effect("unsure", broken)
        with pytest.raises(EffectInDoubt):
            await run.effect("to retry", times_out, in_doubt="retry")
        await run.fail(SECRET)

    failed = [span for span in await whole_trace(world) if span.failed]
    assert [(each.name, each.attributes.get("safepoint.name"), each.attributes["error.type"]) for each in failed] == [
        ("effect_in_doubt", "cut off", "WriterLost"),
        ("step_failed", "broken", "KeyError"),
        ("effect_rejected", "refused", "rejected"),
        ("effect_in_doubt", "unsure", "KeyError"),
        ("effect_held", "unsure", "in_doubt"),
        ("effect_in_doubt", "to retry", "TimeoutError"),
        ("effect_blocks_run", "to retry", "in_doubt"),
        ("run_failed", None, "failed"),
    ]


async def test_a_boundary_hangs_from_a_hot_opening_only_once_kafka_has_that(world):
    async def turn(run, stuck):
        await run.checkpoint("intent_confirmed")
        await stuck()

    async with world.sp.run("case"):
        pass
    async with world.sp.run("case") as run:
        await run.checkpoint("tool_called")
        await world.settle()
        await run.checkpoint("account_verified")
    await killed_in(world, turn)
    assert {("run_resumed", "tool_called"), ("run_resumed", "account_verified")} <= set(edges(await whole_trace(world)))
    assert ("run_started", "intent_confirmed") in edges(await world.spans())


async def test_the_agents_own_spans_nest_under_its_steps_and_effects(world, own):
    async def think(run):
        own.mark("llm")
        await run.effect("order", lambda idempotency_key: own.mark("http in a thread"))
        own.mark("llm again")

    async with world.sp.run("case") as run:
        await run.step(think, event="resolution_proposed")
        await run.step(lambda run: own.mark("search"), name="look", event="context_retrieved")
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.assess(review.id, "Fine.", reviewer="supervisor")
    spans = await whole_trace(world)
    assert ("resolution_proposed", "review_assessed") in edges(spans)
    assert own.parents(spans) == [
        ("llm", "resolution_proposed"),
        ("http in a thread", "effect_started"),
        ("llm again", "resolution_proposed"),
        ("search", "context_retrieved"),
    ]


async def test_own_spans_keep_a_parent_through_failed_tries_and_kills(world, own):
    def think(name, then):
        async def step(run):
            own.mark(name)
            await then()

        return step

    async def fail():
        raise TimeoutError

    async def fails_and_is_killed(run, stuck):
        with pytest.raises(TimeoutError):
            await run.step(think("failed", fail), name="think")
        await run.step(think("killed", stuck), name="think")

    await killed_in(world, fails_and_is_killed)
    with pytest.raises(TimeoutError):
        async with world.sp.run("case") as run:
            await run.step(think("failed again", fail), name="think")
    async with world.sp.run("case") as run:
        await run.step(think("done", world.settle), name="think")
    assert own.parents(await whole_trace(world)) == [
        ("failed", "step_failed"),
        ("killed", "step_failed"),
        ("failed again", "step_failed"),
        ("done", "step_completed"),
    ]


async def test_own_spans_keep_a_parent_while_the_run_is_parked_inside_their_step(world, own):
    async def ask(run):
        own.mark("llm")
        await run.wait_for("reply")

    @world.sp.agent("chat")
    async def chat(run, input):
        await run.step(ask)

    await world.sp.start("chat", "case")
    await world.advance(1)
    assert own.parents(await whole_trace(world)) == [("llm", "step_interrupted")]
    await world.sp.signal("case", "reply", SECRET)
    await world.advance(1)
    assert own.parents(await whole_trace(world)) == [("llm", "step_interrupted"), ("llm", "step_completed")]


async def test_whatever_opens_or_answers_a_run_is_linked(world):
    callers = [(f"{number:032x}", f"{number:016x}") for number in range(1, 5)]

    def caller(number):
        return called_from("00-{}-{}-01".format(*callers[number]))

    with caller(0):
        await world.sp.start("hosted elsewhere", "case")
    for number in (1, 2):
        with caller(number):
            async with world.sp.run("case") as run:
                await run.checkpoint("intent_confirmed")
    with caller(3):
        await world.sp.signal("case", "reply", 1)
    with called_from("00-nonsense"):
        await world.sp.cancel("case")
    assert [(span.name, *span.links) for span in await whole_trace(world) if span.links] == [
        ("run_submitted", callers[0]),
        ("run_started", callers[1]),
        ("run_resumed", callers[2]),
        ("signal_received", callers[3]),
    ]
