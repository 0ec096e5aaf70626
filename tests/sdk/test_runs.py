"""Opening, saving and resuming: values, names and races."""

import asyncio
import base64
import contextlib
import math
import random
import time
import uuid

import pytest
from pydantic import BaseModel, Field

from safepoint import (
    ConfigError,
    CustomerMismatch,
    Evidence,
    InvalidArgument,
    LeaseLost,
    Policy,
    RunBusy,
    RunClosed,
    RunExists,
    RunFinished,
    RunNotFound,
    StateMismatch,
    StateTooLarge,
    Unavailable,
    UnstorableValue,
)
from safepoint.core.ports import Page, Topic
from tests.support.pipeline import client
from tests.support.stores import count_rows, crashing, messages_of, redis_keys, sql, wipe_redis
from tests.support.waiting import until


class Case(BaseModel):
    notes: list[str] = []


async def test_a_run_resumes_from_its_last_boundary_by_both_ways_in(sp, settings):
    async with sp.run("case", state=Case) as run:
        assert not run.resumed
        run.state.notes.append("saved on leaving")
    written = len(await messages_of(settings, Topic.CHECKPOINTS))

    async with crashing(sp, "case", state=Case) as run:
        assert run.resumed
        assert len(await messages_of(settings, Topic.CHECKPOINTS)) == written, "a clean release needs no fence"
        run.state.notes.append("saved")
        await run.checkpoint("intent_confirmed", channel="voice")
        run.state.notes.append("lost")
        await run.checkpoint("tool_called")

    async with sp.run("case", state=Case) as run:
        assert run.state == Case(notes=["saved on leaving", "saved"])
    history = await sp.history("case")
    assert [(each.event, each.tier) for each in history] == [
        ("state_saved", "durable"),
        ("intent_confirmed", "durable"),
    ]
    assert history[1].attributes == {"channel": "voice"}
    assert await sp.state("case", history[0]) == {"notes": ["saved on leaving"]}
    assert await sp.status("case") == "working"
    with pytest.raises(RunClosed):
        await run.checkpoint("step_completed")


async def test_the_policy_picks_the_tier(settings, pipeline):
    async with client(settings, policy=Policy(tiers={"quote_given": "durable", "step_completed": "ephemeral"})) as sp:
        async with crashing(sp, "case") as run:
            run.state["unstorable"] = math.nan
            for event in ("tool_called", "context_retrieved", "never_heard_of", "step_completed"):
                await run.checkpoint(event)
            run.state.clear()
            for event in ("quote_given", "account_verified", "resolution_proposed"):
                await run.checkpoint(event)
        assert [each.tier for each in await sp.history("case")] == ["durable", "durable", "supervisor_review"]
        (review,) = await until(sp.reviews.list)
        assert (review.run, review.name) == ("case", "resolution_proposed")
    assert len(await messages_of(settings, Topic.STEPS)) == 4


async def test_an_ended_run_tells_how_it_ended(sp):
    async with sp.run("won", customer="c-1") as run:
        await run.finish({"order": 7})
        with pytest.raises(RunFinished):
            await run.checkpoint("step_completed")
    async with sp.run("lost") as run:
        await run.fail("no such account")
    for run_id, status, result in (("won", "completed", {"order": 7}), ("lost", "failed", "no such account")):
        with pytest.raises(RunFinished) as ended:
            await sp.run(run_id).__aenter__()
        assert (ended.value.status, ended.value.result) == (status, result)
    with pytest.raises(CustomerMismatch):
        await sp.run("won", customer="c-2").__aenter__()


@pytest.mark.parametrize("hot", [True, False])
async def test_a_refused_opening_writes_nothing(sp, settings, hot):
    class Renamed(BaseModel):
        remarks: list[str] = []

    async with sp.run("case", customer="c-1", state=Case) as run:
        run.state.notes.append("kept")
    if not hot:
        await wipe_redis(settings)
    for error, options in (
        (CustomerMismatch, {"customer": "c-2", "state": Case}),
        (RunExists, {"new": True, "state": Case}),
        (StateMismatch, {"state": Renamed}),
    ):
        with pytest.raises(error):
            await sp.run("case", wait=0, **options).__aenter__()
    assert len(await messages_of(settings, Topic.CHECKPOINTS)) == 2
    async with sp.run("case", state=Case, wait=0) as run:
        assert (run.customer, run.state.notes) == ("c-1", ["kept"])


async def test_awkward_text_comes_back_the_same_from_postgres(sp, settings, pipeline):
    text = "a\x00b'; -- <script>😀"
    state = {text: [text, 2**63, 1.0, True, -0.0, 1e300]}
    async with sp.run("case", customer="c-1") as run:
        run.state.update(state)
        await run.checkpoint("step_completed", note=text)
        evidence = [Evidence(source=text, excerpt=text)]
        assert (await run.claim("a'b; --", text, confidence=1, evidence=evidence, wait=30)).status == "committed"

    async def stored():
        return await count_rows(settings, "records") == 4

    await until(stored)
    await wipe_redis(settings)
    async with sp.run("case") as run:
        assert repr(run.state) == repr(state)
        assert run.facts == {"a'b; --": text}
    assert (await sp.history("case"))[0].attributes == {"note": text}


