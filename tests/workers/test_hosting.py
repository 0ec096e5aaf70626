import asyncio
import collections
import itertools
import sys

import pytest

from safepoint import (
    CustomerMismatch,
    InvalidArgument,
    NotFound,
    ResultPending,
    RunExists,
    RunFinished,
    RunNotFound,
    Status,
)
from tests.support.pipeline import client
from tests.support.waiting import until
from tests.workers.hosting import command, events, hosting, parked

pytestmark = pytest.mark.usefixtures("persister")


async def test_starting_one_id_many_times_starts_one_run(sp):
    inputs = []

    @sp.agent("a")
    async def agent(run, given):
        inputs.append(given)
        return given

    async with hosting(sp), hosting(sp):
        starts = await asyncio.gather(*(sp.start("a", "r", number % 2) for number in range(6)), return_exceptions=True)
        result = await sp.result("r")
        assert starts[result::2] == ["r"] * 3
        assert [type(each) for each in starts[1 - result :: 2]] == [RunExists] * 3
        await sp.start("a", "r", result)
        with pytest.raises(RunExists, match="another input"):
            await sp.start("a", "r", "after the end")
        await sp.result(await sp.start("a", "later", "later"))
    assert inputs == [result, "later"]
    assert (await events(sp, "r")).count("run_submitted") == 1


async def test_an_id_that_belongs_to_something_else_is_refused(sp):
    await sp.start("a", "r", customer="c-1")
    with pytest.raises(RunExists, match="not a run of the agent 'b'"):
        await sp.start("b", "r")
    with pytest.raises(CustomerMismatch):
        await sp.start("a", "r", customer="c-2")


async def test_workers_share_the_load_and_keep_to_their_limits(sp, settings):
    running, peaks, calls, go = collections.Counter(), collections.Counter(), [], asyncio.Event()

    def worker(name, concurrency):
        own = client(settings, lease_seconds=30)

        @own.agent("a")
        async def agent(run, _):
            calls.append(run.id)
            running[name] += 1
            peaks[name] = max(peaks[name], running[name])
            await go.wait()
            running[name] -= 1

        return hosting(own, concurrency=concurrency)

    ids = [await sp.start("a") for _ in range(20)]
    async with worker("small", 2), worker("large", 3):
        await until(lambda: running.total() >= 5)
        go.set()
        await asyncio.gather(*map(sp.result, ids))
    assert peaks == {"small": 2, "large": 3}
    assert sorted(calls) == sorted(ids)


async def test_a_run_passes_through_the_lifecycle_states(sp):
    began, go = asyncio.Event(), asyncio.Event()

    @sp.agent("a")
    async def agent(run, _):
        began.set()
        await go.wait()
        await run.wait_for("reply")

    await sp.start("a", "r", tenant="acme")
    acme = {"tenant": "acme"}
    assert await sp.status("r", **acme) == "submitted"
    async with hosting(sp):
        await until(began.is_set)
        assert await sp.status("r", **acme) == "working"
        go.set()
        await until(lambda: sp.runs(status="input-required", **acme))
        await sp.signal("r", "reply", **acme)
        await sp.result("r", **acme)
    assert await sp.status("r", **acme) == "completed"


async def test_an_agent_may_end_its_run_itself(sp):
    @sp.agent("a")
    async def agent(run, succeeds):
        await (run.finish("mine", summary="Done.") if succeeds else run.fail("No such policy."))
        return "ignored"

    async with hosting(sp):
        assert await sp.result(await sp.start("a", input=True)) == "mine"
        with pytest.raises(RunFinished) as failed:
            await sp.result(await sp.start("a", input=False))
    assert (failed.value.status, failed.value.result) == ("failed", "No such policy.")


