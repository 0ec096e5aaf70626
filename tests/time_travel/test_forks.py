import json

import pytest

from safepoint import ForkIsInert, InvalidArgument, NotFound, RunExists
from safepoint.core.ports import Topic
from tests.support.stores import messages_of
from tests.time_travel.claim import handle
from tests.workers.hosting import GROUNDS, command, decide, hosting, only_review, parked


async def test_a_fork_with_edited_state_replays_recorded_effects_and_starts_none(sp, at, insurer):
    original = await sp.history("claim", everything=True)
    fork = await sp.fork("claim", at["appraise"], state={"estimate": 500})
    async with sp.run(fork) as run:
        with pytest.raises(ForkIsInert, match="'pay'"):
            await handle(run, insurer)
    assert (await sp.state(fork))["payable"] == 500
    assert insurer.calls == []
    assert await sp.history("claim", everything=True) == original
    assert dict((await sp.show(fork)).forked_from) == {"run": "claim", "checkpoint": at["appraise"].id}


async def test_a_fork_follows_another_tool_result(sp, at, insurer):
    fork = await sp.fork("claim", at["extract"], effects={"value": 700, "pay": "pretend"})
    async with sp.run(fork) as run:
        assert await handle(run, insurer) == 700
        assert run.state["payment"] == "pretend"
    assert insurer.calls == []


async def test_a_fork_can_be_made_at_every_entry_of_the_history(sp, at, insurer):
    for entry in await sp.history("claim", everything=True):
        fork = await sp.fork("claim", entry, effects={"value": 9000, "pay": "payment-1"})
        assert await sp.state(fork) == await sp.state("claim", entry)
        async with sp.run(fork) as run:
            await run.finish(await handle(run, insurer))
        assert await sp.state(fork) == await sp.state("claim")
    assert insurer.calls == []


async def test_a_fork_does_not_retry_an_effect_that_was_in_flight(sp, at, insurer):
    started = [each for each in await sp.history("claim") if each.event == "effect_started"]
    async with sp.run(await sp.fork("claim", started[-1])) as run:
        with pytest.raises(ForkIsInert):
            await handle(run, insurer)
    assert insurer.calls == []


async def test_only_a_live_fork_acts_and_under_keys_of_its_own(sp, at, insurer):
    live = await sp.fork("claim", at["assess"], live=True)
    async with sp.run(await sp.fork(live)) as run:
        with pytest.raises(ForkIsInert):
            await handle(run, insurer)
    async with sp.run(live) as run:
        await handle(run, insurer)
    ((called, key),) = insurer.calls
    assert called == "pay"
    assert key not in [each.idempotency_key for each in (await sp.show("claim")).effects]


async def test_a_fork_reaches_no_worker_no_person_and_no_customer_history(sp, settings, pipeline, insurer):
    adopted = []

    @sp.agent("a")
    async def agent(run, amount):
        adopted.append(run.id)
        if (await run.propose("refund", "It is due.", action=amount, **GROUNDS)).status != "approved":
            await run.handoff("billing", "Nobody approved.")
        return await run.effect("pay", insurer.pay, amount)

    async with hosting(sp):
        await parked(sp, await sp.start("a", "r", 40, customer="c-1"))
        fork = await sp.fork("r", new_effects={"pay": "pretend"})
        async with sp.run(await sp.fork("r", live=True)) as run:
            await run.checkpoint("step_completed")
        async with sp.run(fork) as run:
            await run.claim("stolen", True, **GROUNDS | {"confidence": 0.7, "wait": 30})
            await run.finish(await agent(run, (await sp.show(fork)).input))
        assert (await sp.result(fork), insurer.calls) == ("pretend", [])
        await decide(sp, await only_review(sp, "r"))
        await sp.result("r")
    assert adopted == ["r", fork, "r"]
    assert await sp.reviews.list() == []
    assert {json.loads(each.value)["run"] for each in await messages_of(settings, Topic.HANDOFFS)} == {"r"}
    async with sp.run(customer="c-1") as run:
        context = await run.context()
    assert [each.id for each in context.recent] == ["r"]
    assert context.session is None


async def test_a_bad_fork_is_refused(sp, at):
    for options, error, message in [
        ({"new_id": "claim"}, RunExists, "another id"),
        ({"effects": {"valeu": 1}}, NotFound, "valeu"),
        ({"effects": ["value"]}, InvalidArgument, "must be a dict"),
        ({"state": "estimate"}, InvalidArgument, "must be a dict"),
        ({"state": lambda state: state.pop("payable")}, InvalidArgument, "must be a dict"),
        ({"state": {"estimate": float("nan")}}, InvalidArgument, "estimate"),
        ({"live": "no"}, InvalidArgument, "True or False"),
    ]:
        with pytest.raises(error, match=message):
            await sp.fork("claim", **options)


async def test_the_command_line_forks(sp, settings, at, insurer):
    edits = ["--set", 'vehicle.plate="ZZ99"', "--effect", "value=700", "--new-effect", 'letter="sent"']
    arguments = ["runs", "fork", "claim", "--at", at["extract"].id[:10], "--id", "what-if", *edits, "--json"]
    assert (await command(settings, *arguments)).json() == {"id": "what-if", "origin": "claim", "live": False}
    async with sp.run("what-if") as run:
        assert await run.effect("letter", insurer.pay, 0) == "sent"
        with pytest.raises(ForkIsInert):
            await handle(run, insurer)
        assert run.state["vehicle"] == {"plate": "ZZ99", "value": 700}
    with pytest.raises(NotFound, match=r"no place for 'driver.name'"):
        await command(settings, "runs", "fork", "claim", "--set", "driver.name=1")