async def test_a_refused_value_leaves_the_last_boundary_and_the_run_usable(sp):
    with pytest.raises(UnstorableValue, match=r"state\.notes\[2\]"):
        async with sp.run("case", state=Case) as run:
            run.state.notes.append(None)
            with pytest.raises(UnstorableValue, match=r"state\.notes\[0\]"):
                await run.checkpoint("step_completed")
            run.state.notes[0] = "put right"
            await run.checkpoint("step_completed")
            run.state.notes += ["half made", None]
    async with sp.run("case", state=Case, wait=0) as run:
        assert run.state.notes == ["put right"]


async def test_a_large_value_is_stored_and_one_past_the_limit_is_refused(sp, settings, pipeline):
    noise = base64.b64encode(random.Random(1).randbytes(2_000_000)).decode()
    async with sp.run("case") as run:
        for name in ("one", "two", "three"):
            run.state[name] = noise
            await run.checkpoint("step_completed")
        run.state["four"] = noise
        with pytest.raises(StateTooLarge, match=r"needs 10,6\d\d,\d\d\d bytes and the limit is 8,388,608"):
            await run.checkpoint("step_completed")
        del run.state["four"]
    assert len(await sp.history("case")) == 3, "a change that was undone is not saved on leaving"

    async def stored():
        return await count_rows(settings, "records") == 4

    await until(stored)
    assert await sp.state("case") == dict.fromkeys(("one", "two", "three"), noise)


async def test_bad_ids_are_refused(sp):
    for bad in ("", "x" * 10_000, "a\x00", "\ud83d", 7):
        for options in ({"id": bad}, {"id": "case", "tenant": bad}, {"id": "case", "customer": bad}):
            with pytest.raises(InvalidArgument):
                sp.run(**options)
    with pytest.raises(RunNotFound):
        await sp.status("case")


async def test_odd_ids_never_touch_another_run_or_tenant(sp, pipeline):
    names = [
        ("a", "b:c"),
        ("a:b", "c"),
        ("a", "*"),
        ("a", "%"),
        ("a", "}"),
        ("}", "{a}"),
        ("A", "b:c"),
        ("a", "é" * 256),
    ]
    for tenant, run_id in names:
        async with sp.run(run_id, tenant=tenant, new=True) as run:
            run.state["mine"] = [tenant, run_id]
    for tenant, run_id in names:
        assert await sp.state(run_id, tenant=tenant) == {"mine": [tenant, run_id]}
    assert [each.id for each in await until(lambda: sp.runs(tenant="a:b"))] == ["c"]


async def test_a_live_owner_keeps_the_run_even_while_it_blocks_the_event_loop(settings):
    settings = settings.model_copy(update={"lease_seconds": 1.5})

    async def rival():
        async with client(settings) as other, other.run("case", wait=3 * settings.lease_seconds):
            pass

    async with client(settings) as sp, sp.run("case") as run:
        attempt = asyncio.get_running_loop().run_in_executor(None, asyncio.run, rival())
        time.sleep(3 * settings.lease_seconds)  # The blocking tool under test.
        with pytest.raises(RunBusy):
            await attempt
        await run.checkpoint("step_completed")


@pytest.mark.parametrize("successor_has_left", [False, True])
async def test_a_writer_that_lost_the_run_learns_it_before_any_tool_runs(sp, settings, pipeline, successor_has_left):
    calls = []
    async with client(settings) as other:
        frozen = sp.run("case")
        loser = await frozen.__aenter__()
        await sp._connected().backend.hot.release(
            loser._opened._writer._lease
        )  # As if it had been frozen until it expired.
        held = other.run("case", wait=30)
        winner = await held.__aenter__()
        winner.state["by"] = "winner"
        await winner.checkpoint("step_completed")
        if successor_has_left:
            await held.__aexit__(None, None, None)
        loser.state["by"] = "loser"
        with pytest.raises(LeaseLost):
            await loser.effect("order", lambda idempotency_key: calls.append(idempotency_key))
        with pytest.raises(LeaseLost):
            await loser.checkpoint("resolution_proposed")
    assert calls == []
    assert await sp.state("case") == {"by": "winner"}
    rejected = await until(lambda: sql(settings, "SELECT cause FROM rejected"))
    assert {row["cause"] for row in rejected} == {"stale_parent"}


async def test_a_writer_carries_on_after_redis_is_wiped_under_it(sp, settings):
    async with sp.run("case") as run:
        await wipe_redis(settings)
        run.state["turn"] = 1
        await run.checkpoint("step_completed")
        await wipe_redis(settings)
        await until(lambda: redis_keys(settings))  # An idle run takes its lease again too.
        with pytest.raises(RunBusy):
            await sp.run("case", wait=0).__aenter__()
        run.state["turn"] = 2
    assert await sp.state("case") == {"turn": 2}


