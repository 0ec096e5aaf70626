"""Erasure, deletion and holds, in memory, where every order of events can be staged."""

import asyncio
import itertools

import pytest

from safepoint import InvalidArgument, LeaseLost, OnHold, RunErased, RunNotFound, Unavailable
from safepoint.common.dead_letters import read_dead_letters
from safepoint.common.new_records import new_record
from safepoint.core.customers.profiles import customer_key, seal_profile
from safepoint.core.log.record_types import Submitted
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from safepoint.testing import World
from tests.privacy.common import CARD, PHONE, assert_gone, messages, never_called, order, replay, serve, stored

OTHER_CARD = "5500000011112222"


async def test_all_of_one_customer_goes_and_nothing_of_another(world):
    sp = world.sp
    await serve(sp, "mira")
    other = await world.client(tenant="other")
    await other.profiles.put("mira", card=OTHER_CARD)
    async with sp.run("kept", customer="noor") as run:
        run.state["card"] = OTHER_CARD

    planned = await sp.erase("mira", dry_run=True)
    assert CARD in stored(world)
    receipt = await sp.erase("mira")
    assert (planned.id, planned.runs, planned.forks, planned.profiles) == (None, 2, 1, 1)
    assert (receipt.dry_run, receipt.runs, receipt.forks, receipt.profiles) == (False, 2, 1, 1)
    assert "mira" not in receipt.model_dump_json()
    assert CARD not in stored(world)
    assert await sp.reviews.list() == []
    assert await sp.state("kept") == {"card": OTHER_CARD}
    async with other.run(customer="mira") as run:
        assert (await run.context()).profile == {"card": OTHER_CARD}
    for call in (
        sp.status,
        sp.history,
        sp.fork,
        sp.cancel,
        lambda run: sp.signal(run, "s"),
        lambda run: sp.start("a", run),
    ):
        with pytest.raises(RunErased, match="Use another id"):
            await call("mira-open")
    with pytest.raises(RunErased):
        async with sp.run("mira-done"):
            pass
    assert (await sp.erase("mira")).runs == 0


async def test_a_fork_made_before_the_caller_was_known_goes_too(world):
    sp = world.sp
    async with sp.run("call") as run:
        run.state["card"] = CARD
        await run.checkpoint("intent_confirmed")
        await sp.fork(await sp.fork("call"))
        await run.identify("mira")
    assert (await sp.erase("mira")).forks == 2
    await assert_gone(world)


@pytest.mark.parametrize("redis_is_wiped", [False, True])
async def test_a_live_writer_starts_no_further_effect(world, redis_is_wiped):
    operator = await world.client()
    with pytest.raises(RunErased):
        async with world.sp.run("case", customer="mira") as run:
            await run.effect("first", order, CARD)
            await operator.erase("mira")
            if redis_is_wiped:
                await world.crash("redis")
            run.state["card"] = CARD
            await run.effect("second", never_called, CARD)
    await assert_gone(world)


async def test_a_hosted_agent_is_stopped_and_never_adopted_again(world):
    calls = []

    @world.sp.agent("waiter")
    async def waiter(run, card):
        calls.append(card)
        await asyncio.Event().wait()

    await world.sp.start("waiter", "case", CARD, customer="mira")
    await world.settle()
    await world.sp.erase("mira")
    await world.advance(120)
    assert calls == [CARD]
    await assert_gone(world)


async def test_late_writes_and_a_replay_of_the_topics_bring_nothing_back(world):
    sp, backend = world.sp, world.sp._connected().backend
    await serve(sp, "mira")
    earlier = {topic: messages(world, topic) for topic in (Topic.CHECKPOINTS, Topic.PROFILES, Topic.CLAIMS)}
    late_ref = RunRef("default", "late")
    late_run = new_record(backend, late_ref, Submitted(input=CARD, customer="mira", agent="a"))
    late_profile = seal_profile(backend.keys, "default", "mira", backend.now(), [PHONE], {"card": CARD})
    await sp.erase("mira")

    await backend.log.append(Topic.CHECKPOINTS, late_ref.key.encode(), late_run.raw)
    await backend.log.append(Topic.PROFILES, customer_key("default", "mira").encode(), late_profile)
    for topic, some in earlier.items():
        await replay(world, topic, some)
    await assert_gone(world)


