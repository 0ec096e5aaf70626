"""What a tool, or a function of `turn.call`, asks of its turn, when the turn runs again or has ended."""

import asyncio

import pytest
from pydantic import BaseModel

from safepoint import EffectRejected, Evidence, Safepoint, current_turn, idempotency_key
from safepoint.core.errors import OutsideTurn
from safepoint.testing import assert_replays_same, crash_test, record
from tests.conversations.desk import Chat, decide
from tests.support.exported import exported


class Case(BaseModel):
    notes: list[str] = []
    count: int = 0


def note(text):
    state = current_turn().state
    state.notes.append(text)
    state.count += 1


async def outcome_of(world, run):
    await world.settle()
    return (await world.sp.show(run)).outcome


def recorded(sp, kind, fn):
    if kind == "call":
        return lambda: current_turn().call(fn)
    return sp.tool(idempotent=True, read_only=kind == "read_only", approve=kind == "approved")(fn)


@pytest.mark.parametrize("kind", ["tool", "read_only", "call", "approved"])
async def test_no_crash_loses_or_repeats_a_change_a_timer_or_a_finish(kind):
    sp = Safepoint()

    async def remind() -> None:
        if kind in ("tool", "approved"):
            record("reminder booked", key=idempotency_key())
        note("remind")
        current_turn().set_timer("reminder", 30)

    async def close() -> None:
        note("close")
        await current_turn().finish(current_turn().state.model_dump(), outcome="resolved")

    first, last = recorded(sp, kind, remind), recorded(sp, "tool" if kind == "approved" else kind, close)

    @sp.conversation("support", state=Case, idle=600)
    async def support(turn):
        if turn.event is None:
            await first()
        elif turn.event.kind == "timer":
            note("handler")
            await last()

    async def scenario(world):
        run = (await Chat(world.sp).say("hello")).run
        if kind == "approved":
            await decide(world.sp)
        await world.settle()
        await world.advance(60)
        assert await outcome_of(world, run) == "resolved"
        assert await world.sp.result(run) == {"notes": ["remind", "handler", "close"], "count": 3}

    (await crash_test(scenario, sp)).check()


async def test_no_crash_loses_a_tools_customer_claim_or_handoff():
    sp = Safepoint()

    @sp.tool(idempotent=True)
    async def escalate() -> None:
        turn = current_turn()
        await turn.identify("c-1")
        await turn.claim("pin", 7, confidence=1, evidence=[Evidence(source="transcript", excerpt="pin 7")])
        await turn.handoff("billing", "Over to you.")

    @sp.conversation("support")
    async def support(turn):
        return turn.event.text if turn.event else [(await escalate()).status, turn.customer]

    async def scenario(world):
        assert (await Chat(world.sp).say("my pin 7")).value == ["applied", "c-1"]
        await world.settle()
        assert len(await world.sp.reviews.list()) == 1

    (await crash_test(scenario, sp)).check()


async def test_overlapping_nested_and_failing_functions_leave_the_same_state_in_each_attempt(world, chat):
    states, fast_ended = [], asyncio.Event()

    @world.sp.tool
    async def slow() -> None:
        note("same")
        await fast_ended.wait()
        note("slow")

    @world.sp.tool
    def fast() -> None:
        note("same")

    @world.sp.tool
    async def rejects() -> None:
        note("rejects")
        raise EffectRejected("no")

    @world.sp.tool
    async def fails() -> None:
        note("fails")
        raise ConnectionError

    async def quickly():
        await fast()
        fast_ended.set()

    async def outer(state):
        state.notes.append("outer")
        await rejects()

    @world.sp.conversation("support", state=Case)
    async def support(turn):
        notes = turn.state.notes
        if turn.number == 1:
            await asyncio.gather(slow(), quickly())
            await turn.call(outer, turn.state)
            await fails()
            notes.append("handler")
        states.append(turn.state.model_dump())
        if turn.number == turn.attempt == 1:
            raise ValueError
        return turn.state.count

    await chat.say("hello")
    await chat.say("again")
    assert states == 3 * [{"notes": ["same", "same", "slow", "outer", "rejects", "fails", "handler"], "count": 5}]


async def test_the_handler_is_not_given_the_result_of_a_tools_own_call(world, chat):
    async def search(query: str) -> str:
        return query

    @world.sp.tool
    async def look() -> str:
        return await current_turn().call(search, "the tool's")

    @world.sp.conversation("support")
    async def support(turn):
        found = [(await look()).value, await turn.call(search, "the handler's")]
        if turn.attempt == 1:
            raise ValueError
        return found

    assert (await chat.say("hello")).value == ["the tool's", "the handler's"]


@pytest.fixture
def late(world):
    """A tool that goes on once this event is set, after its turn has ended."""
    started, may_go_on = asyncio.Event(), asyncio.Event()

    @world.sp.tool
    async def book(remind: bool) -> None:
        note("early")
        started.set()
        await may_go_on.wait()
        note("late")
        with pytest.raises(OutsideTurn, match="the turn that called this tool has ended"):
            await current_turn().handoff("billing", "Too late.")
        current_turn().set_timer("reminder", 30 if remind else None)
        await current_turn().finish(outcome="resolved")

    @world.sp.conversation("support", state=Case, idle=600)
    async def support(turn):
        if turn.event:
            note(turn.event.name)
        elif turn.number == 1:
            call = asyncio.create_task(book("remind" in turn.message))
            await (call if "wait" in turn.message else started.wait())
            call.cancel()
        return turn.state.notes

    async def run(chat, message):
        saying = asyncio.create_task(chat.say(message))
        await started.wait()
        if "wait" in message:
            await world.sp.interrupt("support", chat.id)
        reply = await saying
        may_go_on.set()
        await world.settle()
        return reply.run

    return run


@pytest.mark.parametrize("message", ["remind me", "wait, and remind me"])
async def test_later_turns_have_what_a_tool_asked_after_its_turn_once(world, chat, late, message):
    await late(chat, message)
    await world.advance(60)
    assert (await chat.say("and?")).value == ["early", "late", "reminder"]


async def test_a_late_finish_gives_the_run_its_outcome_if_no_message_follows(world, chat, late):
    run = await late(chat, "book it")
    await world.advance(700)
    assert await outcome_of(world, run) == "resolved"


async def test_a_state_that_a_tool_leaves_unstorable_fails_every_attempt(world, chat):
    @world.sp.tool
    async def spoil() -> None:
        current_turn().state["lock"] = object()

    @world.sp.conversation("support", attempts=2)
    async def support(turn):
        if turn.number == 1:
            await spoil()

    reply = await chat.say("hello")
    assert (reply.status, "state" in reply.error, "lock" in reply.error) == ("failed", True, True)
    assert (await chat.say("again")).status == "answered"


@pytest.mark.parametrize("kind", ["tool", "read_only", "call"])
async def test_a_replay_of_a_turn_that_ran_again_has_the_changes_and_no_difference(world, chat, kind):
    async def close() -> None:
        note("close")
        current_turn().set_timer("reminder", 30)
        await current_turn().finish(outcome="resolved")

    closing = recorded(world.sp, kind, close)

    @world.sp.tool
    async def thank(count: int) -> None:
        pass

    @world.sp.conversation("support", state=Case)
    async def support(turn):
        await closing()
        await thank(turn.state.count)
        if turn.attempt == 1:
            raise ValueError

    await chat.say("bye")
    for from_record in (False, True):
        assert (await assert_replays_same(world.sp, await exported(world), recorded=from_record)).same == 1