async def test_a_cancelled_write_is_finished_before_the_next(sp):
    async with crashing(sp, "case") as run:
        for turn in range(100):
            run.state[str(turn)] = turn
            write = asyncio.create_task(run.checkpoint("step_completed"))
            for _ in range(1 + turn % 12):
                await asyncio.sleep(0)
            write.cancel()
            await asyncio.wait([write])
        await run.checkpoint("account_verified")
    assert await sp.state("case") == {str(turn): turn for turn in range(100)}


async def test_a_clock_that_steps_back_changes_no_order(sp):
    backend = sp._connected().backend
    times = iter(range(2 * 10**15, 0, -1_000_000))
    backend.now = lambda: next(times)
    async with crashing(sp, "case") as run:
        for turn in range(3):
            run.state["turn"] = turn
            await run.checkpoint("step_completed", turn=turn)
    assert [each.attributes["turn"] for each in await sp.history("case")] == [0, 1, 2]
    assert await sp.state("case") == {"turn": 2}


async def test_storage_is_linear_a_resume_is_short_and_every_key_expires(sp, settings, pipeline):
    words = random.Random(1)
    async with sp.run("case", customer="c-1") as run:
        run.state["messages"] = []
        for _ in range(500):
            run.state["messages"].append(words.randbytes(250).hex())
            await run.checkpoint("step_completed")
        keys = await redis_keys(settings)
    keys |= await redis_keys(settings)
    assert sorted(key.rpartition(b":")[2] for key in keys) == [b"hot", b"lease", b"used"]
    assert all(milliseconds > 0 for milliseconds in keys.values())
    assert len({key.split(b"}")[0] for key in keys}) == 1, "a run's keys share a hash slot"

    sizes = [len(each.value) for each in await messages_of(settings, Topic.CHECKPOINTS)]
    assert sum(sizes) < 5 * 500 * 500, "a copy at each turn would be 250 times the messages"
    assert sum(sizes[sizes.index(max(sizes)) :]) < 2.2 * 500 * 500
    await wipe_redis(settings)
    async with sp.run("case") as resumed:
        assert resumed.state == run.state


async def test_a_client_must_be_connected(settings):
    with pytest.raises(ConfigError, match="async with sp"):
        await client(settings).status("case")


@pytest.mark.parametrize("told_inside", [True, False])
async def test_a_lost_run_is_reported_once_by_the_end_of_its_block(sp, settings, told_inside):
    with contextlib.nullcontext() if told_inside else pytest.raises(LeaseLost):
        async with sp.run("case") as run:
            hot, lease = sp._connected().backend.hot, run._opened._writer._lease
            await hot.release(lease)
            async with client(settings) as other, other.run("case", wait=0):
                hot._renewer.add(lease)  # It thaws, and its next renewal finds out.
                await until(lambda: run._opened.is_lost)
            run.state["unsaved"] = True
            if told_inside:
                with pytest.raises(LeaseLost):
                    await run.checkpoint("step_completed")
    assert await sp.state("case") == {}


async def test_a_lease_whose_reply_was_lost_is_not_taken_for_anothers(sp, monkeypatch):
    wire = sp._connected().backend.hot._wire
    call_once = wire.call_once

    async def lose_one_reply(command, **options):
        reply = await call_once(command, **options)
        if any(str(each).endswith(":lease") for each in command):
            monkeypatch.undo()
            lost.append(reply)
            raise Unavailable
        return reply

    lost = []
    monkeypatch.setattr(wire, "call_once", lose_one_reply)
    async with sp.run("case", new=True, wait=0) as run:
        assert (run.resumed, len(lost)) == (False, 1)


async def test_a_state_given_to_start_from_is_saved_even_if_nothing_changes_it(sp):
    async with sp.run("case", state=Case(notes=["given"])):
        pass
    async with sp.run("case", state=Case) as run:
        assert run.state.notes == ["given"]


async def test_a_read_does_not_trust_the_end_that_a_new_leader_gives_with_a_page(sp, monkeypatch):
    async with sp.run("case") as run:
        run.state["turn"] = 1

    async def behind(topic, partition, offset, key):
        monkeypatch.undo()
        return Page([], offset, end=offset)

    monkeypatch.setattr(sp._connected().backend.log, "read", behind)
    assert await sp.state("case") == {"turn": 1}


async def test_a_default_that_is_made_afresh_is_saved_though_nothing_changed_it(world):
    class Ticket(BaseModel):
        reference: uuid.UUID = Field(default_factory=uuid.uuid4)

    class Chat(BaseModel):
        messages: list[str] = Field(default_factory=list)

    for model, saves in ((Ticket, True), (Chat, False)):
        async with world.sp.run(model.__name__, state=model) as first:
            pass
        async with world.sp.run(model.__name__, state=model) as second:
            assert (second.state, second.resumed) == (first.state, saves)


async def test_signals_that_outweigh_a_record_do_not_block_the_first_boundary(world):
    async with world.sp.run("case"):
        for digit in "123":
            await world.sp.signal("case", "upload", digit * 3_000_000)
    await world.crash("redis")
    async with world.sp.run("case") as run:
        run.state["verified"] = True
        await run.checkpoint("account_verified")
    await world.crash("redis")
    async with world.sp.run("case") as run:
        assert run.state == {"verified": True}
        assert (await run.wait_for("upload")).value[0] == "1"
