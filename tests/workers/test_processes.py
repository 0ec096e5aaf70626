"""Real `safepoint worker` processes, and real signals."""

import asyncio
from pathlib import Path

import pytest

from safepoint import RunBusy, RunFinished
from safepoint.core.log.record_types import Opened
from safepoint.core.log.records import Outcome
from tests.support.pipeline import process
from tests.support.stores import crashing, redis_keys
from tests.support.waiting import until
from tests.workers.hosting import command, events, hosting

pytestmark = pytest.mark.usefixtures("persister")


def worker(settings, **options):
    return process(settings, "-m", "safepoint", "worker", f"{Path(__file__).with_name('agents.py')}:sp", **options)


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "calls").touch()
    return tmp_path / "calls"


async def test_the_runs_of_a_killed_worker_are_adopted_and_its_hung_tool_can_be_settled(sp, settings, calls):
    await sp.start("stalls once", "stalled", str(calls))
    await sp.start("hangs in a tool", "hung", str(calls))
    async with worker(settings) as first:
        await until(lambda: {"think", "wire"} <= set(calls.read_text().split()))
        with pytest.raises(RunBusy, match="still running"):
            await sp.settle("hung", "wire", "not_applied")
        first.kill()
    async with worker(settings) as second:
        assert await sp.result("stalled") == second.pid
        await until(lambda: sp.runs(in_doubt=True))
        listed = (await command(settings, "runs", "list", "--in-doubt", "--json")).json()
        assert [(each["id"], each["in_doubt"]) for each in listed] == [("hung", ["wire"])]
        await command(settings, "runs", "settle", "hung", "wire", "applied", "--result", '"wire-7"')
        assert await sp.result("hung") == "wire-7"
    assert sorted(calls.read_text().split()) == ["order", "think", "think", "verify", "wire"]


async def test_sigterm_hands_runs_back_without_a_lease_running_out_even_if_a_tool_hangs(sp, settings, calls):
    await sp.start("stalls once", "stalled", str(calls))
    await sp.start("hangs in a tool", "hung", str(calls))
    async with worker(settings, env={"SAFEPOINT_LEASE_SECONDS": "600"}) as first:
        await until(lambda: {"think", "wire"} <= set(calls.read_text().split()))
        first.terminate()
        async with worker(settings) as second:
            assert await sp.result("stalled") == second.pid
        assert await asyncio.wait_for(first.wait(), 60) == 0
    lasting = [key for key, milliseconds in (await redis_keys(settings)).items() if milliseconds > 60_000]
    assert all(key.endswith(b":used") for key in lasting)
    for run_id in ("stalled", "hung"):
        assert "run_interrupted" in await events(sp, run_id)
    assert calls.read_text().split().count("order") == 1


async def test_a_run_that_kills_every_worker_is_failed(sp, settings, calls):
    await sp.start("kills its worker", "r", str(calls))
    for _ in range(2):
        async with worker(settings) as doomed:
            assert await asyncio.wait_for(doomed.wait(), 60) == -9
    sp.agent("kills its worker", attempts=2)(_never_called)
    async with hosting(sp):
        with pytest.raises(RunFinished) as failed:
            await sp.result("r")
    assert "its worker died" in failed.value.result
    assert calls.read_text().split() == ["attempt"] * 2


async def _never_called(run, _):
    return "called"


async def test_runs_that_died_together_take_their_last_attempts_one_at_a_time(sp, settings):
    running, overlaps = set(), []

    @sp.agent("a", attempts=3)
    async def agent(run, _):
        running.add(run.id)
        await asyncio.sleep(0.1)
        overlaps.append(len(running))
        running.remove(run.id)

    ids = [await sp.start("a") for _ in range(3)]
    for run_id in ids * 2:
        await _adopt_and_die(sp, run_id)

    async def postgres_has_the_deaths():
        rows = await sp._connected().backend.store.runnable(["a"], 2**53, None, 10)
        return [row.head.attempts for row in rows] == [2, 2, 2]

    await until(postgres_has_the_deaths)
    async with hosting(sp):
        await asyncio.gather(*map(sp.result, ids))
    assert overlaps == [1, 1, 1]


async def _adopt_and_die(sp, run_id):
    async with crashing(sp, run_id) as run:
        await run._opened._writer.write(Opened(event="run_resumed", outcome=Outcome.ADOPTED))
