"""`World` and `crash_test` on conversations."""

import asyncio
import contextlib
import itertools

import pytest

from safepoint import Safepoint, idempotency_key
from safepoint.testing import Crashed, World, crash_test, record
from tests.conversations.desk import Chat, decide, said


def refund_desk(*, honours_key=False, is_plain_function=False, **options):
    sp = Safepoint()

    def pay(amount: int) -> int:
        record("paid", amount, key=idempotency_key() if honours_key else None)
        record("receipt sent", key=idempotency_key() if honours_key else None)
        return amount

    async def pay_async(amount: int) -> int:
        return pay(amount)

    refund = sp.tool(name="refund", **options)(pay if is_plain_function else pay_async)

    async def model(transcript) -> int:
        return int(transcript[-1]["content"])

    @sp.conversation("support", idle=60)
    async def support(turn):
        turn.state["turns"] = turn.state.get("turns", 0) + 1
        if turn.event:
            return f"Your refund is {turn.event.status}."
        return (await refund(await turn.call(model, turn.transcript))).status

    return sp


async def one_refund(world):
    assert (await Chat(world.sp).say("5")).value == "applied"


@pytest.mark.parametrize("is_plain_function", [False, True])
async def test_a_correct_agent_passes_and_its_doubts_are_settled(is_plain_function):
    report = await crash_test(one_refund, refund_desk(is_plain_function=is_plain_function))
    report.check()
    assert [point.rpartition(" (")[0] for point in report.needed_a_person] == [
        "just before the effect 'refund#1' is called",
        "inside the tool's action 'refund#1', just after 'paid'",
        "inside the tool's action 'refund#1', just after 'receipt sent'",
        "just after the effect 'refund#1' was called",
    ]
    assert any(point.startswith("before the effect 'refund#1' is begun") for point in report.points)


async def test_the_customer_and_the_reviewer_go_on_through_a_crash():
    async def scenario(world):
        chat = Chat(world.sp)
        assert (await chat.say("500")).value == "awaiting_approval"
        await decide(world.sp)
        await world.advance(61)
        assert (await chat.say("500")).run.endswith("-2")

    sp = refund_desk(honours_key=True, idempotent=True, approve=lambda amount: amount > 100)
    report = await crash_test(scenario, sp, timeout=60)
    report.check()
    assert report.needed_a_person == []


async def test_a_tool_that_is_wrongly_called_idempotent_is_caught():
    report = await crash_test(one_refund, refund_desk(idempotent=True))
    assert [each.detail for each in report.problems if "just after 'paid'" in each.point] == [
        "paid(5) happened 2 times, not 1"
    ]


async def test_a_change_outside_a_tool_and_another_reply_are_caught():
    sp, tickets = Safepoint(), []

    @sp.conversation("support")
    async def support(turn):
        record("ticket opened")
        tickets.append(turn.message)
        return f"Ticket {len(tickets)}"

    report = await crash_test(lambda world: Chat(world.sp).say("Help"), sp, reset=tickets.clear)
    assert {each.detail for each in report.problems} == {
        "ticket opened() happened 2 times, not 1. A turn does it outside any tool, and a turn may run again. "
        "Move it into an `@sp.tool` function",
        "replies.0 is 'Ticket 2', not 'Ticket 1'",
        "transcript.1.assistant is 'Ticket 2', not 'Ticket 1'",
    }


async def test_a_handler_that_cannot_take_a_settlement_is_caught():
    sp = Safepoint()

    @sp.tool
    async def block_card() -> None:
        record("blocked")

    @sp.conversation("support", attempts=2)
    async def support(turn):
        return turn.message.upper() + (await block_card()).status

    report = await crash_test(lambda world: Chat(world.sp).say("Stolen"), sp)
    assert any(each.detail.startswith("turn_errors is") for each in report.problems)


@pytest.fixture
def slow_leases():
    """A client whose tests would time out if they waited for a lease."""
    return Safepoint(lease_seconds=600)


@pytest.mark.parametrize("where", ["test", "handler", "tool"])
async def test_a_crash_kills_the_send_the_handler_and_the_tool(slow_leases, where):
    sp, reached, tries = slow_leases, asyncio.Event(), itertools.count()

    async def die_the_first_time():
        if next(tries) == 0:
            try:
                reached.set()
                await (asyncio.Event().wait() if where == "test" else world.crash())
            finally:
                record("cleaned up")
                await sp.send("support", "another", "From the grave", message_id="m1")

    tool = sp.tool(idempotent=True)(die_the_first_time)

    @sp.conversation("support")
    async def support(turn):
        await (die_the_first_time() if where == "handler" else tool())
        return turn.attempt

    async with World(sp) as world:
        with pytest.raises(Crashed):
            sending = Chat(sp).start("Hello")
            await reached.wait()
            if where == "test":
                await world.crash()
            await sending
        assert (await Chat(sp).say("Hello", wait=0.02)).status == "pending"
        assert (await Chat(sp).say("Hello", wait=700)).value == 2
        assert (world.side_effects, len(await sp.runs())) == ([], 1)


async def test_the_worker_can_be_crashed_from_its_own_turn(world):
    @world.sp.conversation("support")
    async def support(turn):
        if turn.attempt == 1:
            await turn.checkpoint("intent_confirmed")
            await world.crash("worker")
        return turn.attempt

    world.sp._setup.owners_here().handlers = {}
    assert (await Chat(world.sp).say("Hello")).value == 2


async def test_a_send_skips_back_offs_without_moving_the_clock(world):
    @world.sp.conversation("support", attempts=20)
    async def support(turn):
        raise ConnectionError

    before = world.now
    assert (await Chat(world.sp).say("Hello", wait=3600)).status == "failed"
    assert (world.now - before).total_seconds() < 60


async def test_one_advance_runs_a_takeover_back_offs_timers_and_the_idle_ending(world):
    @world.sp.conversation("support", idle=600)
    async def support(turn):
        if turn.number == 1 and turn.attempt < 4:
            await asyncio.sleep(5)
            raise ConnectionError
        if turn.number < 3:
            turn.set_timer("nudge", 300)
        return turn.message or "Still there?"

    run = (await Chat(world.sp).say("Hello", wait=0)).run
    await world.settle()
    await world.crash()
    await world.advance(1190)
    assert [text for _, text in said(await world.sp.transcript(run))] == ["Hello"] * 2 + ["Still there?"] * 2
    assert await world.sp.status(run) != "completed"
    await world.advance(60)
    assert await world.sp.status(run) == "completed"


async def test_a_client_serves_one_world_after_another_and_a_hanging_turn_holds_none_up():
    sp = Safepoint()

    @sp.conversation("support")
    async def support(turn):
        for _ in range(3 if turn.message == "Hang" else 0):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return turn.number

    for _ in range(2):
        async with World() as world:
            chat = Chat(await world.attach(await world.attach(sp)))
            assert (await chat.say("Hello")).value == 1
            await chat.say("Hang", wait=0)
            await world.settle()
