"""Effects, claims, context and proposals from inside a graph, and tiers."""

import asyncio

import pytest
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from safepoint import InvalidArgument, ProposalConflict, RunFinished
from safepoint.integrations.langgraph import SafepointSaver, current_run, writing
from tests.langgraph_saver.graphs import EVIDENCE, line, log_of, says, thread


async def killed(world, graph, reached, **options):
    """Crash the worker once its graph has reached a point, and let its lease run out."""
    turn = asyncio.create_task(graph.ainvoke({"log": []}, thread(), **options))
    await reached.wait()
    await world.crash()
    turn.cancel()
    await world.advance(3600)
    await asyncio.gather(turn, return_exceptions=True)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_an_effect_keeps_its_key_over_a_crash(world, saver, other, durability):
    keys, plans, saved_steps, reached = [], [], [], asyncio.Event()

    async def plan(state):
        plans.append(1)

    async def refund(amount, idempotency_key) -> int:
        keys.append(idempotency_key)
        if not reached.is_set():
            saved_steps.extend([each.metadata["step"] async for each in other.alist(thread())])
            reached.set()
            await asyncio.Event().wait()
        return amount

    async def pay(state):
        return {"log": [await current_run().effect("refund", refund, 39, in_doubt="retry")]}

    async def late_put(*arguments, put=saver.aput):
        """A slow network, so that a graph that saves in the background gets to its effect first."""
        await asyncio.sleep(0.05)
        return await put(*arguments)

    saver.aput = late_put
    await killed(world, line(saver, plan=plan, pay=pay), reached, durability=durability)
    assert saved_steps == ([] if durability == "exit" else [1, 0, -1])
    graph = line(other, plan=plan, pay=pay)
    assert await graph.ainvoke({"log": []} if durability == "exit" else None, thread()) == {"log": [39]}
    assert (len(keys), len(set(keys))) == (2, 1)
    assert len(plans) == (2 if durability == "exit" else 1)
    await graph.ainvoke({"log": []}, thread())
    assert len(keys) == 2


async def test_a_proposal_pauses_the_graph_until_a_reviewer_decides(world, saver, other):
    async def ask(state):
        decision = await current_run().propose("refund", "Faulty", action=39, confidence=0.7, evidence=EVIDENCE)
        return {"log": [decision.status, decision.action]}

    paused = await line(saver, ask=ask).ainvoke({"log": []}, thread())
    await world.advance(1)
    (review,) = await world.sp.reviews.list()
    assert paused["__interrupt__"][0].value == {"proposal": "refund", "review": review.id}
    assert await world.sp.status("t") == "input-required"
    graph = line(other, ask=ask)
    assert "__interrupt__" in await graph.ainvoke(Command(resume="approved"), thread())
    await world.sp.reviews.assess(review.id, "Half", reviewer="reviewer")
    await world.sp.reviews.decide(review.id, "override", reviewer="reviewer", value=20, note="Used")
    assert await world.sp.status("t") == "working"
    assert await graph.ainvoke(None, thread()) == {"log": ["overridden", 20]}


async def test_a_proposal_with_no_action_is_bound_to_its_conclusion_and_withdrawn_at_the_end(world, saver):
    async def ask(state):
        name, conclusion = state["log"][-1]
        return {"log": [(await current_run().propose(name, conclusion, confidence=0.7, evidence=EVIDENCE)).status]}

    graph = line(saver, ask=ask)
    paused = await graph.ainvoke({"log": [("refund", "Refund 39")]}, thread())
    review = paused["__interrupt__"][0].value["review"]
    await world.settle()
    await world.sp.reviews.assess(review, "Fair", reviewer="reviewer")
    await world.sp.reviews.decide(review, "approve", reviewer="reviewer")
    assert (await graph.ainvoke(None, thread()))["log"][-1] == "approved"
    with pytest.raises(ProposalConflict):
        await graph.ainvoke({"log": [("refund", "Refund 3900")]}, thread())
    await graph.ainvoke({"log": [("another", "Refund 3900")]}, thread())
    async with saver.thread("t") as run:
        await run.finish()
    await world.settle()
    assert await world.sp.reviews.list() == []


def claiming(saver, *claims, then=lambda: None):
    async def node(state):
        for city, confidence in claims:
            await current_run().claim("city", city, confidence=confidence, evidence=EVIDENCE, wait=30)
        then()

    return line(saver, node=node)


async def claims_made(world):
    return [each.event for each in await world.sp.history("t")].count("claim_made")


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_later_turn_that_goes_back_to_a_value_makes_a_new_claim(world, saver, other, durability):
    await claiming(saver, ("Leeds", 0.99), ("York", 0.5)).ainvoke({"log": []}, thread(), durability=durability)
    await world.advance(1)
    await claiming(other, ("Leeds", 0.99)).ainvoke({"log": []}, thread(), durability=durability)
    assert await claims_made(world) == 3


async def test_a_node_that_goes_back_to_a_value_ends_at_it(world, saver):
    await claiming(saver, ("Leeds", 0.99), ("York", 0.5), ("Leeds", 0.99)).ainvoke({"log": []}, thread())
    assert (await world.sp.show("t")).facts == {"city": "Leeds"}


@pytest.mark.parametrize("confidence", [0.5, 0.99])
async def test_a_node_that_starts_again_repeats_no_claim(world, saver, other, confidence):
    claims = [("Leeds", 0.99), ("York", confidence)]
    await claiming(saver, *claims, then=lambda: interrupt("?")).ainvoke({"log": []}, thread())
    await world.advance(1)
    await claiming(other, *claims).ainvoke(None, thread())
    assert await claims_made(world) == 2