async def test_an_agent_that_keeps_raising_backs_off_fails_and_can_be_retried(sp, settings, provider, caplog):
    broken = True

    @sp.agent("a", attempts=3)
    async def agent(run, card):
        await run.effect("order", provider.act, "order")
        if broken:
            raise ValueError(f"bad card {card}")
        return "mended"

    async with hosting(sp):
        with pytest.raises(RunFinished) as failed:
            await sp.result(await sp.start("a", "r", "4111111111111111"))
        assert failed.value.result == "The agent crashed 3 times in a row. The last time, it raised ValueError."
        assert (await sp.show("r")).last_error == "ValueError: bad card 4111111111111111"
        history = await sp.history("r", everything=True)
        pauses = [
            (after.at - before.at).total_seconds()
            for before, after in itertools.pairwise(history)
            if (before.event, after.event) == ("attempt_failed", "run_resumed")
        ]
        assert len(pauses) == 2
        assert pauses[0] > 0.2 and pauses[1] > 0.45

        broken = False
        await command(settings, "runs", "retry", "r", "--actor", "operator")
        assert await sp.result("r") == "mended"
    assert provider.calls == ["order"]
    assert [each.actor for each in await sp.history("r") if each.event == "run_retried"] == ["operator"]
    assert "the agent raised" in caplog.text
    assert "4111" not in caplog.text
    with pytest.raises(InvalidArgument, match="Only a failed run"):
        await sp.retry("r")


async def test_progress_starts_the_count_of_attempts_again(sp):
    calls = []

    @sp.agent("a", attempts=2)
    async def agent(run, _):
        calls.append(1)
        await run.step(lambda run: None, name=f"step {len(calls)}")
        if len(calls) < 4:
            raise ConnectionError
        return len(calls)

    async with hosting(sp):
        assert await sp.result(await sp.start("a")) == 4


async def test_no_way_of_going_wrong_takes_the_worker_down(sp):
    @sp.agent("a", attempts=1)
    async def agent(run, how):
        if how == "SystemExit":
            sys.exit(3)
        if how == "CancelledError":
            raise asyncio.CancelledError
        return object() if how == "UnstorableValue" else how

    async with hosting(sp):
        for how in ("SystemExit", "CancelledError", "UnstorableValue"):
            with pytest.raises(RunFinished, match="failed"):
                await sp.result(await sp.start("a", how, how))
            assert how in (await sp.show(how)).last_error
        assert await sp.result(await sp.start("a", input="fine")) == "fine"


async def test_a_step_that_times_out_is_undone_and_tried_again(sp):
    tries = []

    async def fetch(run):
        tries.append(dict(run.state))
        run.state["half"] = "made"
        if len(tries) == 1:
            await asyncio.Event().wait()

    @sp.agent("a", attempts=1)
    async def agent(run, _):
        await run.step(fetch, timeout=0.05, retry=1)

    async with hosting(sp):
        await sp.result(await sp.start("a"))
    assert tries == [{}, {}]


async def test_a_stopping_worker_records_the_effect_in_flight_and_starts_no_other(sp, provider):
    began, go = asyncio.Event(), asyncio.Event()

    async def slow(*, idempotency_key):
        began.set()
        await go.wait()
        return await provider.act("slow", idempotency_key=idempotency_key)

    @sp.agent("a", attempts=1)
    async def agent(run, _):
        return [await run.effect("slow", slow, in_doubt="review"), await run.effect("next", provider.act, "next")]

    async with hosting(sp):
        await sp.start("a", "r")
        await until(began.is_set)
        asyncio.get_running_loop().call_later(0.1, go.set)
    assert provider.calls == ["slow"]
    assert (await events(sp, "r"))[-2:] == ["effect_completed", "run_interrupted"]
    async with hosting(sp):
        assert await sp.result("r") == ["did slow", "did next"]
    assert provider.calls == ["slow", "next"]


async def test_a_crash_in_one_branch_does_not_leave_the_effect_of_another_in_doubt(sp):
    began = asyncio.Event()

    async def slow(*, idempotency_key):
        began.set()
        await asyncio.sleep(0.15)

    async def crash():
        await began.wait()
        raise ConnectionError

    @sp.agent("a", attempts=1)
    async def agent(run, _):
        await asyncio.gather(run.effect("slow", slow), run.wait_for("reply"), crash())

    async with hosting(sp):
        with pytest.raises(RunFinished, match="failed"):
            await sp.result(await sp.start("a", "r"), wait=20)
    assert [each.status for each in (await sp.show("r")).effects] == ["applied"]


