import asyncio
import contextlib
import random
from datetime import timedelta

import pytest

from safepoint import Status
from safepoint.core.ports import Topic
from safepoint.sdk.chain.writer import Writer
from tests.support.pipeline import client
from tests.support.stores import messages_of, redis_keys, trim_log, wipe_redis
from tests.support.waiting import until
from tests.workers.hosting import events, hosting, parked

pytestmark = pytest.mark.usefixtures("persister")


async def test_a_parked_run_holds_nothing_and_wakes_elsewhere_after_redis_and_the_log_lost_it(sp, settings, provider):
    async def agent(run, _):
        asked = await run.effect("ask", provider.act, "ask")
        return [asked, (await run.wait_for("documents")).value]

    sp.agent("claim")(agent)
    await sp.start("claim", "r")
    async with hosting(sp):
        await parked(sp, "r")

        async def nothing_in_redis():
            return all(key.endswith(b":used") for key in await redis_keys(settings))

        await until(nothing_in_redis)
        assert not [task for task in asyncio.all_tasks() if "Attempt" in repr(task) or "_attend" in repr(task)]
        await until(lambda: sp.runs(status="input-required"))
    await wipe_redis(settings)
    await trim_log(settings, Topic.CHECKPOINTS)
    assert await messages_of(settings, Topic.CHECKPOINTS) == []

    other = client(settings, lease_seconds=30)
    other.agent("claim")(agent)
    async with hosting(other):
        await sp.signal("r", "documents", "photo.jpg")
        assert await sp.result("r") == ["did ask", "photo.jpg"]
    assert provider.calls == ["ask"]


async def test_a_parked_run_frees_its_place_in_the_worker(sp):
    @sp.agent("a")
    async def agent(run, waits):
        return (await run.wait_for("go")).value if waits else "done"

    async with hosting(sp, concurrency=1):
        await sp.start("a", "waiting", True)
        await parked(sp, "waiting")
        assert await sp.result(await sp.start("a", input=False)) == "done"
    assert await sp.status("waiting") == Status.INPUT_REQUIRED


async def test_an_answer_that_comes_before_the_wait_needs_no_parking(sp):
    @sp.agent("a")
    async def agent(run, _):
        return (await run.wait_for("go")).value

    await sp.start("a", "r")
    await sp.signal("r", "go", 1)
    async with hosting(sp):
        assert await sp.result("r") == 1
    assert "run_parked" not in await events(sp, "r")


async def test_an_answer_that_lands_between_the_last_look_and_the_parking_wakes_the_run(sp, monkeypatch):
    send = Writer._send

    async def answer_first(writer):
        if writer._unconfirmed[-1].header.event == "run_parked":
            await sp.signal("r", "go", "just in time", signal_id="one")
        await send(writer)

    monkeypatch.setattr(Writer, "_send", answer_first)

    @sp.agent("a")
    async def agent(run, _):
        return (await run.wait_for("go")).value

    async with hosting(sp):
        assert await sp.result(await sp.start("a", "r"), wait=20) == "just in time"
    history = await events(sp, "r")
    assert history.index("signal_received") < history.index("run_parked")


async def test_no_wake_up_is_lost_when_signals_race_the_parking(sp):
    @sp.agent("a", state={"heard": []})
    async def agent(run, _):
        while len(run.state["heard"]) < 4:
            run.state["heard"].append((await run.wait_for("next")).value)
        return run.state["heard"]

    async def converse(seed):
        run_id, pauses = await sp.start("a"), random.Random(seed)
        for number in range(4):
            await asyncio.sleep(pauses.uniform(0, 0.15))
            await sp.signal(run_id, "next", number)
        return await sp.result(run_id)

    async with hosting(sp), hosting(sp):
        assert await asyncio.gather(*map(converse, range(15))) == [[0, 1, 2, 3]] * 15


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_the_agents_own_handler_cannot_turn_parking_into_a_result(sp, provider, caught):
    handled = []

    @sp.agent("a")
    async def agent(run, _):
        try:
            return (await run.wait_for("go")).value
        except caught:
            handled.append(caught)
            with contextlib.suppress(caught):
                await run.effect("apologise", provider.act, "apologise")
            return "swallowed"

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        await sp.signal("r", "go", "woken")
        assert await sp.result("r") == "woken"
    assert Exception not in handled
    assert provider.calls == []


async def _gathered(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def _grouped(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


@pytest.mark.parametrize("together", [_gathered, _grouped])
async def test_gathered_waits_each_get_their_own_answer(sp, together):
    @sp.agent("a")
    async def agent(run, _):
        return [each.value for each in await together(run.wait_for("one"), run.wait_for("two"))]

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        await sp.signal("r", "two", 2)
        await parked(sp, "r", times=2)
        await sp.signal("r", "one", 1)
        assert await sp.result("r") == [1, 2]


async def test_the_first_of_two_waits_can_end_the_other(sp):
    @sp.agent("a")
    async def agent(run, _):
        waits = [asyncio.create_task(run.wait_for(name)) for name in ("accept", "decline")]
        done, rest = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in rest:
            task.cancel()
        return done.pop().result().value

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        await sp.signal("r", "decline", "too dear")
        assert await sp.result("r") == "too dear"


async def test_work_gathered_with_a_wait_is_finished_before_the_run_parks(sp, provider):
    tries = []

    async def slow_call(*, idempotency_key):
        await asyncio.sleep(0.15)

    async def flaky(run):
        tries.append(1)
        if len(tries) < 3:  # The back-off between tries outlasts the wait's poll.
            raise ConnectionError

    async def ask(run):
        await run.effect("slow", slow_call)
        await run.step(flaky, retry=2)
        await run.effect("ask", provider.act, "ask")

    @sp.agent("a")
    async def agent(run, _):
        await asyncio.gather(run.wait_for("reply"), ask(run))

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
    assert provider.calls == ["ask"]


async def test_parking_inside_a_step_undoes_the_step_and_is_not_a_timeout(sp, skip_ahead):
    async def collect(run):
        run.state["entered"] += 1
        run.state["reply"] = (await run.wait_for("reply")).value

    @sp.agent("a", state={"entered": 0})
    async def agent(run, _):
        await run.step(collect, timeout=20, retry=2)
        return run.state

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        assert await sp.state("r") == {"entered": 0}
        skip_ahead(days=2)
        await sp.signal("r", "reply", "yes")
        assert await sp.result("r") == {"entered": 1, "reply": "yes"}


async def test_a_wait_stays_in_the_process_for_as_long_as_it_asks(sp):
    waiting = asyncio.Event()

    @sp.agent("a")
    async def agent(run, _):
        waiting.set()
        return (await run.wait_for("go", wait=60)).value

    async with hosting(sp):
        await sp.start("a", "r")
        await until(waiting.is_set)
        await sp.signal("r", "go", 1)
        assert await sp.result("r") == 1
    assert "run_parked" not in await events(sp, "r")


async def test_parking_does_not_use_up_attempts(sp):
    @sp.agent("a", attempts=1)
    async def agent(run, _):
        return [(await run.wait_for("next", timeout=timedelta(days=1))).value for _ in range(3)]

    async with hosting(sp):
        await sp.start("a", "r")
        for number in range(3):
            await parked(sp, "r", times=number + 1)
            await sp.signal("r", "next", number)
        assert await sp.result("r") == [0, 1, 2]
