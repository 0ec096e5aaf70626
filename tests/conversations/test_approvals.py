"""Promise 11: what a person approves is what happens. Their other answers start turns too."""

import asyncio

import pytest

from safepoint import AlreadyDecided, Evidence, InvalidArgument, current_turn
from tests.conversations.desk import answers, decide, said

EVIDENCE = [Evidence(source="transcript", excerpt="hello")]


@pytest.fixture
def events():
    return []


@pytest.fixture
def refund(world, bank, events):
    refund = world.sp.tool(approve=lambda amount: amount > 100)(bank.refund)

    @world.sp.conversation("support", idle=60)
    async def support(turn):
        if turn.event:
            events.append(turn.event)
            return f"It was {turn.event.status}."
        if turn.message == "bye":
            return await turn.finish("done")
        return "Not yet." if turn.message == "any news?" else (await refund("A1", turn.message)).status

    return refund


async def test_an_approval_days_later_is_made_once_with_no_further_message(world, chat, bank, refund, events):
    replies = [await chat.say(each) for each in (150, "any news?", 150.0)]
    assert [each.value for each in replies] == ["awaiting_approval", "Not yet.", "awaiting_approval"]
    await world.crash()
    await world.advance(2 * 24 * 3600)
    shown = await decide(world.sp)
    assert (shown.name, shown.details["action"]) == ("refund", {"order": "A1", "amount": 150})
    assert [(each.source, each.excerpt) for each in shown.evidence] == [("customer", "150")]
    await world.settle()
    (event,) = events
    assert (event.kind, event.status, event.value, event.reviewer) == (
        "decision",
        "applied",
        {"refunded": 150},
        "supervisor",
    )
    transcript = await world.sp.transcript(replies[0].run)
    assert (bank.paid, said(transcript)[-1]) == ([150], ("assistant", "It was applied."))
    assert answers(transcript) == ["awaiting_approval", "awaiting_approval", "applied"]
    await world.advance(61)
    assert ((await world.sp.show(replies[0].run)).outcome, bank.paid, len(events)) == ("idle", [150], 1)


async def test_the_reviewers_arguments_are_checked_and_used(world, chat, bank, refund, events):
    await chat.say(150)
    for wrong in ({"amount": 80}, {"order": "A1", "amount": "£80"}, {"order": "A1", "amount": 80, "to": "me"}, 80):
        with pytest.raises(InvalidArgument, match="cannot be called with this"):
            await decide(world.sp, "override", value=wrong, note="Part of it.")
    await decide(world.sp, "override", value={"order": "A1", "amount": 80}, note="Part of it.")
    await world.settle()
    assert (bank.paid, '"amount":80' in str(events[0])) == ([80], True)


async def test_what_a_person_refuses_does_not_happen(world, chat, bank, refund, events):
    await chat.say(150)
    await decide(world.sp, "override", note="Out of warranty.")
    await world.advance(10)
    assert (bank.paid, events[0].status, "Out of warranty." in str(events[0])) == ([], "refused", True)


async def test_a_model_that_calls_the_tool_again_on_hearing_the_decision_gets_that_outcome(world, chat, bank):
    refund = world.sp.tool(approve=True)(bank.refund)

    @world.sp.conversation("support")
    async def support(turn):
        return (await refund("A1", 5)).status

    run = (await chat.say("refund")).run
    await decide(world.sp)
    await world.settle()
    assert (said(await world.sp.transcript(run))[-1][1], bank.paid, await world.sp.reviews.list()) == (
        "applied",
        [5],
        [],
    )


async def test_a_reworded_call_after_barge_in_opens_no_second_review(world, chat, bank):
    refund, asked = world.sp.tool(approve=True)(bank.refund), asyncio.Event()

    @world.sp.conversation("support", overlap="interrupt")
    async def support(turn):
        result = await refund(turn.message, 5)
        if not asked.is_set():
            asked.set()
            await asyncio.Event().wait()
        return result.status

    first = chat.start("A1")
    await asked.wait()
    assert ((await chat.say("a1")).value, (await first).status) == ("not_started", "interrupted")
    assert len(await world.sp.reviews.list()) == 1


async def test_a_crash_inside_an_approved_tool_does_not_make_it_twice(world, chat, bank, refund, events):
    await world.stop("worker")
    run = (await chat.say(150)).run
    bank.answers.clear()
    await decide(world.sp)
    await bank.reached.wait()
    await world.crash()
    bank.answers.set()
    await world.advance(5)
    assert (bank.paid, [each.status for each in events]) == ([150], ["in_doubt"])
    await world.sp.settle(run, "refund#1", "not_applied", actor="supervisor")
    await world.settle()
    assert (bank.paid, [each.status for each in events]) == ([150, 150], ["in_doubt", "applied"])


