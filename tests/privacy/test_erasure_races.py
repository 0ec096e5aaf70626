"""What happens at the same moment as an erasure, or to an id that is used again."""

import contextlib

import pytest

from safepoint import CustomerMismatch, OnHold, RunErased, Unavailable
from safepoint.core.ports import Topic
from tests.privacy.common import CARD, assert_gone, messages, never_called, replay, serve


async def test_the_fork_of_an_earlier_run_of_the_id_stays(world):
    sp = world.sp
    async with sp.run("case"):
        await sp.fork("case", new_id="earlier")
    await sp.delete("case", free_id=True)
    async with sp.run("case", customer="mira"):
        pass
    assert (await sp.erase("mira")).forks == 0
    assert await sp.status("earlier") == "working"


async def test_a_run_that_names_its_customer_late_goes_with_its_forks(world):
    sp, operator = world.sp, await world.client()
    with pytest.raises(RunErased):
        async with sp.run("call") as run:
            run.state["card"] = CARD
            await run.checkpoint("intent_confirmed")
            await sp.fork(await sp.fork("call"))
            await operator.erase("mira")
            hot = world._pumps["persister"]._handler.backend.hot
            watch, failures = hot.watch, iter([Unavailable("cut off")])

            async def fail_once(key):
                if failure := next(failures, None):
                    raise failure
                await watch(key)

            hot.watch = fail_once
            await run.identify("mira")
            await world.advance(2)
            await run.effect("order", never_called, CARD)
    await assert_gone(world)


async def test_a_hold_keeps_a_run_that_names_its_customer_late(world):
    async with world.sp.run("call") as run:
        await world.sp.erase("mira")
        await world.sp.place_hold(customer="mira")
        await run.identify("mira")
    await world.settle()
    assert await world.sp.status("call") == "working"


async def test_a_hold_that_comes_while_the_erasure_looks_round_stops_it(world):
    await serve(world.sp, "mira")
    lawyer, log = await world.client(), world.sp._connected().backend.log

    async def lifetime(topic):
        await lawyer.place_hold(customer="mira")

    log.lifetime = lifetime
    with pytest.raises(OnHold):
        await world.sp.erase("mira")
    assert len(await world.sp.runs()) == 3


async def test_a_run_that_is_stored_while_the_erasure_looks_round_goes_too(world):
    agent, log = await world.client(), world.sp._connected().backend.log

    async def lifetime(topic):
        async with agent.run("in between", customer="mira") as run:
            run.state["card"] = CARD
        await world.settle()  # The persister has no mark yet, so it keeps the run.

    log.lifetime = lifetime
    assert (await world.sp.erase("mira")).runs == 1
    await assert_gone(world)


async def test_a_fork_that_read_the_run_before_the_erasure_goes_too(world):
    await serve(world.sp, "mira")
    operator, read = await world.client(), world.sp._read

    async def read_then_erase(*arguments):
        reading = await read(*arguments)
        await operator.erase("mira")
        await world.advance(1)
        return reading

    world.sp._read = read_then_erase
    with contextlib.suppress(RunErased):
        await world.sp.fork("mira-done")
    await assert_gone(world)


async def test_a_refused_start_on_another_customers_id_is_not_kept(world):
    await world.stop("persister")
    await world.sp.start("agent", "case", customer="noor")
    with pytest.raises(CustomerMismatch):
        await world.sp.start("agent", "case", CARD, customer="mira")
    await world.start("persister")
    await assert_gone(world)


async def test_answers_to_a_deleted_run_do_not_reach_the_next_of_its_id(world):
    sp = world.sp
    async with sp.run("case"):
        pass
    await sp.signal("case", "upload", CARD)
    await sp.cancel("case")
    late = messages(world, Topic.CHECKPOINTS)[-2:]
    await sp.delete("case", free_id=True)
    async with sp.run("case") as run:
        await replay(world, Topic.CHECKPOINTS, late)
        assert (await run.wait_for("upload")).status == "pending"
        await sp.signal("case", "upload", "new")
        assert (await run.wait_for("upload")).value == "new"
    await sp.place_hold(run="case")
    await sp.cancel("case")
    assert ((await sp.runs())[0].on_hold, await sp.status("case")) == (True, "canceled")
