"""Conversations while a server is down."""

import asyncio

import pytest

from safepoint import Unavailable
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Topic
from tests.conversations.desk import Chat, answers, said
from tests.conversations.web import Ledger, web_process, with_agent
from tests.outages.test_outage_table import eventually
from tests.support.pipeline import client, consumers
from tests.support.stores import sql, trim_log
from tests.support.waiting import until


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"timeout_seconds": 2})


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


async def age_the_log(settings):
    """Have every partition start past offset 0, as in any namespace that is older than the log's retention."""
    async with client(settings, timeout_seconds=20) as sp, consumers(settings, "persister"):
        for _ in range(16):
            async with sp.run() as run:
                await run.finish()
        await until(lambda: has_stored(settings, 16))
    await trim_log(settings, Topic.CHECKPOINTS)


async def has_stored(settings, ended_runs):
    return (await sql(settings, "SELECT count(ended_at) FROM runs"))[0][0] == ended_runs


async def test_without_postgres_conversations_go_on_in_any_process(stack, settings, ledger, down):
    async with with_agent(client(settings, timeout_seconds=20), ledger) as sp:
        await Chat(sp, "old").say("hello")
    await age_the_log(settings)
    async with web_process(settings, ledger) as web:
        assert await web.ask("a", "m1") == "a"
        async with down(stack.postgres), client(settings) as no_handler:
            chat = Chat(no_handler)
            assert await web.ask("b", "m2") == "a b"
            assert (await chat.say("c", message_id="m3")).value == "a b c"
            await web.stop_at("credit 40 stop-in-tool", "m4")
            await web.child.kill()

            async with with_agent(client(settings), ledger) as stranger:
                assert (await chat.say("d", message_id="m5")).value == "a b c credit d"
                assert (await chat.say("b", message_id="m2", sp=stranger)).value == "a b"
                last = await chat.say("bye", message_id="m6", sp=stranger)
                assert answers(await no_handler.transcript(last.run)) == ["applied"]
                assert (await chat.say("more", message_id="m7")).value == "more"  # In the next run.
                assert (await chat.say("bye", message_id="m8", sp=stranger)).value == "more bye"

                for chat_id in ("old", "new"):  # Only Postgres knows what either had before the log's start.
                    with pytest.raises(Unavailable, match="SAFEPOINT_POSTGRES_URL"):
                        await Chat(stranger, chat_id).say("again", message_id="m2")

    async with with_agent(client(settings, timeout_seconds=20), ledger) as sp, consumers(settings, "persister"):
        await until(lambda: has_stored(settings, 18), 60)
        assert len(said(await sp.transcript(last.run))) == 12
        assert await read_dead_letters(sp._connected().backend) == []
    assert len({key for key, _ in ledger.of("paid")}) == 1


async def test_without_postgres_a_conversation_begins_if_the_log_is_whole(stack, settings, ledger, down):
    async with with_agent(client(settings), ledger) as sp, down(stack.postgres):
        assert (await Chat(sp).say("refund 40")).value == "applied"


async def test_without_redis_the_turn_in_hand_ends_and_other_messages_wait_in_the_log(stack, settings, ledger, down):
    stopped, go = asyncio.Event(), asyncio.Event()

    async def stop(_):
        stopped.set()
        await go.wait()

    async with with_agent(client(settings), ledger, stop=stop) as sp, consumers(settings, "persister"):
        chat = Chat(sp)
        in_hand = chat.start("refund 40 stop-in-turn")
        await stopped.wait()
        async with down(stack.redis):
            go.set()
            assert (await in_hand).value == "applied"
            waiting = await Chat(sp, "chat-2").say("hello", wait=0)
            assert waiting.status == "pending"

        async def is_answered():
            return said(await sp.transcript(waiting.run)) == [("user", "hello"), ("assistant", "hello")]

        await until(is_answered)  # Nobody has sent it again.
        assert (await chat.say("hello")).value == "refund hello"
    assert len(ledger.of("paid")) == 1


async def test_without_kafka_no_message_is_accepted_and_no_tool_starts(stack, settings, ledger, down):
    stopped, go = asyncio.Event(), asyncio.Event()

    async def stop(_):
        stopped.set()
        await go.wait()

    async with with_agent(client(settings), ledger, stop=stop) as sp:
        chat = Chat(sp)
        in_hand = chat.start("refund 40 stop-in-turn", wait=80)
        await stopped.wait()
        async with down(stack.brokers[0]):
            go.set()
            refused = await asyncio.gather(chat.say("b"), Chat(sp, "chat-2").say("a"), return_exceptions=True)
            assert [type(each) for each in refused] == [Unavailable] * 2
            assert (ledger.of("paid"), in_hand.done()) == ([], False)

        assert (await in_hand).value == "applied"
        assert (await eventually(lambda: chat.say("b", message_id="m2"))).value == "refund b"
        assert (await eventually(lambda: Chat(sp, "chat-2").say("a"))).value == "a"
    assert len(ledger.of("paid")) == 1
