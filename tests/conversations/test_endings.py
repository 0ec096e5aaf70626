"""Promises 12 and 13: every conversation ends, and a late turn costs what an early one does."""

import asyncio

import pytest

from safepoint import Evidence, RunErased
from safepoint.core.conversation.ids import work_hint
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from tests.conversations.desk import said


@pytest.fixture
def support(world):
    @world.sp.conversation("support", idle=600)
    async def support(turn):
        if turn.message == "bye":
            await turn.finish("solved")
        recent = [[each.outcome, each.summary] for each in (await turn.context()).recent]
        return [turn.message, turn.number, recent]

    return support


@pytest.mark.parametrize("customer", ["c-1", None])
async def test_an_idle_run_ends_with_its_summary_and_is_the_next_ones_context(world, chat, support, customer):
    support.summary(lambda turn: f"{len(turn.transcript)} entries")
    first = await chat.say("hello", customer=customer)
    await world.advance(599)
    assert await world.sp.status(first.run) == "working"
    await world.advance(2)
    shown = await world.sp.show(first.run)
    assert (shown.status, shown.outcome) == ("completed", "idle")
    second = await chat.say("again", customer=customer)
    assert (second.run != first.run, second.value) == (True, ["again", 1, [["idle", "2 entries"]]])


async def test_whoever_uses_the_id_next_learns_nothing_of_a_verified_customer(world, chat, support):
    await chat.say("bye", customer="c-1")
    assert (await chat.say("who was that?")).value[2] == []


async def test_a_summary_that_fails_does_not_keep_the_run_open(world, chat, support):
    support.summary(lambda turn: 1 / 0)
    run = (await chat.say("hello")).run
    await world.advance(601)
    assert await world.sp.status(run) == "completed"


async def test_a_message_during_the_summary_keeps_the_run(world, chat, support):
    summarizing, go_on = asyncio.Event(), asyncio.Event()

    @support.summary
    async def summary(turn):
        summarizing.set()
        await go_on.wait()

    run = (await chat.say("hello")).run
    await world.advance(601)
    await summarizing.wait()
    await chat.say("still here", message_id="a", wait=0)
    go_on.set()
    assert (await chat.say("still here", message_id="a")).run == run


async def test_message_ids_are_remembered_across_runs_for_two_weeks(world, chat, support):
    first = await chat.say("bye", message_id="old")
    assert await world.sp.result(first.run) == "solved"
    for _ in range(40):
        await chat.say("bye")
    await world.advance(13 * 24 * 3600)
    runs = len(await world.sp.runs())
    assert await chat.say("bye", message_id="old", sp=await world.client()) == first
    assert len(await world.sp.runs()) == runs
    await world.advance(2 * 24 * 3600)
    assert (await chat.say("bye", message_id="old")).run.endswith("-42")


@pytest.mark.parametrize("dies", [False, True])
async def test_messages_that_wait_behind_a_finish_are_answered_by_the_next_run(world, chat, dies):
    go_on, heard = asyncio.Event(), []

    @world.sp.conversation("support")
    async def support(turn):
        await go_on.wait()
        if turn.message.startswith("bye"):
            await turn.finish()
        heard.append((turn.message, turn.run[-1], turn.customer))
        return turn.message

    other = await world.client()
    await chat.say("bye", wait=0)
    await chat.say("bye again", wait=0, customer="c-1")
    waiting = chat.start("one more", sp=other, message_id="x")
    await world.settle()
    if dies:
        process = world._clients[world.sp]
        world._servers.kafka.on_append.append(lambda message: b'"kind":"end"' in message.value and process.kill())
    go_on.set()
    for _ in range(3):
        await world.advance(5)
    assert heard == [("bye", "1", "c-1"), ("bye again", "2", "c-1"), ("one more", "3", None)]
    assert ((await waiting).value, said(await other.transcript((await waiting).run))[0]) == (
        "one more",
        ("user", "one more"),
    )
    assert await chat.say("one more", sp=other, message_id="x") == await waiting
    assert [each.wakes_at is None for each in await other.runs()] == [False, True, True]


