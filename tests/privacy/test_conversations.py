"""Erasure, holds, deletion and encryption of conversations."""

import asyncio

import pytest

from safepoint import OnHold, RunErased
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.view import data_of
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.hosting import Hosting
from tests.conversations.desk import decide
from tests.privacy.common import (
    CARD,
    PHONE,
    assert_gone,
    key,
    messages,
    redis_holding,
    stored,
    tables_holding,
    topics_holding,
    with_keys,
)
from tests.support.desk import Desk
from tests.support.pipeline import client, consumers
from tests.support.stores import trim_log, wipe_redis
from tests.support.waiting import until
from tests.workers.hosting import command


@pytest.fixture
def desk(world):
    return Desk(world.sp, PHONE)


async def assert_nothing_left(world):
    await assert_gone(world)
    assert PHONE not in stored(world)
    assert (await world.sp.runs(), world._servers.redis.hot_copies.items) == ([], {})


@pytest.mark.parametrize(("message", "customer"), [("It is me", "mira"), ({"identify": "mira"}, None)])
async def test_a_customer_who_was_named_late_is_held_and_erased(world, desk, message, customer):
    run = (await desk.say({"refund": 500, "order": CARD})).run
    await desk.say(message, customer=customer)
    await world.sp.place_hold(customer="mira")
    for remove in (world.sp.erase("mira"), world.sp.delete(run)):
        with pytest.raises(OnHold):
            await remove
    await world.sp.lift_hold(customer="mira")
    record = messages(world, Topic.CHECKPOINTS)[1]
    await world.sp._connected().backend.log.append(Topic.CHECKPOINTS, record.key, record.value[:-5])
    await world.settle()
    assert CARD in stored(world)
    receipt = await world.sp.erase("mira")
    assert (receipt.runs, receipt.dead_letters) == (1, 1)
    await assert_nothing_left(world)
    assert await read_dead_letters(world.sp._connected().backend) == []
    with pytest.raises(RunErased):
        await world.sp.transcript(run)
    assert len(await world.sp.transcript((await desk.say("Hello again")).run)) == 2


async def test_a_run_is_erased_in_the_middle_of_a_tool(world, desk):
    desk.bank.answers.clear()
    sent = [desk.start({"refund": amount, "order": CARD}, customer="mira") for amount in (5, 6)]
    await desk.bank.reached.wait()
    await world.settle()
    await (await world.client()).erase("mira")
    desk.bank.answers.set()
    await world.advance(5)
    assert [type(each) for each in await asyncio.gather(*sent, return_exceptions=True)] == [RunErased] * 2
    await assert_nothing_left(world)
    assert desk.bank.paid == [5]


async def test_messages_that_were_forwarded_twice_are_erased(world, desk):
    desk.may_finish.clear()
    sent = [desk.start("bye", customer="mira"), desk.start("bye"), desk.start(CARD)]
    await world.settle()
    desk.may_finish.set()
    assert len({each.run for each in await asyncio.gather(*sent)}) == 3
    assert (await world.sp.erase("mira")).runs == 3
    await assert_nothing_left(world)


async def test_a_forwarder_that_stalls_through_an_erasure_brings_nothing_back(world, desk, monkeypatch):
    follow, stalled, resume = Follower.follow, asyncio.Event(), asyncio.Event()

    async def stall(follower, through=None):
        if follower.number == 2:
            stalled.set()
            await resume.wait()
        await follow(follower, through)

    monkeypatch.setattr(Follower, "follow", stall)
    monkeypatch.setattr(Hosting, "has_room", False)  # So nothing else reads the erased run meanwhile.
    desk.may_finish.clear()
    await desk.say("bye", customer="mira", wait=0)
    await desk.say(CARD, wait=0)
    desk.may_finish.set()
    await stalled.wait()
    await (await world.client()).erase("mira")
    await world.advance(1)
    resume.set()
    await assert_nothing_left(world)


async def test_a_run_that_took_an_unseen_outcome_over_is_erased_with_its_customer(world, desk):
    run = (await desk.say({"refund": 5, "order": CARD, "then": "raise"}, customer="mira")).run
    await world.sp.cancel(run)
    await desk.say("Did it go through?")
    assert (await world.sp.erase("mira")).runs == 2
    await assert_nothing_left(world)


async def test_another_callers_run_has_nothing_of_the_erased_customers_messages(world, desk):
    for message in (CARD, "bye"):
        await desk.say(message, customer="mira")
    await world.settle()
    run = (await desk.say("Hello", customer="noor")).run
    assert (await world.sp.erase("mira")).runs == 1
    await assert_gone(world)
    first = (await world.sp._read(run, None, EVERYTHING)).entries[0].record
    assert {type(each) for known in data_of(first)["remembered"].values() for each in known} == {int}


@pytest.mark.parametrize("free_id", [False, True])
async def test_a_deleted_run_repeats_its_actions_only_if_its_id_was_freed(world, desk, free_id):
    first = await desk.say({"refund": 1})
    await desk.say("bye")
    deleted = (await desk.say({"refund": 2})).run
    await (await world.client()).delete(deleted, free_id=free_id)
    for sp in (await world.client(), world.sp):
        assert await desk.say({"refund": 1}, sp=sp, message_id="m1") == first
        if free_id:
            assert (await desk.say({"refund": 2}, sp=sp, message_id="m3")).run.endswith("-3")
        else:
            with pytest.raises(RunErased):
                await desk.say({"refund": 2}, sp=sp, message_id="m3")
        assert (await desk.say("Hello", sp=sp)).run.endswith("-3")
    assert desk.bank.paid == [1, 2, 2][: 2 + free_id]


async def test_nothing_is_readable_under_a_key_and_the_key_can_be_replaced(settings):
    first, both, second = (with_keys(settings, *keys) for keys in ([key("a")], [key("b"), key("a")], [key("b")]))
    patient, asked = {"lease_seconds": 30, "timeout_seconds": 20}, {"refund": 500, "order": CARD}
    async with consumers(settings, "persister"):
        async with client(first, **patient) as sp:
            desk = Desk(sp, PHONE)
            await desk.say("bye", message_id=PHONE)
            await desk.say(CARD, wait=0)
            reply = await desk.say(asked, message_id="asked")
            await desk.interrupt(CARD)
            transcript = await sp.transcript(reply.run)
            await sp._connected().require_all_persisted(60)
        for text in (CARD, PHONE):
            for holding in (topics_holding, tables_holding, redis_holding):
                assert await holding(settings, text) == set()
        assert (await command(both, "keys", "reencrypt", "--json")).json()["reencrypted"] > 0
        await asyncio.gather(wipe_redis(settings), trim_log(settings, Topic.CHECKPOINTS))
        async with client(second, **patient) as sp:
            desk = Desk(sp, PHONE)
            assert await desk.say(asked, message_id="asked") == reply
            assert await sp.transcript(reply.run) == transcript
            await decide(sp)
            await until(lambda: desk.bank.paid == [500])
            assert await sp.verify(reply.run)


async def test_an_erasure_leaves_nothing_in_postgres_or_redis(settings, sp, pipeline):
    await Desk(sp, PHONE).say({"identify": "mira", "refund": 500, "order": CARD})
    await sp._connected().require_all_persisted(60)
    assert any(name.endswith(b":chunks") for name in await redis_holding(settings, CARD))
    await sp.erase("mira")
    for text in (CARD, PHONE, "mira"):
        assert await tables_holding(settings, text) == await redis_holding(settings, text) == set()
