import asyncio
from datetime import timedelta

import pytest

from safepoint import EffectInDoubt, InvalidArgument
from tests.conversations.desk import decide
from tests.sdk.test_early_takeover import _die_during
from tests.support.desk import Desk


async def total(world):
    await world.settle()
    return (await world.sp.report()).total


async def test_a_conversation_counts_once_through_repeats_and_crashes(world):
    desk = Desk(world.sp, attempts=3)
    for _ in range(2):
        await desk.say({"refund": 20}, message_id="m", customer="c1")
        await world.crash("persister")
    await desk.say({"refund": 500})
    await world.advance(timedelta(minutes=5))
    await decide(world.sp)
    await world.advance(timedelta(days=2))
    desk.bank.answers.clear()
    desk.bank.reached.clear()
    await desk.say({"refund": 30}, customer="c1", wait=0)
    await desk.bank.reached.wait()
    await world.crash()
    await world.advance(60)

    found = await total(world)
    assert (found.runs, found.outcomes["idle"].count, found.repeat_contacts.count) == (2, 1, 1)
    assert (found.turns, found.reply_seconds.count, found.crashes) == (4, 3, 1)
    assert (found.approvals.approved, found.approvals.wait_seconds.median) == (1, 300)
    assert [dict(each) for each in found.tools] == [{"tool": "refund", "calls": 3, "failed": 0, "in_doubt": 1}]
    series = (await world.sp.report(since="3d", every="day")).series
    assert [each.turns for each in series if each.runs] == [3, 1] and len(series) == 4


async def test_a_death_is_a_crash_and_opening_a_run_again_is_not(world):
    async def wait(run, hang):
        await run.checkpoint("step_completed")
        await hang()

    await _die_during(world, wait)
    for _ in range(3):
        async with world.sp.run("case"):
            pass
        await world.advance(timedelta(hours=2))
    assert (await total(world)).crashes == 1


async def test_a_hosted_agent_that_sleeps_has_not_crashed_and_one_that_is_killed_has(world):
    woken = asyncio.Event()

    @world.sp.agent("orders")
    async def orders(run, _):
        await run.wait_for("go")
        if not woken.is_set():
            woken.set()
            await asyncio.Future()

    await world.sp.start("orders", "order")
    await world.advance(600)
    await world.sp.signal("order", "go")
    await woken.wait()
    assert (await total(world)).crashes == 0
    await world.crash("worker")
    await world.advance(600)
    found = await total(world)
    assert (found.crashes, found.outcomes["completed"].count) == (1, 1)


async def test_a_corrected_settlement_counts_as_it_stands(world):
    def pay(idempotency_key):
        raise TimeoutError

    with pytest.raises((EffectInDoubt, TimeoutError)):
        async with world.sp.run("case") as run:
            await run.effect("pay", pay)
    for outcome, failed in [("rejected", 1), ("applied", 0)]:
        await world.sp.settle("case", "pay", outcome, "Declined", actor="desk")
        found = await total(world)
        assert (found.tools[0].failed, found.tools[0].in_doubt, found.no_person.count) == (failed, 1, 0)


async def test_bad_input_names_its_cause(world):
    for options, cause in [
        ({"since": "last week"}, "`since` must be how long ago"),
        ({"since": "2200-01-01"}, "in the past"),
        ({"since": None}, "in the past"),
        ({"every": "month"}, "hour, day or week"),
        ({"every": "hour", "since": "100d"}, "2,000 hours"),
        ({"timezone": "../Paris"}, "time zone"),
        ({"by": ""}, "label"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await world.sp.report(**options)
    for options, cause in [({"having": "luck"}, "no_person, person"), ({"slower_than": float("nan")}, "seconds")]:
        with pytest.raises(InvalidArgument, match=cause):
            await world.sp.runs(**options)