async def test_a_canceled_run_that_was_parked_never_wakes(sp, settings):
    calls = []

    @sp.agent("a")
    async def agent(run, waits):
        calls.append(run.id)
        if waits:
            await run.wait_for("go")

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r", True))
        await command(settings, "runs", "cancel", "r", "--reason", "The customer withdrew.")
        await sp.cancel("r")
        with pytest.raises(RunFinished, match="canceled"):
            await sp.signal("r", "go")
        with pytest.raises(RunFinished, match="canceled"):
            await sp.result("r")
        await sp.result(await sp.start("a", "later"))
    assert calls == ["r", "later"]
    assert (await sp.show("r")).cancel_reason == "The customer withdrew."


@pytest.mark.parametrize("carries_on", [False, True])
async def test_a_canceled_run_that_is_live_is_stopped_before_its_next_effect(sp, provider, carries_on):
    began, go, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @sp.agent("a")
    async def agent(run, _):
        try:
            began.set()
            await go.wait()
            await run.effect("refund", provider.act, "refund")
        finally:
            ended.set()

    async with hosting(sp):
        await sp.start("a", "r")
        await until(began.is_set)
        await sp.cancel("r")
        if carries_on:
            go.set()
        await until(ended.is_set)
    assert provider.calls == []
    details = await sp.show("r")
    assert (details.status, details.in_doubt, details.last_error) == (Status.CANCELED, [], None)


async def test_cancel_and_finish_agree_on_which_came_first(sp):
    async def ending(call):
        try:
            await call
        except RunFinished as finished:
            return finished.status

    async def race(lead_seconds):
        async def after(seconds, call):
            await asyncio.sleep(max(seconds, 0))
            return await ending(call)

        async with sp.run() as run:
            finish, cancel = await asyncio.gather(
                after(lead_seconds, run.finish("result")), after(-lead_seconds, sp.cancel(run.id))
            )
        details = await sp.show(run.id)
        return finish, cancel, details.status, details.result

    outcomes = {await race(lead / 1000) for lead in range(-4, 20)}
    assert outcomes <= {(None, "completed", "completed", "result"), ("canceled", None, "canceled", None)}


async def test_unknown_ids_and_agents_get_clear_errors(sp):
    for call in (sp.result, sp.cancel, sp.retry, sp.status, sp.show, sp.fork):
        with pytest.raises(RunNotFound, match="no run 'nobody'"):
            await call("nobody")
    with pytest.raises(ResultPending, match="worker` that hosts the agent 'unhosted'"):
        await sp.result(await sp.start("unhosted"), wait=0)

    @sp.agent("refunds")
    async def agent(run, _):
        pass

    with pytest.raises(NotFound, match=r"no agent 'refund'.*refunds"):
        await sp.start("refund")
    with pytest.raises(InvalidArgument, match="async def"):
        sp.agent("sync")(lambda run, _: None)


@pytest.mark.parametrize("in_a_step", [True, False])
async def test_an_effect_turned_away_by_a_stopping_worker_is_not_taken_for_done(world, provider, in_a_step):
    async def block(*, idempotency_key):
        provider.calls.append("block")
        await until(lambda: opened[0]._waits.draining)

    async def replace(run):
        if not run.state.get("ordered"):
            await run.effect("block", block)
            async with asyncio.TaskGroup() as group:  # It swallows its task's cancellation.
                group.create_task(run.effect("order", provider.act, "order"))
            run.state["ordered"] = True

    @world.sp.agent("card")
    async def card(run, _):
        opened.append(run._opened)
        await (run.step(replace) if in_a_step else replace(run))
        await run.step(lambda run: None, name="notify")

    opened = []
    await world.sp.start("card", "case")
    await until(lambda: provider.calls)
    await world.stop("worker")
    await world.start("worker")
    await world.advance(5)
    assert (await world.sp.status("case"), provider.calls) == ("completed", ["block", "order"])