@pytest.mark.parametrize("kept", [None, True, False], ids=["subgraph", "with its own memory", "with no checkpoints"])
async def test_an_effect_works_in_a_subgraph_and_is_not_repeated_by_a_replay(saver, kept):
    calls = []

    async def pay(state):
        await current_run().effect("refund", lambda idempotency_key: calls.append(idempotency_key))
        return {"log": ["paid"]}

    graph = line(saver, inner=line(kept, pay=pay))
    await graph.ainvoke({"log": []}, thread())
    _, before, _ = [each async for each in graph.aget_state_history(thread())]
    assert await graph.ainvoke(None, before.config) == {"log": ["paid"]}
    assert len(calls) == 1


async def test_the_functional_api_keeps_finished_tasks_over_an_interrupt(world, saver, other):
    calls = []

    @task
    async def quote(amount):
        calls.append(amount)
        return await current_run().effect(f"quote {amount}", lambda idempotency_key: amount * 2)

    async def flow(amounts):
        return [*await asyncio.gather(*map(quote, amounts)), interrupt("?")]

    await entrypoint(saver)(flow).ainvoke([1, 2], thread())
    await world.advance(1)
    assert await entrypoint(other)(flow).ainvoke(Command(resume="yes"), thread()) == [2, 4, "yes"]
    assert sorted(calls) == [1, 2]


async def test_a_sync_node_claims_and_reads_the_context(world, saver):
    await world.sp.profiles.put("c-1", plan="gold")
    await world.settle()

    def look(state):
        run = current_run().sync
        verdict = run.claim("intent", "refund", confidence=1, evidence=EVIDENCE, wait=60)
        return {"log": [run.context().profile["plan"], verdict.status, dict(run.facts())]}

    graph = line(saver, look=look)
    async with saver.thread("t", customer="c-1") as run:
        result = await graph.ainvoke({"log": []}, thread())
        await run.finish(summary="Refunded")
    assert result["log"] == await log_of(graph) == ["gold", "committed", {"intent": "refund"}]
    with pytest.raises(RunFinished):
        await graph.ainvoke({"log": []}, thread(), durability="sync")
    with pytest.raises(InvalidArgument, match="only in a node"):
        current_run()


@pytest.mark.parametrize(("tier", "again"), [("ephemeral", ["cheap"]), ("durable", [])])
async def test_an_ephemeral_node_runs_again_after_a_crash(world, other, monkeypatch, tier, again):
    monkeypatch.setattr(writing, "EPHEMERAL_SECONDS", 600)
    ran, reached = [], asyncio.Event()

    def counted(name):
        async def node(state):
            ran.append(name)
            if name == "last" and not reached.is_set():
                reached.set()
                await asyncio.Event().wait()
            return {"log": [name]}

        return node

    nodes = {name: counted(name) for name in ("costly", "cheap", "last")}
    await killed(world, line(SafepointSaver(world.sp, tiers={"cheap": tier}), **nodes), reached, durability="sync")
    ran.clear()
    assert await line(other, **nodes).ainvoke(None, thread()) == {"log": ["costly", "cheap", "last"]}
    assert ran == [*again, "last"]


@pytest.mark.parametrize("stop", ["interrupt", "interrupt_before", "the end"])
async def test_what_an_invocation_returns_is_durable_whatever_the_tiers(world, other, stop):
    async def last(state):
        if stop == "interrupt":
            interrupt("?")

    saver = SafepointSaver(world.sp, tiers={"a": "ephemeral", "last": "ephemeral"})
    graph = line(saver, a=says("a"), last=last, stop_before=["last"] if stop == "interrupt_before" else None)
    await graph.ainvoke({"log": []}, thread(), durability="sync")
    await world.crash()
    found = await line(other, a=says("a"), last=last).aget_state(thread())
    assert (found.values, found.next) == ({"log": ["a"]}, () if stop == "the end" else ("last",))
    assert len(found.interrupts) == (stop == "interrupt")
    assert await world.sp.status("t") == ("input-required" if stop == "interrupt" else "working")


async def test_a_first_turn_that_is_saved_only_at_its_end_is_reviewed_too(world):
    saver = SafepointSaver(world.sp, tiers={"a": "supervisor_review"})
    await line(saver, a=says("a"), b=says("b")).ainvoke({"log": []}, thread(), durability="exit")
    await world.settle()
    assert [(each.kind, each.name) for each in await world.sp.reviews.list()] == [("checkpoint", "a, b")]


async def test_an_async_effect_runs_on_its_callers_loop_however_it_is_given(world, saver):
    async def pay(*, idempotency_key) -> int:
        return id(asyncio.get_running_loop())

    class Payer:
        async def __call__(self, *, idempotency_key) -> "int":
            return await pay(idempotency_key=idempotency_key)

    async def node(state):
        forms = {
            "plain": pay,
            "lambda": lambda idempotency_key: pay(idempotency_key=idempotency_key),
            "object": Payer(),
        }
        here = id(asyncio.get_running_loop())
        return {"log": [await current_run().effect(name, fn) == here for name, fn in forms.items()]}

    turn = line(saver, node=node).ainvoke({"log": []}, thread())
    assert await asyncio.to_thread(asyncio.run, turn) == {"log": [True] * 3}


async def test_a_reviewed_node_is_queued_for_a_supervisor(world):
    saver = SafepointSaver(world.sp, tiers={"a": "supervisor_review"})
    await line(saver, a=says("a"), b=says("b")).ainvoke({"log": []}, thread())
    await world.settle()
    assert [(each.kind, each.name) for each in await world.sp.reviews.list()] == [("checkpoint", "a")]
