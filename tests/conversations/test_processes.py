"""Conversations on real servers, in processes that are killed, frozen and closed. Encryption is on."""

import base64
import secrets
import signal

import pytest

from safepoint.core.ports import Topic
from tests.conversations.desk import Chat, answers, decide, said
from tests.conversations.web import Ledger, web_process, with_agent
from tests.support.pipeline import client
from tests.support.stores import messages_of
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("pipeline")


@pytest.fixture
def settings(stack, settings):
    key = base64.b64encode(secrets.token_bytes(32)).decode()
    return stack.settings(
        namespace=settings.namespace, lease_seconds=1, timeout_seconds=20, encryption_keys=f"test:{key}"
    )


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def chat(sp):
    """A sender that has no handler."""
    return Chat(sp)


@pytest.fixture
def host(settings, ledger):
    """A client with the handler, which hosts once it is connected."""
    return with_agent(client(settings, lease_seconds=30), ledger)


def replies(sp, run, count):
    async def are_in():
        found = [text for role, text in said(await sp.transcript(run)) if role == "assistant"]
        return found if len(found) >= count else None

    return until(are_in)


async def test_a_kill_in_a_turn_loses_neither_it_nor_the_message_that_waits(settings, ledger, chat, host):
    async with web_process(settings, ledger) as web:
        assert await web.ask("hello", "m1") == "hello"
        await web.stop_at("kettle stop-in-turn", "m2")
        waiting = await chat.say("broken", message_id="m3", wait=0)
    assert waiting.status == "pending"

    async with host:  # Nobody sends anything again.
        assert await replies(host, waiting.run, 3) == ["hello", "hello kettle", "hello kettle broken"]
        assert (await chat.say("kettle stop-in-turn", message_id="m2")).value == "hello kettle"
    assert not any(b"kettle" in each.value for each in await messages_of(settings, Topic.CHECKPOINTS))


async def test_a_kill_in_a_tool_goes_to_a_person_and_pays_once(settings, ledger, chat, host):
    async with web_process(settings, ledger) as web:
        await web.stop_at("refund 40 stop-in-tool", "m1")

    async with host:
        first = await chat.say("refund 40 stop-in-tool", message_id="m1")
        assert (first.value, (await chat.say("refund 41", message_id="m2")).value) == ("in_doubt", "in_doubt")
        await host.settle(first.run, "refund#1", "applied", {"refunded": 40}, actor="supervisor")
        assert (await replies(host, first.run, 3))[-1] == "applied"
    assert [amount for _, amount in ledger.of("paid")] == [40]
    assert (ledger.of("event"), ledger.of("model")) == ([["settlement", "applied"]], ["refund", "refund"])


async def test_a_kill_in_an_idempotent_tool_sends_it_again_under_its_key(settings, ledger, chat, host):
    async with web_process(settings, ledger) as web:
        await web.stop_at("credit 40 stop-in-tool", "m1")

    async with host:
        reply = await chat.say("credit 40 stop-in-tool", message_id="m1")
        assert answers(await host.transcript(reply.run)) == ["applied"]
    first, second = ledger.of("paid")
    assert first == second


async def test_a_frozen_owner_wakes_to_pay_nothing_and_gives_its_successors_reply(settings, ledger, chat, host):
    async with web_process(settings, ledger) as web:
        await web.stop_at("refund 40 stop-in-turn", "m1")
        web.child.send_signal(signal.SIGSTOP)
        async with host:
            assert (await chat.say("hello", message_id="m2")).value == "refund hello"
        web.go_on()
        web.child.send_signal(signal.SIGCONT)

        assert await web.reply() == "applied"
        assert await web.ask("again", "m3") == "refund hello again"
    assert len(ledger.of("paid")) == 1


async def test_a_lone_web_process_takes_up_a_decision_and_then_the_idle_ending(settings, ledger, sp, chat):
    async with web_process(settings, ledger, idle=0.3):
        asked = await chat.say("refund 400", customer="c-1")
        assert asked.value == "awaiting_approval"
        await until(sp.reviews.list)
        await decide(sp, "override", value={"amount": 250, "words": []}, note="Half was used.")

        await until(lambda: sp.runs(status="completed"))
        assert (await replies(sp, asked.run, 2))[-1] == "applied"
        later = await chat.say("hello", customer="c-1")
    assert [amount for _, amount in ledger.of("paid")] == [250]
    assert (later.value, later.run) == ("hello", asked.run.removesuffix("1") + "2")
    async with sp.run(customer="c-1") as run:
        assert "refund" in [each.summary for each in (await run.context()).recent]


async def test_a_process_that_closes_ends_the_turn_in_hand_first(settings, ledger, chat):
    async with web_process(settings, ledger) as web:
        await web.stop_at("refund 40 stop-in-tool", "m1")
        await web.start_closing()
        web.go_on()
        assert await web.child.wait() == 0

    assert (await chat.say("refund 40 stop-in-tool", message_id="m1", wait=0)).value == "applied"
    assert len(ledger.of("paid")) == 1


async def test_two_processes_alternate_and_overlap_and_share_a_large_attachment(settings, ledger, host):
    attachment = "measure " + base64.b64encode(secrets.token_bytes(5 * 2**20 * 3 // 4)).decode()
    async with web_process(settings, ledger) as web, host:
        chat = Chat(host)
        for number in range(0, 10, 2):
            assert await web.ask(str(number), f"a{number}") == " ".join(map(str, range(number + 1)))
            assert (await chat.say(str(number + 1))).value == " ".join(map(str, range(number + 2)))
        for number in range(10, 15):  # Both get the same message at once.
            web.send(str(number), f"a{number}")
            assert (await chat.say(str(number), message_id=f"a{number}")).value == await web.reply()
        assert (await chat.say(attachment)).value == 20 + len(attachment)
        assert await web.ask("measure", "last") == 27 + len(attachment)
    stored = sum(len(each.value) for each in await messages_of(settings, Topic.CHECKPOINTS))
    assert len(attachment) * 0.7 < stored < len(attachment) * 1.5
