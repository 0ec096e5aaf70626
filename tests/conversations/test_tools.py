"""Promise 10: a model cannot repeat an action that it has not seen."""

import asyncio
import contextlib
import inspect
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from safepoint import EffectRejected, Evidence, InvalidArgument, OutsideTurn, idempotency_key
from tests.conversations.desk import answers, said


def refunding(sp, bank, *, overlap="queue", **options):
    """Register an agent that refunds each amount in its message, and replies with the statuses."""
    refund = sp.tool(**options)(bank.refund)

    @sp.conversation("support", overlap=overlap)
    async def support(turn):
        if turn.event:
            return f"{turn.event.kind} {turn.event.status}"
        return [(await refund("A1", amount)).status for amount in turn.message]

    return refund


async def test_a_tool_keeps_its_signature_and_refuses_to_run_outside_a_turn(world, bank):
    refund = world.sp.tool(bank.refund)
    assert (inspect.signature(refund), refund.__doc__) == (inspect.signature(bank.refund), "Refund an order.")
    assert inspect.iscoroutinefunction(refund)
    for call in (lambda: refund("A1", 5), idempotency_key):
        with pytest.raises(OutsideTurn):
            await call()
    assert bank.paid == []


async def test_a_call_that_was_seen_may_be_made_again(world, chat, bank):
    refunding(world.sp, bank)
    assert (await chat.say([5, 5])).value == ["applied", "applied"]
    reply = await chat.say([5])
    assert (bank.paid, len({key for key, _ in bank.requests})) == ([5, 5, 5], 3)
    assert answers(await world.sp.transcript(reply.run)) == ["applied"] * 3
    assert [each.status for each in (await world.sp.show(reply.run)).effects] == ["applied"] * 3


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("asked", "told", "paid"),
    [([5.0], ["applied"], [5]), ([6], ["not_started"], [5]), ([6, 6], ["not_started", "applied"], [5, 6])],
)
async def test_barge_in_does_not_cancel_a_tool_and_the_next_call_is_told(world, chat, bank, remote, asked, told, paid):
    refunding(world.sp, bank)
    bank.answers.clear()
    first = chat.start([5])
    await bank.reached.wait()
    await chat.interrupt("One mom", sp=await world.client() if remote else None)
    assert (await first).status == "interrupted"
    run = (await first).run
    assert answers(await world.sp.transcript(run)) == ["in_doubt"]
    second = chat.start(asked)
    await world.settle()
    assert not second.done()
    bank.answers.set()
    assert ((await second).value, bank.paid) == (told, paid)
    transcript = await world.sp.transcript(run)
    assert (answers(transcript), said(transcript)[1]) == (["applied", *told], ("assistant", "One mom"))


async def test_an_outcome_is_seen_for_good_only_once_its_turn_has_ended(world, chat, bank):
    refund, paid = world.sp.tool(bank.refund), asyncio.Event()

    @world.sp.conversation("support", overlap="interrupt")
    async def support(turn):
        turn.state["heard"] = [each["content"] for each in turn.transcript if each["role"] == "user"]
        result = await refund("A1", 5)
        if turn.message == "refund":
            paid.set()
            await asyncio.Event().wait()
        return result.value

    first = chat.start("refund")
    await paid.wait()
    second = await chat.say("I said refund")
    assert ((await first).status, second.value, bank.paid) == ("interrupted", {"refunded": 5}, [5])
    assert await world.sp.state(second.run) == {"heard": ["refund", "I said refund"]}
    await chat.say("and another")
    assert bank.paid == [5, 5]


async def test_a_dropped_call_is_not_made_again_and_equal_calls_at_once_are_one(world, chat, bank):
    refund = world.sp.tool(bank.refund)

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message == "together":
            return [each.status for each in await asyncio.gather(*(refund("A2", amount) for amount in (7, 7, 8)))]
        bank.answers.clear()
        dropped = asyncio.ensure_future(refund("A1", 5))
        await bank.reached.wait()
        dropped.cancel()
        bank.answers.set()
        return (await refund("A1", 5)).status

    assert ((await chat.say("drop")).value, bank.paid) == ("applied", [5])
    assert ((await chat.say("together")).value, bank.paid) == (["applied"] * 3, [5, 7, 8])