async def test_a_restored_postgres_erases_again(world):
    empty = world._servers.postgres.tables.snapshot()
    await serve(world.sp, "mira")
    await world.settle()
    full = world._servers.postgres.tables.snapshot()
    await world.sp.erase("mira")
    for snapshot in (full, empty):
        await world.stop("persister")
        world._servers.postgres.tables = snapshot
        with pytest.raises(RunErased):
            await world.sp.state("mira-open")
        await world.start("persister")
        await world.advance(2)
        await assert_gone(world)


async def test_a_customer_may_come_back_afterwards(world):
    await serve(world.sp, "mira")
    await world.sp.erase("mira")
    await world.advance(1)
    await world.sp.profiles.put("mira", card=OTHER_CARD)
    async with world.sp.run("again", customer="mira") as run:
        await world.settle()
        context = await run.context()
    assert (context.profile, context.recent, context.session) == ({"card": OTHER_CARD}, [], None)
    assert await world.sp.status("again") == "working"


async def test_it_can_be_killed_after_any_write_and_run_again():
    for writes in itertools.count():
        async with World() as world:
            await serve(world.sp, "mira")
            dying = await world.client()
            log, left = dying._connected().backend.log, iter(range(writes))

            async def append(*arguments, append=log.append, left=left):
                offset = await append(*arguments)
                if next(left, None) is None:
                    raise Unavailable("killed")
                return offset

            log.append = append
            try:
                await dying.erase("mira")
            except Unavailable:
                await world.sp.erase("mira")
                await assert_gone(world)
            else:
                assert writes >= 4
                return


async def test_it_waits_for_the_persister_and_says_so(world):
    await world.stop("persister")
    async with world.sp.run("case", customer="mira"):
        pass
    with pytest.raises(Unavailable, match="Check the persister"):
        await world.sp.erase("mira", wait=0.05)


async def test_only_the_customers_dead_letters_go(world):
    await serve(world.sp, "mira")
    backend = world.sp._connected().backend
    theirs = [b'{"customer": "mira"', b'{"run":"mira-open",', f"from {PHONE}".encode()]
    others = [b'{"customer": "mirabel"', b'{"tenant":"other","customer":"mira"', f"{PHONE}5".encode()]
    for value in theirs + others:
        await backend.log.append(Topic.CONTACTS, b"k", value)
    await backend.log.append(Topic.CHECKPOINTS, RunRef("default", "mira-done").key.encode(), b"broken")
    await world.settle()
    assert (await world.sp.erase("mira")).dead_letters == 4
    assert [each.value for each in await read_dead_letters(backend)] == others


@pytest.mark.parametrize("target", [{"customer": "mira"}, {"run": "mira-done"}])
async def test_a_hold_forbids_every_removal_until_it_is_lifted(world, target):
    sp = world.sp
    await serve(sp, "mira")
    await sp.place_hold(**target)
    for removal in (sp.erase("mira"), sp.delete("mira-done")):
        with pytest.raises(OnHold):
            await removal
    assert len(await sp.runs()) == 3
    await sp.lift_hold(**target)
    await sp.erase("mira")
    await assert_gone(world)


async def test_a_deleted_id_is_refused_so_a_retried_request_does_not_pay_again(world):
    sp = world.sp
    await serve(sp, "mira")
    for run_id in ("mira-done", "mira-done", "mira-open"):
        await sp.delete(run_id)
        with pytest.raises(RunErased, match="deleted"):
            async with sp.run(run_id) as run:
                await run.effect("order", never_called, CARD)
        with pytest.raises(RunErased):
            await sp.start("agent", run_id)
    with pytest.raises(InvalidArgument, match="free_id"):
        await sp.delete("mira-done", free_id="no")


