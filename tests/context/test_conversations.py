"""What a conversation's turns know of the customer, and how a contact's end reaches the conversation."""

import json

import pytest

from safepoint import InvalidArgument, Unavailable
from safepoint.common.dead_letters import waiting_dead_letters
from safepoint.core.ports import HEAD_ONLY, Topic
from safepoint.pipeline.hydrator import handler
from tests.conversations.desk import Chat
from tests.support.waiting import until


@pytest.fixture
def chat(world):
    @world.sp.conversation("support", idle=3600)
    async def support(turn):
        if turn.message == "it is mira":
            await turn.identify("mira")
            await world.sp._connected().persisted(Topic.CHECKPOINTS)
        if turn.message == "bye":
            await turn.finish(summary="Sent a card")
        return (await turn.context()).model_dump(mode="json")

    @support.summary
    def summary(turn):
        return "Explained the fee" if turn.transcript[0]["content"] == "fee?" else None

    return Chat(world.sp, "call")


async def outcomes(world):
    await world.settle()
    runs = sorted(await world.sp.runs(), key=lambda run: run.id)
    return [(await world.sp._read(run.id, None, HEAD_ONLY)).head.outcome for run in runs]


@pytest.mark.parametrize(("message", "customer"), [("hello", "mira"), ("it is mira", None)])
async def test_a_first_turn_gets_the_staged_context_and_leaves_it_staged(world, ring, chat, message, customer):
    await ring()
    for _ in range(2):
        context = (await chat.say(message, customer=customer)).value
        assert (context["staged"], context["profile"], context["session"]) == (True, {"account_status": "active"}, None)
        await world.settle()


async def test_recent_has_every_outcome_and_none_hides_or_poses_as_a_resolution(world, chat):
    sp = world.sp

    async def context():
        await world.settle()
        await sp.contacts.send("look", customer="mira")
        found = await sp.contacts.context("look", wait=5)
        return [(each.outcome, each.summary, each.result) for each in found.recent], found.profile["last_resolution"]

    await chat.say("bye", customer="mira")
    await chat.say("hello", customer="mira")
    await world.advance(3601)
    async with sp.run("failed", customer="mira") as run:
        await run.fail("The bank is down")
    await world.advance(1)
    await sp.cancel((await chat.say("hello", customer="mira")).run, reason="A test")
    assert await context() == ([(each, None, None) for each in ("canceled", "failed", "idle")], "Sent a card")

    await chat.say("fee?", customer="mira")
    await world.advance(3601)
    assert (await context())[1] == "Explained the fee"


async def test_a_failed_run_that_is_retried_counts_as_it_ends_at_last(world, ring):
    sp, resumes = world.sp, []

    @sp.agent("orders")
    async def orders(run, _):
        if not resumes:
            await run.fail("The bank is down")
        return (await run.wait_for("go")).value

    async def recent():
        await ring(customer="mira")
        return [(each.outcome, each.result) for each in (await sp.contacts.context("call")).recent]

    await sp.start("orders", "order", customer="mira")
    await world.advance(1)
    assert await recent() == [("failed", None)]
    resumes.append(await sp.retry("order"))
    await world.advance(1)
    assert await recent() == []
    await sp.signal("order", "go", 7)
    await world.advance(1)
    assert await recent() == [("completed", 7)]


async def test_the_last_run_is_recent_before_redis_or_postgres_knows_of_its_end(world, ring, chat, monkeypatch):
    async def late(changes):
        """The next turn gets in first."""

    first = await chat.say("hello", customer="mira")
    await world.settle()
    await ring(customer="mira")
    await world.stop("persister")
    monkeypatch.setattr(world.sp._connected().backend.hot.contexts, "invalidate", late)
    assert (await world.sp.contacts.context("call")).session.id == first.run
    await chat.say("bye")
    await world.settle()
    context = (await chat.say("bye", customer="mira")).value
    assert ([each["id"] for each in context["recent"]], context["session"]) == ([first.run], None)
    assert context["profile"]["last_resolution"] == "Sent a card"
    await world.settle()
    assert (await chat.say("hello", customer="sam")).value["recent"] == []


async def test_a_contacts_end_ends_its_conversation_however_late(world, chat):
    await chat.say("bye")
    await chat.say("hello")
    await world.stop("hydrator")
    await world.sp.contacts.end("other", conversation="support", conversation_id="call")
    await world.sp.contacts.end("unknown", conversation="support")
    await world.advance(600)
    await world.start("hydrator")
    assert await outcomes(world) == ["completed", "left"]


async def test_a_late_or_repeated_end_spares_later_messages_and_runs(world, chat):
    await chat.say("hello")
    await world.advance(1)
    hung_up = world.now
    await world.advance(1)
    await chat.say("I am back")
    await world.sp.contacts.end("call", conversation="support", at=hung_up)
    assert await outcomes(world) == [None]

    hung_up = world.now
    await world.sp.contacts.end("call", conversation="support", at=hung_up)
    assert await outcomes(world) == ["left"]
    await chat.say("another matter")
    await world.sp.contacts.end("call", conversation="support", at=hung_up)
    assert await outcomes(world) == ["left", None]


async def test_an_end_on_kafka_needs_a_conversation_and_a_time(world, chat):
    backend = world.sp._connected().backend
    await chat.say("hello")
    await world.advance(1)

    async def publish(data, **more):
        attributes = {"specversion": "1.0", "id": "1", "source": "/pbx", "type": "safepoint.contact.ended"} | more
        headers = [(f"ce_{name}", value.encode()) for name, value in attributes.items()]
        await backend.log.append(Topic.CONTACTS, None, json.dumps({"contact_id": "call"} | data).encode(), headers)

    await publish({})
    await publish({"conversation": "support"})
    assert await outcomes(world) == [None]
    assert [each.cause.partition(":")[0] for each in await waiting_dead_letters(backend)] == ["no_time"]
    await publish({"conversation": "support"}, time=world.now.isoformat())
    assert await outcomes(world) == ["left"]
    with pytest.raises(InvalidArgument, match="conversation's name"):
        await world.sp.contacts.end("call", conversation="two words")


async def test_an_end_that_cannot_be_written_holds_up_no_staging(world, ring, monkeypatch):
    async def denied(*_):
        raise Unavailable("Kafka denied this user a request.")

    monkeypatch.setattr(handler, "record_departure", denied)
    await world.sp.contacts.end("call", conversation="support")
    await ring()
    assert (await world.sp.contacts.context("call")).staged
    (letter,) = await waiting_dead_letters(world.sp._connected().backend)
    assert letter.cause == "not_ended: Kafka denied this user a request."


async def test_on_real_servers_a_call_that_has_ended_is_recent(sp, pipeline):
    @sp.conversation("support")
    async def support(turn):
        return "Hello"

    async def recent():
        await sp.contacts.send("next", customer="mira")
        return (await sp.contacts.context("next", wait=10)).recent

    reply = await Chat(sp, "call").say("hello", customer="mira")
    await sp.contacts.end("call", conversation="support")
    assert [(each.id, each.outcome) for each in await until(recent)] == [(reply.run, "left")]
