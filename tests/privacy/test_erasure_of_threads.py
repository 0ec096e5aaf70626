"""Erasures and holds find a LangGraph thread by the ids in its config."""

import uuid

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from safepoint import OnHold, RunErased
from safepoint.core.ports import Topic
from safepoint.integrations.langgraph import SafepointSaver, current_run
from tests.langgraph_saver.graphs import line, log_of, says, thread
from tests.privacy.common import CARD, assert_gone, messages, order, stored

UUID = uuid.UUID(int=7)


@pytest.fixture
def saver(world):
    return SafepointSaver(world.sp)


@pytest.fixture
def graph(saver):
    return line(saver, reply=says("hello"))


@pytest.mark.parametrize(
    ("customer", "config", "context"),
    [
        ("mira", thread(user_id="mira"), None),
        ("mira", thread(user_id="login-1", customer_id="mira"), None),
        ("0", thread(user_id=0), None),
        (str(UUID), thread(customer_id=UUID), None),
        ("mira", thread() | {"metadata": {"user_id": "mira"}}, None),
        ("mira", thread(), {"user_id": "mira"}),
    ],
)
async def test_an_erasure_finds_a_thread_by_its_config(world, graph, customer, config, context):
    await graph.ainvoke({"log": [CARD]}, config, context=context)
    await graph.ainvoke({"log": []}, thread("kept", user_id="noor"))
    receipt = await world.sp.erase(customer)
    assert (receipt.runs, receipt.anonymous_runs) == (1, 0)
    await assert_gone(world)
    assert await log_of(graph, "kept") == ["hello"]


async def test_naming_a_user_costs_no_record_and_stores_no_id(world, graph):
    async def log_after_two_turns(config):
        for _ in range(2):
            await graph.ainvoke({"log": []}, config, durability="exit")
            await world.advance(1)
        return [each.value for each in messages(world, Topic.CHECKPOINTS)]

    plain = await log_after_two_turns(thread("plain"))
    both = await log_after_two_turns(thread("named", user_id="mira"))
    assert (len(both), sum(b"linked_customers" in each for each in both)) == (2 * len(plain), 1)
    assert "mira" not in stored(world)


async def test_a_thread_that_has_only_an_effect_or_an_update_is_found(world, saver, graph):
    async def order_then_erase(state):
        await current_run().effect("order", order, CARD)
        assert (await world.sp.erase("mira")).runs == 2

    await graph.aupdate_state(thread("updated", user_id="mira"), {"log": [CARD]}, as_node="reply")
    with pytest.raises(RunErased):
        await line(saver, order=order_then_erase).ainvoke({"log": []}, thread(user_id="mira"), durability="exit")
    await assert_gone(world)


@pytest.mark.parametrize("erased", ["first", "second", "verified"])
async def test_each_customer_that_a_thread_has_named_can_hold_and_erase_it(world, saver, graph, erased):
    await graph.ainvoke({"log": [CARD]}, thread(user_id="first"))
    async with saver.thread("t", customer="verified"):
        await graph.ainvoke({"log": []}, thread(user_id="second"))
    assert (await world.sp.show("t")).customer == "verified"
    for other in {"first", "second", "verified"} - {erased}:
        await world.sp.place_hold(customer=other)
        for removal in (world.sp.erase(erased), saver.adelete_thread("t")):
            with pytest.raises(OnHold):
                await removal
        await world.sp.lift_hold(customer=other)
    assert (await world.sp.erase(erased)).runs == 1
    await assert_gone(world)


async def test_copies_and_forks_go_with_the_thread(world, saver, graph):
    await line(old := InMemorySaver(), reply=says("hello")).ainvoke({"log": [CARD]}, thread("old", user_id="mira"))
    await saver.acopy_from(old, ["old"])
    await graph.ainvoke({"log": [CARD]}, thread(user_id="mira"))
    await saver.acopy_thread("t", "copy")
    await world.sp.fork("copy")
    await world.sp.fork("t")
    await saver.adelete_thread("t")
    receipt = await world.sp.erase("mira")
    assert (receipt.runs, receipt.forks) == (2, 2)
    await assert_gone(world)


async def test_a_thread_that_named_nobody_is_counted_and_goes_once_it_names_the_erased(world, graph):
    await graph.ainvoke({"log": [CARD]}, thread())
    receipt = await world.sp.erase("mira")
    assert (receipt.runs, receipt.anonymous_runs) == (0, 1)
    await graph.aupdate_state(thread(user_id="mira"), {"log": []}, as_node="reply")
    await assert_gone(world)


async def test_a_customer_who_returns_does_not_erase_the_thread_that_they_join(world, graph):
    await graph.ainvoke({"log": []}, thread(user_id="noor"))
    await world.sp.erase("mira")
    await world.advance(1)
    await graph.ainvoke({"log": []}, thread(user_id="mira"))
    await world.settle()
    assert await log_of(graph) == ["hello", "hello"]