async def test_a_freed_id_starts_afresh_and_nothing_of_its_past_returns(world):
    sp, other, keys = world.sp, await world.client(), []

    async def note_key(idempotency_key):
        keys.append(idempotency_key)

    with pytest.raises((RunErased, LeaseLost)):
        async with sp.run("thread", customer="mira") as run:
            run.state["card"] = CARD
            await run.effect("send", note_key)
            await other.delete("thread", free_id=True)
            await run.checkpoint("account_verified")
    past = messages(world, Topic.CHECKPOINTS)
    await replay(world, Topic.CHECKPOINTS, past)
    with pytest.raises(RunNotFound):
        await sp.status("thread")

    async with sp.run("thread", customer="noor", new=True) as run:
        assert (run.resumed, run.state) == (False, {})
        run.state["fresh"] = True
        await run.effect("send", note_key)
    await replay(world, Topic.CHECKPOINTS, past)
    assert await sp.state("thread") == {"fresh": True}
    assert await sp.verify("thread") == len(await sp.history("thread", everything=True))
    assert len(set(keys)) == 2
    await assert_gone(world)


async def test_a_freed_id_can_be_started_or_forked_to(world):
    sp = world.sp

    @sp.agent("echo")
    async def echo(run, value):
        return value

    await sp.delete("never-was")
    for value in ("first", "second"):
        await sp.start("echo", "case", value)
        assert await sp.result("case") == value
        await sp.fork("case", new_id="copy")
        await sp.delete("copy", free_id=True)
        await sp.delete("case", free_id=True)


async def call_with_early_forks(sp):
    async with sp.run("call") as run:
        run.state["card"] = CARD
        await run.checkpoint("intent_confirmed")
        await sp.fork(await sp.fork("call", new_id="fork"), new_id="fork-of-fork")
        await run.identify("mira")


async def test_a_customers_hold_covers_a_fork_made_before_they_were_known(world):
    await call_with_early_forks(world.sp)
    await world.sp.place_hold(customer="mira")
    with pytest.raises(OnHold):
        await world.sp.delete("fork-of-fork")


async def test_a_fork_is_not_deleted_from_between_two_runs_whose_customer_may_yet_be_named(world):
    async with world.sp.run("call") as run:
        await run.checkpoint("intent_confirmed")
    await world.sp.fork(await world.sp.fork("call", new_id="fork"), new_id="fork-of-fork")
    with pytest.raises(InvalidArgument, match="Delete those first: 'fork-of-fork'"):
        await world.sp.delete("fork")


async def test_a_run_is_not_deleted_while_erasure_needs_it_to_find_a_fork(world):
    await call_with_early_forks(world.sp)
    for link, forks in {"call": "'fork-of-fork', 'fork'", "fork": "'fork-of-fork'"}.items():
        with pytest.raises(InvalidArgument, match=f"Delete those first: {forks}\\."):
            await world.sp.delete(link)
    for run_id in ("fork-of-fork", "fork", "call"):
        await world.sp.delete(run_id)
    await assert_gone(world)


async def test_a_deletion_sees_a_hold_that_a_restored_postgres_has_yet_to_store(world):
    await serve(world.sp, "mira")
    await world.settle()
    snapshot = world._servers.postgres.tables.snapshot()
    await world.sp.place_hold(customer="mira")
    await world.stop("persister")
    world._servers.postgres.tables = snapshot
    deleting = asyncio.create_task(world.sp.delete("mira-done"))
    await world.settle()
    await world.start("persister")
    with pytest.raises(OnHold):
        await deleting


async def test_a_malformed_profile_is_erased_though_there_are_dead_letters(world):
    log = world.sp._connected().backend.log
    profile = b'{"v":1,"tenant":"default","customer":"mira","at":1,"address_keys":[],"content":{"name":"Mira"}}'
    await log.append(Topic.PROFILES, customer_key("default", "mira").encode(), profile)
    await log.append(Topic.CONTACTS, b"key", b"broken")
    await world.settle()
    assert (await world.sp.erase("mira")).profiles == 1
