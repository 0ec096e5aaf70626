"""Promises of the README and the guarantees that no test of a single feature asserts."""

import asyncio
import contextlib
import uuid

import pytest

from safepoint import Evidence, LeaseLost, StateTooLarge
from tests.conversations.desk import Bank, Chat


@contextlib.contextmanager
def requests_of(world):
    """Collect the server of each request that the world's client makes, by the name of its class."""
    process, servers = world._clients[world.sp], []
    call = process.call
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            process, "call", lambda server, *more: servers.append(type(server).__name__) or call(server, *more)
        )
        yield servers


async def test_a_checkpoint_asks_only_kafka_and_redis_once_and_an_ephemeral_one_nobody(world):
    async with world.sp.run("case") as run:
        await run.checkpoint("step_completed")
        for consumer in ("persister", "gate"):
            await world.stop(consumer)
        run.state["verified"] = True
        with requests_of(world) as durable:
            await run.checkpoint("account_verified")
        with requests_of(world) as ephemeral:
            await run.checkpoint("tool_called")
    assert (durable, ephemeral) == (["MemoryKafka", "MemoryRedis"], [])


@pytest.mark.parametrize("late", ["fact", "held claim", "proposal", "handoff"])
async def test_a_replaced_owner_makes_no_fact_and_no_review(world, late):
    evidence = [Evidence(source="said", excerpt="lost my card")]
    opening = world.sp.run("case")
    replaced = await opening.__aenter__()
    replaced.state["said"] = "I lost my card"
    await replaced.checkpoint("step_completed")
    await world.crash("redis")  # The lease is lost, and its owner does not know.
    successor = await world.client()
    async with successor.run("case") as run:
        await run.checkpoint("account_verified")
        with pytest.raises(LeaseLost):
            await {
                "fact": lambda: replaced.claim("intent", "lost", confidence=0.99, evidence=evidence),
                "held claim": lambda: replaced.claim("intent", "lost", confidence=0.1, evidence=evidence),
                "proposal": lambda: replaced.propose("card", "Lost"),
                "handoff": lambda: replaced.handoff("cards", "Lost"),
            }[late]()
    await world.settle()
    assert ((await successor.show("case")).facts, await successor.reviews.list()) == ({}, [])


async def test_only_the_turn_that_was_cut_off_runs_again_so_a_handler_may_be_random(world):
    chat, ran = Chat(world.sp), []

    @world.sp.conversation("support")
    async def support(turn):
        ran.append(turn.message)
        turn.state[turn.message] = uuid.uuid4().hex
        if ran == ["first", "second"]:
            await asyncio.Event().wait()
        return dict(turn.state)

    first = await chat.say("first")
    await chat.say("second", message_id="m2", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(5)
    second = await chat.say("second", message_id="m2")
    assert (ran, second.value["first"]) == (["first", "second", "second"], first.value["first"])


async def test_a_turn_that_times_out_in_a_tool_does_not_repeat_it(world):
    chat, bank = Chat(world.sp), Bank()
    refund = world.sp.tool(bank.refund)

    @world.sp.conversation("support", timeout=10)
    async def support(turn):
        result = await refund("A1", 5)
        return [turn.attempt, result.status]

    bank.answers.clear()
    await chat.say("refund", message_id="m1", wait=0)
    await bank.reached.wait()
    await world.advance(15)
    bank.answers.set()
    await world.advance(5)
    assert ((await chat.say("refund", message_id="m1")).value, bank.paid) == ([2, "applied"], [5])


async def test_a_state_of_nearly_8_mib_is_saved_and_a_larger_one_refused(world):
    fits = "x" * (8 * 2**20 - 4096)
    async with world.sp.run("case") as run:
        run.state["text"] = fits
        await run.checkpoint("step_completed")
        run.state["more"] = "y" * 8192
        with pytest.raises(StateTooLarge):
            await run.checkpoint("step_completed")
        del run.state["more"]
    assert await world.sp.state("case") == {"text": fits}