async def test_the_transcript_keeps_what_was_heard_of_a_reply_that_had_ended(world, chat):
    @world.sp.conversation("support")
    async def support(turn):
        turn.emit("Your balance ")
        if turn.message == "slow":
            await turn.emit("is")
            await asyncio.Event().wait()
        return "Your balance is 5."

    reply = await chat.say("balance?", message_id="a")
    await chat.interrupt(4)
    slow = chat.start("slow")
    await world.settle()
    await chat.interrupt(14)
    assert (await slow).status == "interrupted"
    assert [text for _, text in said(await world.sp.transcript(reply.run))] == [
        "balance?",
        "Your",
        "slow",
        "Your balance i",
    ]
    assert await chat.say("balance?", message_id="a") == reply


async def test_a_cancel_stops_the_turn_and_the_next_message_starts_a_run(world, chat):
    @world.sp.conversation("support")
    async def support(turn):
        if turn.message == "hang":
            await asyncio.Event().wait()
        return turn.number

    run = (await chat.say("hello")).run
    hanging = chat.start("hang")
    await world.settle()
    await world.sp.cancel(run)
    await world.advance(2)
    assert ((await hanging).status, (await chat.say("hello")).value) == ("interrupted", 1)


async def test_an_erased_conversation_is_gone_from_every_process(world, chat, support):
    run = (await chat.say("my card is 4111", message_id="a", customer="c-1")).run
    await world.sp.erase("c-1")
    with pytest.raises(RunErased):
        await world.sp.transcript(run)
    after = await chat.say("hello")
    assert (after.run != run, after.value) == (True, ["hello", 1, []])


async def test_a_closed_turn_leaves_nothing_in_the_journal_the_head_or_the_hot_copy(world, chat, bank):
    refund = world.sp.tool(bank.refund)

    async def model(transcript):
        return len(transcript)

    @world.sp.conversation("support")
    async def support(turn):
        await turn.call(model, turn.transcript)
        await refund("A1", turn.message)
        await turn.claim("amount", turn.message, confidence=0.99, evidence=[Evidence(source="transcript")])
        await turn.checkpoint("intent_confirmed")
        return turn.facts["amount"]

    def sizes():
        ((hot_copy, _),) = world._servers.redis.hot_copies.items.values()
        log = [found for (topic, _), found in world._servers.kafka.messages.items() if topic is Topic.CHECKPOINTS]
        return len(hot_copy), sum(len(each.value) for found in log for each in found)

    measured = []
    for number in range(100, 220):
        assert (await chat.say(number)).value == number
        measured.append(sizes())
    assert measured[-1][0] < 1.05 * measured[20][0]
    assert measured[-1][1] - measured[-21][1] < 1.1 * (measured[40][1] - measured[20][1])


async def test_another_customers_message_waits_for_a_run_that_is_finishing(world, chat, support):
    summarised = asyncio.Event()

    @support.summary
    async def summary(turn):
        await summarised.wait()

    first = await chat.say("bye", customer="c-1")
    second = chat.start("hello", customer="c-2")
    await world.settle()
    summarised.set()
    assert (await second).run != first.run


@pytest.mark.parametrize("ending", ["idle", "left"])
async def test_a_run_does_not_end_before_it_has_the_messages_that_it_is_owed(world, chat, support, ending):
    await world.stop("worker")
    other, process = await world.client(), world._clients[world.sp]
    world._servers.kafka.on_append.append(
        lambda message: b'"kind":"conversation"' in message.value and b'-2"' in message.value and process.kill()
    )
    await world.stop("redis")  # So that both messages are in the log before the first is answered.
    await chat.say("bye", sp=other, wait=0)
    first = (await chat.say("one more", sp=other, wait=0)).run
    await world.start("redis")
    await world.advance(601 if ending == "idle" else 5)
    if ending == "left":
        await other.end_conversation("support", chat.id)

    # A host that starts now hears of the second run first.
    await world.stop("postgres")
    await world.crash()
    await world.settle()
    await other._setup.connected().hints.send(work_hint(RunRef("default", second := f"{first[:-1]}2")))
    await world.settle()
    await world.start("postgres")
    await world.advance(5)
    assert said(await other.transcript(second))[0] == ("user", "one more")
    assert (await other.status(second) == "completed") is (ending == "left")