async def test_a_turn_that_runs_again_gets_its_calls_back_in_any_order(world, chat, bank):
    refund, asked = world.sp.tool(bank.refund), []

    async def model(now) -> date:
        asked.append(now)
        return date(2026, 1, len(asked))

    @world.sp.conversation("support")
    async def support(turn):
        assert len(turn.transcript) == 1
        day = await turn.call(model, turn.attempt)
        amounts = [5, 6, 5] if turn.attempt == 1 else [6, 5, 5]
        statuses = [(await refund("A1", amount)).status for amount in amounts]
        if turn.attempt == 1:
            await asyncio.Event().wait()
        return [day.isoformat(), *statuses]

    await chat.say("go", message_id="a", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(5)
    reply = await chat.say("go", message_id="a")
    assert (reply.value, bank.paid, asked) == (["2026-01-01", "applied", "applied", "applied"], [5, 6, 5], [1])
    assert answers(await world.sp.transcript(reply.run)) == ["applied"] * 3


async def test_a_call_that_now_succeeds_drops_the_records_that_followed_its_failure(world, chat, bank):
    refund, is_up = world.sp.tool(bank.refund), [False, True, False]

    def decide(transcript):
        return "done" if transcript[-1]["role"] == "tool" else "refund"

    async def primary(transcript):
        if not is_up.pop(0):
            raise ConnectionError
        return decide(transcript)

    async def fallback(transcript):
        return decide(transcript)

    @world.sp.conversation("support")
    async def support(turn):
        while True:
            try:
                answer = await turn.call(primary, turn.transcript)
            except ConnectionError:
                answer = await turn.call(fallback, turn.transcript)
            if answer == "done":
                return answer
            await refund("A1", 5)
            if turn.attempt == 1:
                raise RuntimeError

    sent = chat.start("go")
    await world.advance(1)
    assert ((await sent).value, bank.paid) == ("done", [5])


@pytest.mark.parametrize("resolved_by", ["retry", "look_up", "person"])
async def test_a_crash_inside_a_tool_leaves_a_doubt_that_is_resolved_as_declared(
    world, chat, bank, resolved_by, caplog
):
    async def look_up(key, amount):
        return {"refunded": amount} if key in dict(bank.requests) else None

    options = {"retry": {"idempotent": True}, "look_up": {"look_up": look_up}, "person": {}}[resolved_by]
    refunding(world.sp, bank, **options)
    bank.answers.clear()
    await chat.say([5], message_id="a", wait=0)
    await bank.reached.wait()
    await world.crash()
    bank.answers.set()
    await world.advance(5)
    reply = await chat.say([5], message_id="a")
    assert reply.value == ["in_doubt" if resolved_by == "person" else "applied"]
    assert (len(bank.requests), len(dict(bank.requests))) == (2 if resolved_by == "retry" else 1, 1)
    assert len(await world.sp.reviews.list()) == (resolved_by == "person")
    assert (f"of run {reply.run!r} is in doubt" in caplog.text) == (resolved_by == "person")


@pytest.mark.parametrize(("outcome", "status"), [("applied", "applied"), ("not_applied", "not_started")])
async def test_a_doubt_stops_only_its_own_tool_until_a_person_settles_it(world, chat, bank, outcome, status):
    refund = world.sp.tool(timeout=2)(bank.refund)

    @world.sp.tool
    def block_card() -> str:
        return "blocked"

    @world.sp.conversation("support", idle=10)
    async def support(turn):
        if turn.event:
            return [turn.event.kind, turn.event.name, turn.event.status]
        return [(await refund("A1", turn.message)).status, (await block_card()).value]

    bank.answers.clear()
    sent = chat.start(5)
    await world.advance(3)
    bank.answers.set()
    assert [(await sent).value, (await chat.say(5)).value, (await chat.say(6)).value] == [["in_doubt", "blocked"]] * 3
    await world.advance(60)
    run = (await sent).run
    assert (bank.paid, await world.sp.status(run)) == ([5], "input-required")
    await world.sp.settle(run, "refund", outcome, {"refunded": 5}, actor="supervisor")
    await world.settle()
    assert said(await world.sp.transcript(run))[-1][1] == f'["settlement","refund","{status}"]'
    assert ((await chat.say(6)).value[0], bank.paid) == ("applied", [5, 6])


async def test_an_idempotent_tool_that_keeps_failing_goes_to_a_person_and_a_later_call_resolves_it(world, chat, bank):
    refunding(world.sp, bank, idempotent=True)
    bank.error = ConnectionError()
    sent = chat.start([5])
    for _ in range(3):
        await world.advance(1)
    assert ((await sent).value, len(await world.sp.reviews.list())) == (["in_doubt"], 1)
    bank.error = None
    assert (await chat.say([6])).value == ["not_started"]
    assert (set(bank.paid), len(dict(bank.requests)), await world.sp.reviews.list()) == ({5}, 1, [])


async def test_an_unseen_outcome_outlasts_its_run(world, chat, bank):
    refunding(world.sp, bank)
    bank.answers.clear()
    first = chat.start([5])
    await bank.reached.wait()
    await chat.interrupt()
    bank.answers.set()
    await world.advance(2000)
    second = await chat.say([5])
    assert (second.run != (await first).run, second.value, bank.paid) == (True, ["applied"], [5])


@pytest.mark.parametrize(
    "error", [EffectRejected("over the limit"), ValueError(), SystemExit(), asyncio.CancelledError()]
)
async def test_a_tool_never_raises_into_the_models_loop(world, chat, bank, error):
    refunding(world.sp, bank)
    bank.error = error
    assert (await chat.say([5])).value == ["rejected" if isinstance(error, EffectRejected) else "in_doubt"]
    assert bank.paid == [5]


async def test_arguments_are_checked_and_typed_and_the_result_keeps_its_type(world, chat):
    class Receipt(BaseModel):
        amount: Decimal
        on: date

    @world.sp.tool
    async def pay(amount: Decimal, on: date, note: str | None = None) -> Receipt:
        assert (type(amount), type(on)) == (Decimal, date)
        return Receipt(amount=amount, on=on)

    @world.sp.conversation("support")
    async def support(turn):
        result = await pay(**turn.message)
        return [result.status, type(result.value).__name__, str(result)]

    assert (await chat.say({"amount": "4.90", "on": "2026-02-01"})).value[:2] == ["applied", "Receipt"]
    for wrong, word in ({"amount": "lots", "on": "2026-02-01"}, "amount"), ({"amount": 1}, "'on'"):
        status, _, text = (reply := await chat.say(wrong)).value
        assert (status, word in text) == ("rejected", True)
    assert answers(await world.sp.transcript(reply.run)) == ["applied", "rejected", "rejected"]


async def test_a_tool_is_refused_until_the_fact_that_it_requires_stands(world, chat, bank):
    refund = world.sp.tool(requires=["facts.amount"])(bank.refund)

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message:
            await turn.claim(
                "amount", 5, confidence=0.99, evidence=[Evidence(source="transcript", excerpt=turn.message)]
            )
        return (await refund("A1", 5)).status

    assert [(await chat.say(each)).value for each in ("", "It cost 5")] == ["refused", "applied"]


async def test_a_task_that_outlives_its_turn_can_call_no_tool(world, chat, bank):
    refund, go_on, leaked = world.sp.tool(bank.refund), asyncio.Event(), []

    async def later():
        await go_on.wait()
        await refund("A1", 5)

    @world.sp.conversation("support")
    async def support(turn):
        leaked.append(asyncio.ensure_future(later()))
        if turn.message == "stubborn":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await refund("A1", 5)

    await chat.say("quick")
    sent = chat.start("stubborn")
    await world.settle()
    await chat.interrupt()
    await sent
    go_on.set()
    ended = await asyncio.gather(*leaked, return_exceptions=True)
    assert ([type(each) for each in ended], bank.paid) == ([OutsideTurn, asyncio.CancelledError], [])


@pytest.mark.parametrize(
    "options",
    [
        {"name": "two words"},
        {"approve": "yes"},
        {"approve": lambda price: True},
        {"requires": ["amount"]},
        {"timeout": 0},
    ],
)
async def test_a_tool_that_could_never_work_is_refused_when_it_is_defined(world, bank, options):
    with pytest.raises(InvalidArgument):
        world.sp.tool(**options)(bank.refund)


async def test_a_tool_that_only_reads_joins_the_transcript_and_is_never_in_doubt(world, chat):
    asked = []

    @world.sp.tool(read_only=True)
    async def delivery(order: str) -> date:
        asked.append(order)
        if order == "down":
            raise ConnectionError("secret.internal")
        return date(2026, 3, 1)

    @world.sp.conversation("support")
    async def support(turn):
        turn.preface("Let me check.")
        results = [await delivery(order) for order in ("down", "A1")]
        if turn.attempt == 1:
            raise RuntimeError
        return [results[0].status, results[1].value.month]

    sent = chat.start("Where is it?")
    await world.advance(1)
    assert ((await sent).value, asked, await world.sp.reviews.list()) == (["rejected", 3], ["down", "A1"], [])
    texts = [each["content"] for each in await world.sp.transcript((await sent).run)]
    assert (texts[1], texts[3:5], "secret" in texts[2]) == ("Let me check.", [None, "2026-03-01"], False)


async def test_a_crash_between_a_call_and_its_intent_leaves_one_call_in_the_transcript(world, chat, bank, monkeypatch):
    refund, recorded = world.sp.tool(bank.refund), asyncio.Event()

    async def stall_before_the_intent(actions, *_):
        monkeypatch.undo()
        await actions._opened.flush()
        recorded.set()
        await asyncio.Event().wait()

    monkeypatch.setattr("safepoint.sdk.conversation.actions.Actions._advance", stall_before_the_intent)

    @world.sp.conversation("support")
    async def support(turn):
        turn.preface("One moment.")
        return (await refund("A1", 5)).status

    run = (await chat.say("refund", wait=0)).run
    await recorded.wait()
    await world.crash()
    await world.advance(10)
    transcript = await world.sp.transcript(run)
    assert (bank.paid, answers(transcript)) == ([5], ["applied"])
    assert said(transcript) == [("user", "refund"), ("assistant", "One moment."), ("assistant", "applied")]


@pytest.mark.parametrize("head_start", [0, 2])
async def test_calls_made_together_are_each_told_of_an_unseen_outcome(world, chat, bank, head_start):
    refund = world.sp.tool(bank.refund)

    async def late(amount):
        for _ in range(head_start):  # As a framework's own steps delay a call.
            await asyncio.sleep(0)
        return await refund("A1", amount)

    @world.sp.conversation("support", attempts=1)
    async def support(turn):
        if turn.message == "Refund":
            await refund("A1", 5)
            raise ConnectionError
        together = await asyncio.gather(refund("B2", 9), late(5.01))
        return [each.status for each in (*together, await refund("B2", 9))]

    assert (await chat.say("Refund")).status == "failed"
    assert (await chat.say("Well?")).value == ["not_started", "not_started", "applied"]
    assert bank.paid == [5, 9]


async def test_a_recorded_answer_is_dropped_once_an_outcome_that_it_followed_has_changed(world, chat, bank):
    refund, asked = world.sp.tool(bank.refund), []
    bank.error = ConnectionError()

    async def model(status):
        asked.append(status)
        return {"first": 5, "in_doubt": 5.01}.get(status)

    @world.sp.conversation("support")
    async def support(turn):
        status = turn.event.status if turn.event else "first"
        while amount := await turn.call(model, status):
            if status == "in_doubt" and turn.attempt == 1:
                await asyncio.Event().wait()
            status = (await refund("A1", amount)).status
        return status

    run = (await chat.say("Refund", wait=0)).run
    await world.settle()
    await world.crash()
    await world.sp.settle(run, "refund", "applied", {"refunded": 5}, actor="supervisor")
    assert (await chat.say("Refund", message_id="m1", wait=10)).value == "applied"
    assert (bank.paid, asked[:3]) == ([5], ["first", "in_doubt", "applied"])


async def test_a_recorded_answer_is_dropped_once_a_call_that_was_dropped_before_it_has_its_result(world, chat, bank):
    refund = world.sp.tool(bank.refund)

    async def model(status):
        return {"first": 5, "dropped": 5.01}.get(status)

    @world.sp.conversation("support")
    async def support(turn):
        status = "first"
        while amount := await turn.call(model, status):
            calling = asyncio.ensure_future(refund("A1", amount))
            if turn.attempt > 1:
                status = (await calling).status
            elif status == "first":
                await bank.reached.wait()
                status = calling.cancel() and "dropped"
            else:
                calling.cancel()
                raise ConnectionError
        return status

    assert ((await chat.say("Refund")).value, bank.paid) == ("applied", [5])


@pytest.mark.parametrize(("asked", "told"), [(5, "in_doubt"), (6, "not_started")])
async def test_the_next_run_is_told_of_an_action_that_a_cancel_left_running(world, chat, bank, asked, told):
    refunding(world.sp, bank)
    bank.answers.clear()
    run = (await chat.say([5], wait=0)).run
    await bank.reached.wait()
    await world.sp.cancel(run)
    second = await chat.say([asked], sp=await world.client())
    assert (second.value, bank.paid) == ([told], [5])
    bank.answers.set()
    await world.advance(2000)
    assert await world.sp.status(second.run) == "completed"


async def test_an_argument_that_would_lose_its_type_is_rejected(world, chat):
    paid = []

    @world.sp.tool
    async def refund(amount):
        paid.append(amount)

    @world.sp.conversation("support")
    async def support(turn):
        return (await refund(Decimal("1.10"))).value

    assert "decimal.Decimal, so the parameter needs an annotation" in (await chat.say("refund")).value
    assert paid == []


async def test_a_method_that_needs_approval_must_be_one_objects(world, bank):
    with pytest.raises(InvalidArgument, match="method of one object"):
        world.sp.tool(approve=True)(type(bank).refund)
    assert world.sp.tool(approve=True)(bank.refund).__name__ == "refund"


async def test_a_look_up_whose_key_could_be_the_tools_own_argument_is_refused(world):
    with pytest.raises(InvalidArgument, match="could mean that or the idempotency key"):
        world.sp.tool(name="unlock", look_up=lambda key: None)(lambda key: True)
