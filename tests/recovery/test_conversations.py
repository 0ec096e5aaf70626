"""Conversations after a gap in the log has been accepted."""

import pytest

from safepoint import InvalidArgument
from safepoint.core.ports import STORED_TOPICS
from tests.conversations.desk import Chat, decide
from tests.recovery.common import stored
from tests.recovery.runbook import Operator
from tests.recovery.test_losses import ACCEPT, ids, lose_kafka
from tests.support.desk import Desk
from tests.support.pipeline import client, consumers
from tests.support.stores import sql, trim_log, wipe_redis
from tests.support.waiting import until

PATIENT = {"lease_seconds": 30, "timeout_seconds": 20}


async def test_work_that_a_lost_log_may_have_done_goes_to_a_person(settings):
    async with client(settings, **PATIENT, host=False) as sp, client(settings, **PATIENT) as gateway:
        desk = Desk(sp, "resting")
        async with consumers(settings, "persister"):
            resting = (await desk.say("Hello")).run
            approving = (await Chat(sp, "approving").say({"refund": 500})).run
            waiting = (await Chat(gateway, "waiting").say({"refund": 5}, wait=0)).run
            await stored(sp)
        await decide(sp)
        await Chat(sp, "approving").say("Well?", message_id="m2")
        await Chat(sp, "waiting").say({"refund": 5})
        await desk.say({"refund": 6})
    lost_keys = {amount: key for key, amount in desk.bank.requests}
    assert lost_keys.keys() == {500, 5, 6}
    await lose_kafka(settings)
    await wipe_redis(settings)
    operator = Operator(settings)
    await operator.run("safepoint migrate --partitions 3")
    loss = await operator.json(f"{ACCEPT} --yes")
    assert (ids(loss["failed_runs"]), ids(loss["resumed_runs"])) == (sorted([approving, waiting]), [resting])

    async with client(settings, **PATIENT) as sp, consumers(settings, "persister"):
        desk = Desk(sp, "resting")
        assert (await Chat(sp, "waiting").say({"refund": 5})).status == "failed"
        await stored(sp)
        reviews = {each.run: await sp.reviews.show(each.id) for each in await sp.reviews.list(kind="handoff")}
        assert (reviews.keys(), await sp.reviews.list(kind="proposal")) == ({approving, waiting}, [])
        assert [each.excerpt for each in reviews[waiting].evidence] == ['{"refund":5}']
        await sp.reviews.hand_back(reviews[waiting].id, reviewer="desk-1")
        with pytest.raises(InvalidArgument, match="next message"):
            await sp.retry(waiting)
        for name in ("approving", "waiting"):
            assert (await Chat(sp, name).say("Hello", message_id="new")).run.endswith("-2")
        assert (await desk.say({"refund": 7}, message_id="new")).run == resting
    ((key, amount),) = desk.bank.requests
    assert amount == 7 and key != lost_keys[6]


async def test_a_conversation_whose_first_runs_are_gone_goes_on_in_its_latest(settings):
    async with client(settings, **PATIENT) as sp, consumers(settings, "persister"):
        desk = Desk(sp)
        for _ in range(2):
            await sp.result((await desk.say("bye")).run)
        await stored(sp)
        for topic in STORED_TOPICS:
            await trim_log(settings, topic)
        reply = await desk.say({"refund": 5})
    await sql(settings, f'DROP SCHEMA "{settings.namespace}" CASCADE')
    operator = Operator(settings)
    await operator.run("safepoint migrate")
    assert [each[-2:] for each in ids((await operator.json(f"{ACCEPT} --yes"))["lost_runs"])] == ["-1", "-2"]
    async with client(settings, **PATIENT) as sp, consumers(settings, "persister"):
        desk = Desk(sp)
        await until(sp.runs)
        assert (await desk.say({"refund": 5}, message_id="m3"), desk.bank.paid) == (reply, [])
