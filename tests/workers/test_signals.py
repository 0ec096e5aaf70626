from datetime import timedelta

import pytest

from safepoint import DuplicateStep, RunFinished, RunNotFound, SignalConflict, Status, UnstorableValue
from tests.support.stores import crashing
from tests.workers.hosting import command, events, hosting, parked

DAY = timedelta(days=1)


@pytest.fixture
async def run_id(sp):
    async with sp.run("r"):
        return "r"


async def drain(run, signal="message"):
    values = []
    while (reply := await run.wait_for(signal)).status == "received":
        values.append(reply.value)
    assert reply.status == "pending"
    return values


async def test_signals_are_buffered_in_order_by_name_and_deduplicated(sp, settings, run_id):
    await sp.signal(run_id, "message", "first", signal_id="1")
    await sp.signal(run_id, "other", "elsewhere", signal_id="1")
    await sp.signal(run_id, "message", "first", signal_id="1")
    await sp.signal(run_id, "message", None)
    await command(settings, "runs", "signal", run_id, "message", '{"n": 3}')
    async with sp.run(run_id) as run:
        assert await drain(run) == ["first", None, {"n": 3}]
    await sp.signal(run_id, "message", "first", signal_id="1")
    with pytest.raises(SignalConflict):
        await sp.signal(run_id, "message", "another value", signal_id="1")
    async with sp.run(run_id) as run:
        assert await drain(run) == []
        assert await drain(run, "other") == ["elsewhere"]


async def test_a_crash_redelivers_exactly_the_signals_that_left_no_trace(sp, run_id, provider):
    for number in range(4):
        await sp.signal(run_id, "message", number)
    async with crashing(sp, run_id) as run:
        run.state["heard"] = [(await run.wait_for("message")).value]
        await run.effect("saves the state", provider.act, 0)
        run.state["heard"].append((await run.wait_for("message")).value)
    async with crashing(sp, run_id) as run:
        assert run.state == {"heard": [0]}
        await run.effect("saves the state", provider.act, 0)
        await run.effect("keeps it in a variable", provider.act, (await run.wait_for("message")).value)
    async with crashing(sp, run_id) as run:
        assert (await run.wait_for("message")).value == 1
        await run.checkpoint("step_completed")
    async with sp.run(run_id) as run:
        assert await drain(run) == [2, 3]


async def test_a_step_that_raises_gives_its_signal_back(sp, run_id):
    seen = []

    async def take(run):
        seen.append((await run.wait_for("message")).value)
        if len(seen) == 1:
            raise ConnectionError

    for number in range(2):
        await sp.signal(run_id, "message", number)
    async with crashing(sp, run_id) as run:
        await run.step(take, retry=1)
    async with sp.run(run_id) as run:
        assert (seen, await drain(run)) == ([0, 0], [1])


async def test_a_deadline_is_not_started_over_by_a_resume(sp, run_id, skip_ahead):
    for status in ("pending", "pending", "expired", "pending"):  # The last is a new wait, with a new deadline.
        async with sp.run(run_id) as run:
            assert (await run.wait_for("documents", timeout=DAY)).status == status
        skip_ahead(hours=13)


@pytest.mark.parametrize(("sent_after_hours", "statuses"), [(23, "received pending"), (25, "expired received")])
async def test_the_time_of_sending_decides_however_late_the_run_looks(
    sp, run_id, skip_ahead, sent_after_hours, statuses
):
    async with sp.run(run_id) as run:
        await run.wait_for("documents", timeout=DAY)
    skip_ahead(hours=sent_after_hours)
    await sp.signal(run_id, "documents")
    skip_ahead(days=9)
    async with sp.run(run_id) as run:
        assert [(await run.wait_for("documents", timeout=DAY)).status for _ in range(2)] == statuses.split()


async def test_a_worker_wakes_a_run_at_its_deadline_and_a_late_signal_cannot_undo_that(sp, persister, skip_ahead):
    @sp.agent("a")
    async def agent(run, _):
        documents = await run.wait_for("documents", timeout=DAY)
        await run.wait_for("closed")
        return documents.status

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        skip_ahead(days=2)
        await parked(sp, "r", times=2)
        await sp.signal("r", "documents")
        await sp.signal("r", "closed")
        assert await sp.result("r") == "expired"


async def test_a_signal_that_cannot_be_delivered_is_an_error(sp, run_id):
    with pytest.raises(RunNotFound, match="nobody"):
        await sp.signal("nobody", "message")
    with pytest.raises(UnstorableValue):
        await sp.signal(run_id, "message", float("nan"))
    await sp.signal(run_id, "message", signal_id="delivered")
    async with sp.run(run_id) as run:
        await run.finish()
    await sp.signal(run_id, "message", signal_id="delivered")  # A sender's retry.
    with pytest.raises(RunFinished):
        await sp.signal(run_id, "message", signal_id="too late")


async def test_a_sleep_parks_until_it_is_due_and_signals_do_not_end_it(sp, persister, skip_ahead):
    @sp.agent("a")
    async def agent(run, _):
        return [(await run.sleep(2 * DAY, name=name)).status for name in ("first", "second")]

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r"))
        asleep = await sp.show("r")
        assert asleep.status == Status.WORKING
        assert asleep.created_at + 2 * DAY < asleep.wakes_at < asleep.updated_at + 2 * DAY
        await sp.signal("r", "noise")
        skip_ahead(days=3)
        await parked(sp, "r", times=2)
        skip_ahead(days=3)
        assert await sp.result("r") == ["elapsed", "elapsed"]
    assert (await events(sp, "r")).count("run_resumed") == 2


async def test_a_sleep_without_a_worker_is_pending_until_due(sp, run_id, skip_ahead):
    async with sp.run(run_id) as run:
        assert (await run.sleep(0.05, name="short", wait=30)).status == "elapsed"
        assert [(await run.sleep(DAY)).status for _ in range(2)] == ["pending", "pending"]
    skip_ahead(days=2)
    async with sp.run(run_id) as run:
        assert (await run.sleep(DAY)).status == "elapsed"


async def test_each_step_has_its_own_sleeps_and_a_retry_does_not_sleep_again(sp, run_id):
    statuses = []

    async def nap(run, duration):
        statuses.append((await run.sleep(duration)).status)
        if len(statuses) == 1:
            raise ConnectionError

    async with sp.run(run_id) as run:
        await run.step(nap, 0, name="first", retry=1)
        await run.step(nap, DAY, name="second")
    assert statuses == ["elapsed", "elapsed", "pending"]
    assert (await events(sp, run_id)).count("sleep_started") == 2


async def test_one_sleep_reached_twice_is_an_error_rather_than_a_busy_loop(sp, run_id):
    async def poll(run):
        for _ in range(2):
            await run.sleep(0)

    async with sp.run(run_id) as run:
        with pytest.raises(DuplicateStep, match="name="):
            await poll(run)
        with pytest.raises(DuplicateStep, match="name="):
            await run.step(poll)
