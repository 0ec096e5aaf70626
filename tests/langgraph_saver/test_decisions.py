"""An approval leads to its action, or is withdrawn, or goes back to a supervisor."""

import asyncio
import contextlib

import pytest

from safepoint import ContractViolation, HandoffConflict, InvalidArgument, Policy, SafepointError
from safepoint.integrations.langgraph import SafepointSaver, current_run, decisions
from tests.langgraph_saver.graphs import EVIDENCE, line, log_of, thread
from tests.support.pipeline import consumers
from tests.support.waiting import until


class Refunds:
    """A graph that proposes a refund in one node and pays it in the next."""

    def __init__(self, expires=None):
        self.paid, self.failures, self._expires = [], 0, expires

    def ask(self, state):
        if state["log"][-1] != "refund":
            return {"log": ["chat"]}
        run = current_run().sync
        decision = run.propose("refund", "Faulty", action=39, confidence=0.7, evidence=EVIDENCE, expires=self._expires)
        return {"log": [decision.status]}

    def pay(self, state):
        if state["log"][-1] != "approved":
            return {}
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        current_run().sync.effect("pay", lambda idempotency_key: self.paid.append(39))
        return {"log": ["paid"]}

    def graph(self, saver, name="support"):
        return line(saver, ask=self.ask, pay=self.pay).copy({"name": name})


async def proposed(graph):
    return (await graph.ainvoke({"log": ["refund"]}, thread()))["__interrupt__"][0].value["review"]


async def approve(sp, review):
    await sp.reviews.assess(review, "Fair", reviewer="reviewer")
    await sp.reviews.decide(review, "approve", reviewer="reviewer")


@contextlib.asynccontextmanager
async def resuming(graph):
    """Yield the results of the resumes that have returned."""
    results = []

    async def resume(config):
        results.append((await graph.ainvoke(None, config))["log"])

    task = asyncio.create_task(graph.checkpointer.on_decision(graph, resume))
    try:
        yield results
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def queue(world):
    await world.settle()
    return [(each.kind, each.name) for each in await world.sp.reviews.list()]


async def passes(world, seconds, steps=3):
    for _ in range(steps):
        await world.advance(seconds)


async def test_a_decision_resumes_its_graph_once_and_no_other_graph(world, saver, other):
    refunds = Refunds()
    review = await proposed(refunds.graph(saver))
    async with (
        resuming(refunds.graph(saver)) as here,
        resuming(refunds.graph(other)) as there,
        resuming(refunds.graph(other, "sales")) as unrelated,
    ):
        await passes(world, 2)
        await world.sp.reviews.assess(review, "Fair", reviewer="reviewer")
        await passes(world, 2)
        assert (here, there, await world.sp.status("t")) == ([], [], "input-required")
        await world.sp.reviews.decide(review, "approve", reviewer="reviewer")
        await passes(world, 2)
        await passes(world, 100)
    assert (here + there, unrelated, refunds.paid) == ([["refund", "approved", "paid"]], [], [39])
    assert await queue(world) == []


async def test_a_decision_made_while_nobody_listens_is_found_in_postgres(sp, settings):
    refunds = Refunds()
    graph = refunds.graph(SafepointSaver(sp))
    async with consumers(settings, "persister"):
        review = await proposed(graph)
        await until(lambda: sp.reviews.list(run="t"))
        await approve(sp, review)
        async with resuming(graph) as results:
            await until(lambda: results)
    assert refunds.paid == [39]


async def test_an_expiry_resumes_the_graph(world, saver):
    graph = Refunds(expires=600).graph(saver)
    await proposed(graph)
    async with resuming(graph) as results:
        await passes(world, 300, steps=4)
    assert results == [["refund", "expired"]]


