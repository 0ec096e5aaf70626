import pytest

from safepoint import RunErased, Unavailable
from tests.privacy.common import CARD, stored
from tests.retention.common import DAY, objects
from tests.support.desk import Desk

ASKED = {"refund": 5, "order": CARD}


@pytest.fixture
def desk(world):
    return Desk(world.sp)


async def test_an_archived_run_still_answers_and_a_purged_one_leaves_the_conversation_usable(
    world, desk, operator, folder
):
    reply = await desk.say(ASKED)
    transcript, sweeper = await world.sp.transcript(reply.run), await operator(archive_after_days=1, purge_after_days=3)
    await world.advance(3600)
    await world.advance(2 * DAY)
    assert (await sweeper.apply_retention()).archived == 1
    assert len(objects(folder)) == 1 and "refunded" not in stored(world)
    fresh = await world.client()
    assert await desk.say(ASKED, sp=fresh, message_id="m1") == reply
    assert (await fresh.transcript(reply.run), await fresh.verify(reply.run) > 0) == (transcript, True)

    await world.advance(2 * DAY)
    assert ((await sweeper.apply_retention()).purged, objects(folder)) == (1, [])
    for sp in (await world.client(), fresh, world.sp):
        with pytest.raises(RunErased, match="purged"):
            await desk.say(ASKED, sp=sp, message_id="m1")
        answered = await desk.say("Hello", sp=sp)
        assert (answered.value, answered.run[-2:]) == ("You said Hello", "-2")
    assert desk.bank.paid == [5]


async def test_a_run_is_kept_until_its_messages_are_forwarded(world, desk, operator, monkeypatch):
    async def cut_off(*_):
        raise Unavailable("Kafka is down.")

    sweeper = await operator(purge_after_days=0)
    with monkeypatch.context() as patch:
        patch.setattr("safepoint.sdk.conversation.owners.forward_messages", cut_off)
        desk.may_finish.clear()
        for message in ("bye", ASKED):
            run = (await desk.say(message, wait=0)).run
        desk.may_finish.set()
        await world.advance(1)
        (counts,) = (await sweeper.apply_retention()).counts
        assert (await world.sp.status(run), counts.purged, counts.waiting) == ("completed", 0, 1)
    await world.advance(1)
    assert (desk.bank.paid, (await sweeper.apply_retention()).purged) == ([5], 1)
