"""Open runs under retention."""

import contextlib
from unittest.mock import AsyncMock

import pytest
from langgraph.types import interrupt

from safepoint import EffectInDoubt, RunErased
from safepoint.integrations.langgraph import SafepointSaver
from tests.langgraph_saver.graphs import line, log_of, says, thread
from tests.privacy.common import CARD, EVIDENCE, never_called, order, stored, time_out
from tests.retention.common import DAY, objects

GROUNDS = {"action": {"refund": 5}, "confidence": 0.5, "evidence": EVIDENCE}


async def chat(sp, run_id="chat", turn=1):
    async with sp.run(run_id, customer="mira") as run:
        run.state |= {"card": CARD, "turn": turn}


async def purged_after(world, job, days):
    await world.advance(days * DAY)
    return (await job.apply_retention()).purged


async def test_the_period_of_an_open_run_counts_from_its_last_activity(world, operator):
    job = await operator(purge_after_days=30)
    await chat(world.sp)
    assert await purged_after(world, job, 20) == 0
    await chat(world.sp, turn=2)
    assert await purged_after(world, job, 20) == 0
    assert await purged_after(world, job, 11) == 1
    assert CARD not in stored(world)


async def test_open_runs_can_have_a_period_of_their_own(world, operator):
    await chat(world.sp)
    assert await purged_after(world, await operator(purge_after_days=1, open={"purge_after_days": "never"}), 9) == 0
    assert await purged_after(world, await operator(completed={"purge_after_days": 1}), 0) == 0
    assert await purged_after(world, await operator(open={"purge_after_days": 7}), 0) == 1


async def test_a_purged_id_is_refused_despite_its_hot_copy_until_it_is_freed(world, operator):
    await chat(world.sp)
    job = await operator(purge_after_days=0)
    world._pumps["persister"]._handler._drop_hot_copies = AsyncMock()  # The pass must not rely on it.
    assert (await job.apply_retention()).purged == 1
    with pytest.raises(RunErased, match="was purged"):
        async with world.sp.run("chat") as run:
            await run.effect("order", never_called, CARD)
    await world.sp.delete("chat", free_id=True)
    async with world.sp.run("chat") as run:
        assert (run.resumed, run.state) == (False, {})


async def test_a_run_with_a_live_owner_stays(world, operator):
    job = await operator(purge_after_days=0, archive_after_days=0)
    async with world.sp.run("call") as run:
        for dry_run in (True, False):
            (counts,) = (await job.apply_retention(dry_run=dry_run)).counts
            assert (counts.status, counts.purged, counts.archived, counts.waiting) == ("working", 0, 0, 1)
        assert await run.effect("order", order, CARD) == {"replaces": CARD}


@pytest.mark.parametrize("before", ["watch", "append_all"])
async def test_a_run_that_is_opened_during_the_pass_stays(world, operator, before):
    await chat(world.sp)
    job = await operator(purge_after_days=0)
    backend = job._connected().backend
    server, opened = backend.hot if before == "watch" else backend.log, []
    call = getattr(server, before)
    async with contextlib.AsyncExitStack() as exits:

        async def open_first(*arguments):
            if not opened:
                opened.append(await exits.enter_async_context(world.sp.run("chat")))
            await call(*arguments)

        setattr(server, before, open_first)
        assert (await job.apply_retention()).purged == 0
        await opened[0].finish()
    assert await world.sp.status("chat") == "completed"


async def test_a_run_that_waits_for_a_worker_or_a_person_stays(world, operator):
    sp = world.sp

    @sp.agent("sleeper")
    async def sleeper(run, _):
        await run.sleep(900 * DAY)

    await sp.start("sleeper", "sleeping")
    await world.settle()
    await world.stop("worker")
    await sp.start("sleeper", "submitted")
    async with sp.run("proposal") as run:
        await run.propose("refund", "It is fair.", **GROUNDS)
    async with sp.run("handoff") as run:
        await run.handoff("fraud", "Look at this.")
    async with sp.run("doubt") as run:
        with contextlib.suppress(EffectInDoubt):
            await run.effect("freeze", time_out, CARD)
    await chat(sp, "held")
    await sp.place_hold(run="held")
    await sp.fork("proposal", new_id="fork")
    assert await purged_after(world, await operator(purge_after_days=1), 400) == 1
    assert {run.id for run in await sp.runs()} == {"sleeping", "submitted", "proposal", "handoff", "doubt", "held"}


@pytest.mark.parametrize(
    "wait",
    [
        lambda run: run.sleep(60 * DAY),
        lambda run: run.wait_for("upload", timeout=60 * DAY),
        lambda run: run.propose("refund", "It is fair.", expires=60 * DAY, **GROUNDS),
    ],
    ids=["sleep", "wait_for", "proposal"],
)
async def test_the_period_begins_at_a_deadline(world, operator, wait):
    job = await operator(archive_after_days=5, purge_after_days=30)
    async with world.sp.run("case") as run:
        assert (await wait(run)).status == "pending"
    assert [await purged_after(world, job, days) for days in (59, 7, 23, 2)] == [0, 0, 0, 1]


async def test_the_deadline_of_a_wait_that_was_answered_does_not_count(world, operator):
    async with world.sp.run("case") as run:
        await run.wait_for("upload", timeout=900 * DAY)
    await world.sp.signal("case", "upload")
    assert await purged_after(world, await operator(purge_after_days=30), 31) == 1


async def test_an_idle_run_is_archived_without_restarting_its_period_and_can_go_on(world, operator, folder):
    job = await operator(archive_after_days=10, purge_after_days=30)
    for run_id in ("left", "returns"):
        await chat(world.sp, run_id)
    await world.advance(20 * DAY)
    assert ((await job.apply_retention()).archived, CARD in stored(world)) == (2, False)
    async with world.sp.run("returns") as run:
        assert run.state == {"card": CARD, "turn": 1}
        run.state["turn"] = 2
    assert await purged_after(world, job, 11) == 1
    assert (await world.sp.state("returns"), len(objects(folder))) == ({"card": CARD, "turn": 2}, 1)


async def test_a_thread_is_purged_after_its_last_turn_but_not_at_an_interrupt(world, operator):
    async def ask(state):
        return {"log": [interrupt("Approve?")]}

    saver = SafepointSaver(world.sp)
    graph = line(saver, reply=says("hello"))
    await graph.ainvoke({"log": [CARD]}, thread())
    await line(saver, ask=ask).ainvoke({"log": []}, thread("asking"))
    await world.advance(1)
    assert await purged_after(world, await operator(purge_after_days=30), 31) == 1
    assert await world.sp.status("asking") == "input-required"
    with pytest.raises(RunErased, match="free_id=True"):
        await graph.ainvoke({"log": []}, thread())
    await saver.adelete_thread("t")
    await graph.ainvoke({"log": []}, thread())
    assert await log_of(graph) == ["hello"]