@pytest.mark.parametrize("failures", [1, 100])
async def test_a_resume_that_fails_is_tried_again_and_then_goes_to_a_supervisor(world, saver, failures):
    refunds = Refunds()
    refunds.failures, graph = failures, refunds.graph(saver)
    review = await proposed(graph)
    await world.settle()
    await approve(world.sp, review)
    async with resuming(graph):
        await passes(world, 35, steps=14)
    if failures == 1:
        assert (refunds.paid, await queue(world)) == ([39], [])
    else:
        assert (failures - refunds.failures, await queue(world)) == (decisions.ATTEMPTS_MAX, [("checkpoint", "refund")])


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_a_message_before_the_decision_withdraws_the_proposal(world, saver, durability):
    refunds = Refunds()
    graph = refunds.graph(saver)
    first = await proposed(graph)
    await graph.ainvoke({"log": ["any news?"]}, thread(), durability=durability)
    assert (await queue(world), await world.sp.status("t")) == ([], "working")
    with pytest.raises(SafepointError):
        await approve(world.sp, first)
    second = await proposed(graph)
    assert await queue(world) == [("proposal", "refund")]
    await approve(world.sp, second)
    await graph.ainvoke(None, thread(), durability=durability)
    await graph.ainvoke({"log": ["thanks"]}, thread())
    assert (refunds.paid, await queue(world)) == ([39], [])


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("after_a_failure", [False, True])
async def test_a_message_after_the_decision_first_lets_the_action_happen(world, saver, other, is_sync, after_a_failure):
    refunds = Refunds()
    review = await proposed(refunds.graph(saver, "LangGraph"))
    await world.advance(1)
    await approve(world.sp, review)
    graph, message = refunds.graph(other, "LangGraph"), {"log": ["any news?"]}
    if after_a_failure:
        refunds.failures = 1
        with pytest.raises(ConnectionError):
            await graph.ainvoke(None, thread())
    result = await (asyncio.to_thread(graph.invoke, message, thread()) if is_sync else graph.ainvoke(message, thread()))
    assert result["log"] == await log_of(graph) == ["refund", "approved", "paid", "any news?", "chat"]
    assert (refunds.paid, await queue(world)) == ([39], [])


@pytest.mark.parametrize("cause", ["the action fails", "update_state skips the node"])
async def test_an_approval_that_no_step_acts_on_goes_to_a_supervisor(world, saver, cause):
    refunds = Refunds()
    refunds.failures, graph = 1, refunds.graph(saver)
    review = await proposed(graph)
    await world.settle()
    await approve(world.sp, review)
    if cause == "the action fails":
        assert (await graph.ainvoke({"log": ["any news?"]}, thread()))["log"][-1] == "chat"
    else:
        await graph.aupdate_state(thread(), {"log": []}, as_node="pay")
    assert (refunds.paid, await queue(world)) == ([], [("checkpoint", "refund")])


async def test_a_handoff_pauses_the_graph_outlasts_a_message_and_resumes_it(world, saver):
    async def escalate(state):
        back = await current_run().handoff("billing", state["log"][-1])
        return {"log": [back.value]}

    graph = line(saver, escalate=escalate).copy({"name": "support"})
    pauses = [await graph.ainvoke({"log": [said]}, thread()) for said in ("Overcharged", "Hello?")]
    assert await queue(world) == [("handoff", "billing")]
    (review,) = await world.sp.reviews.list()
    assert [each["__interrupt__"][0].value for each in pauses] == [{"handoff": "billing", "review": review.id}] * 2
    await world.sp.reviews.hand_back(review.id, "fixed", reviewer="reviewer")
    async with resuming(graph) as results:
        await passes(world, 2)
    assert (results, await world.sp.status("t")) == ([["Overcharged", "Hello?", "fixed"]], "working")
    with pytest.raises(HandoffConflict):
        await graph.ainvoke({"log": ["Another matter"]}, thread())


async def test_a_node_marks_an_event_under_its_tier_and_contract(world):
    policy = Policy.model_validate(
        {"tiers": {"offer_made": "supervisor_review"}, "contracts": {"offer_made": ["state.price"]}}
    )

    class Offer(dict):
        price: int
        log: list

    async def offer(state):
        await current_run().checkpoint("offer_made", percent=10)

    graph = line(SafepointSaver(await world.client(policy=policy)), Offer, offer=offer)
    with pytest.raises(ContractViolation):
        await graph.ainvoke({"log": []}, thread())
    await graph.ainvoke({"price": 5}, thread())
    assert await queue(world) == [("checkpoint", "offer_made")]


async def test_on_decision_needs_a_named_graph_of_its_own(saver, other):
    for graph in (Refunds().graph(saver, "LangGraph"), Refunds().graph(other), None):
        with pytest.raises(InvalidArgument, match="name="):
            await saver.on_decision(graph)