async def test_an_approved_tool_can_read_the_conversation(world, chat):
    seen = []

    @world.sp.tool(approve=True)
    async def close_account():
        seen.append((current_turn().customer, current_turn().state))

    @world.sp.conversation("support")
    async def support(turn):
        turn.state["account"] = 7
        await close_account()

    await chat.say("close it", customer="c-1")
    await decide(world.sp)
    await world.settle()
    assert seen == [("c-1", {"account": 7})]


@pytest.mark.parametrize("ends_by", ["finish", "leaving"])
async def test_a_run_that_is_to_end_waits_for_a_tools_approval(world, chat, bank, refund, ends_by):
    run = (await chat.say(150)).run
    await (chat.say("bye") if ends_by == "finish" else world.sp.end_conversation("support", chat.id))
    await world.advance(3600)
    await decide(world.sp)
    await world.settle()
    assert (bank.paid, (await world.sp.show(run)).outcome) == ([150], "completed" if ends_by == "finish" else "left")


async def test_a_rule_that_raises_asks_a_person(world, chat, bank):
    refund = world.sp.tool(approve=lambda order, amount: 1 / 0)(bank.refund)

    @world.sp.conversation("support")
    async def support(turn):
        return (await refund("A1", 5)).status

    assert ((await chat.say("refund")).value, bank.paid) == ("awaiting_approval", [])


async def test_each_late_answer_is_one_event_and_names_belong_to_their_turn(world, chat, events):
    @world.sp.conversation("support")
    async def support(turn):
        match turn.message:
            case None:
                events.append((turn.event.kind, turn.event.name, turn.event.status, turn.event.value))
            case ["propose", amount, expires]:
                await turn.propose(
                    "goodwill", "Owed.", action=amount, confidence=0.9, evidence=EVIDENCE, expires=expires
                )
            case "claim":
                await turn.claim("cause", "fraud", confidence=0.5, evidence=EVIDENCE)
            case "handoff":
                await turn.handoff("billing", "Wants a person.")
            case "timer":
                turn.set_timer("chase", 7200)

    run = (await chat.say("hello")).run
    await chat.say(["propose", 10, None])
    await decide(world.sp)
    await chat.say(["propose", 20, 60])
    await world.advance(61)
    await chat.say("claim")
    await decide(world.sp, "override", value="error", note="No fraud.")
    await chat.say("handoff")
    await world.sp.reviews.hand_back((await world.sp.reviews.list())[0].id, "sorted", reviewer="supervisor")
    await world.settle()
    await world.sp.signal(run, "parcel", "delivered")
    await chat.say("timer")
    await world.advance(7201)
    assert events == [
        ("decision", "goodwill", "approved", 10),
        ("decision", "goodwill", "expired", None),
        ("decision", "cause", "overridden", "error"),
        ("hand_back", "billing", "handed_back", "sorted"),
        ("signal", "parcel", "received", "delivered"),
        ("timer", "chase", "elapsed", None),
    ]
    assert len(answers(await (await world.client()).transcript(run))) == 6


async def test_finish_withdraws_a_proposal_but_not_a_decision_that_got_in_first(world, chat, events):
    decided = asyncio.Event()

    @world.sp.conversation("support")
    async def support(turn):
        if turn.event:
            return events.append(turn.event.name)
        for name in ("decided", "undecided"):
            await turn.propose(name, "Owed.", action=1, confidence=0.9, evidence=EVIDENCE)
        await decided.wait()
        return await turn.finish()

    sent = chat.start("hello")
    await world.settle()
    first, second = await world.sp.reviews.list()
    for review in (first, second):
        await world.sp.reviews.assess(review.id, "Fine.", reviewer="supervisor")
    await world.sp.reviews.decide(first.id, "approve", reviewer="supervisor")
    decided.set()
    await world.settle()
    assert (events, await world.sp.status((await sent).run)) == (["decided"], "completed")
    with pytest.raises(AlreadyDecided, match="withdrawn"):
        await world.sp.reviews.decide(second.id, "approve", reviewer="supervisor")


async def test_an_event_that_a_message_interrupts_comes_again(world, chat):
    turns = []

    @world.sp.conversation("support", overlap="interrupt")
    async def support(turn):
        turns.append(turn.message or turn.event.name)
        if turns == ["hello", "parcel"]:
            await asyncio.Event().wait()

    await world.sp.signal((await chat.say("hello")).run, "parcel")
    await world.settle()
    await chat.say("wait")
    await world.settle()
    assert turns == ["hello", "parcel", "wait", "parcel"]
