"""Nothing keeps a message waiting for ever, or puts it behind one that was sent after it."""

import asyncio
import contextvars

import pytest

from tests.conversations.desk import Chat


@pytest.fixture
def support(world):
    @world.sp.conversation("support", idle=600, attempts=2, timeout=300)
    async def support(turn):
        if turn.message == "hang":
            await asyncio.Event().wait()
        return turn.message

    return support


async def test_a_handler_that_hangs_fails_and_the_next_message_is_answered(world, chat, support):
    await chat.say("hang", message_id="a", wait=0)
    await chat.say("hello?", message_id="b", wait=0)
    await world.advance(599)
    assert (await chat.say("hang", message_id="a", wait=0)).status == "pending"
    await world.advance(3)
    hung = await chat.say("hang", message_id="a", wait=0)
    assert hung.status == "failed" and "`timeout`, 300 s" in hung.error
    assert (await chat.say("hello?", message_id="b", wait=0)).status == "answered"
    assert [each.kind for each in await world.sp.reviews.list()] == ["handoff"]


async def test_a_message_does_not_wait_for_the_summary_of_a_run_that_it_keeps_open(world, chat, support):
    summarizing = asyncio.Event()

    @support.summary
    async def summary(turn):
        summarizing.set()
        await asyncio.Event().wait()

    run = (await chat.say("hello")).run
    await world.advance(601)
    await summarizing.wait()
    reply = await chat.say("still here", wait=10)
    assert (reply.status, reply.run) == ("answered", run)


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, None])
async def test_a_run_ends_whatever_becomes_of_its_summary(world, chat, support, error):
    @support.summary
    async def summary(turn):
        if error:
            raise error
        await asyncio.Event().wait()

    run = (await chat.say("hello")).run
    await world.advance(601)
    await world.advance(61)
    assert await world.sp.status(run) == "completed"


async def test_one_processs_messages_keep_their_order_across_endings(world, chat):
    answered = []

    @world.sp.conversation("support")
    async def support(turn):
        answered.append(turn.message)
        await turn.finish()

    await asyncio.gather(*map(chat.say, range(25)))
    assert answered == list(range(25))


async def test_a_conversation_does_not_run_in_the_context_of_a_turn_that_sends_to_it(world):
    setting = contextvars.ContextVar("a framework's setting", default="unset")

    @world.sp.conversation("support")
    async def support(turn):
        return setting.get()

    @world.sp.conversation("triage")
    async def triage(turn):
        setting.set("the triage agent's")
        return (await Chat(world.sp).say("hello")).value

    assert (await world.sp.send("triage", "chat-1", "hello", message_id="m1")).value == "unset"
