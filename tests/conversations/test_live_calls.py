"""What the voice frameworks share: a call whose framework owns the loop is a conversation."""

import asyncio

import pytest
from pydantic import BaseModel

from safepoint import CustomerMismatch, InvalidArgument, RunErased, current_turn
from safepoint.sdk.hosting.live_call import conversation, current_call
from tests.conversations.desk import answers, decide, said
from tests.conversations.phone import Phone
from tests.support.waiting import until


@pytest.fixture
def refund(world, bank):
    conversation(world.sp, "support", idle=60)
    return world.sp.tool(approve=lambda amount: amount > 100)(bank.refund)


@pytest.fixture
def verify(world):
    @world.sp.tool
    async def verify(pin: str) -> str:
        await current_call().identify("c-1")
        return "verified"

    return verify


async def other_process(world):
    conversation(sp := await world.client(), "support", idle=60)
    return sp


async def test_an_anonymous_call_keeps_what_was_heard_and_ends_at_hang_up(world, bank, refund):
    phone = await Phone.ring(world)
    phone.answer("Hello.")
    await phone.exchange("refund", "Done.", refund, "A1", 40)
    await world.advance(100)  # A call is not idle.
    phone.speech.caller_said("a story")
    phone.speech.agent_said("Once.")
    heard = phone.speech.interrupt()
    phone.speech.caller_said("stop")
    heard("There")
    phone.answer("Stopped.")
    await phone.call.close()
    await world.settle()
    transcript = await phone.transcript()
    assert [text for _, text in said(transcript)] == [
        *("Hello.", "refund", "Done.", "a story", "Once. There", "stop", "Stopped.")
    ]
    assert (answers(transcript), bank.paid) == (["applied"], [40])
    assert [(each.id, each.outcome) for each in await world.sp.runs()] == [(phone.call.run, "left")]


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_barge_in_leaves_a_tool_running_and_its_outcome_unseen(world, bank, refund, is_cancelled):
    phone, late = await Phone.ring(world), []
    bank.answers.clear()
    phone.speech.caller_said("refund")
    using = asyncio.create_task(phone.use(refund, "A1", 40, on_late=late.append))
    await bank.reached.wait()
    phone.speech.interrupt()("")
    if is_cancelled:
        using.cancel()
    await world.settle()
    bank.answers.set()
    await world.settle()
    told = late if is_cancelled else [await using]
    assert [each.status for each in told] == ["in_doubt", "applied"][not is_cancelled :]
    assert "not done a second time" in str(await phone.exchange("refund", "Done.", refund, "A1", 40))
    assert bank.paid == [40]
    await phone.exchange("another", "Done.", refund, "A1", 40)
    assert bank.paid == [40, 40]


async def test_a_decision_waits_for_a_pause_and_comes_again_if_nothing_of_it_was_heard(world, bank, refund):
    phone = await Phone.ring(world)
    await phone.exchange("refund", "I have asked.", refund, "A1", 400)
    phone.speech.caller_speaking(True)
    await decide(world.sp)
    await world.advance(5)
    assert (bank.paid, phone.announced) == ([400], [])
    phone.speech.caller_speaking(False)
    await world.advance(1)
    assert answers(phone.announced[0]) == ["applied"]
    await phone.exchange("hello?", "Yes.")
    await world.advance(1)
    phone.answer("It is approved.")
    await world.advance(1)
    assert (len(phone.announced), said(await phone.transcript())[-1]) == (2, ("assistant", "It is approved."))


async def test_a_decision_after_the_call_acts_and_the_next_call_cannot_repeat_it(world, bank, refund):
    first = await Phone.ring(world, customer="c-1")
    await first.exchange("refund", "I have asked.", refund, "A1", 400)
    first.call.state["order"] = "A1"
    await first.call.close()
    await decide(world.sp)
    await world.advance(5)
    assert (bank.paid, first.announced) == ([400], [])

    second = await Phone.ring(world, customer="c-1")
    assert (second.call.run, second.call.state) == (first.call.run, {"order": "A1"})
    assert answers(second.restored) == ["awaiting_approval", "applied"]
    assert (await second.exchange("refund", "Done.", refund, "A1", 400)).status == "applied"
    assert (bank.paid, await world.sp.reviews.list()) == ([400], [])


async def test_a_call_whose_process_died_carries_on_before_the_lease_has_lapsed(world, bank, refund):
    first = await Phone.ring(world, customer="c-1")
    first.call.state["order"] = "A1"
    await first.exchange("hello", "Hello.")
    first.speech.caller_said("refund")
    await first.use(refund, "A1", 40)
    await world.crash()

    second = await Phone.ring(world, customer="c-1")
    assert ([text for _, text in said(second.restored)], second.call.state) == (
        ["hello", "Hello.", "refund"],
        {"order": "A1"},
    )
    await world.advance(10)
    assert (await second.exchange("refund", "Done.", refund, "A1", 40)).status == "applied"
    assert (bank.paid, second.call.run) == ([40], first.call.run)


@pytest.mark.parametrize("is_same_process", [True, False])
async def test_a_second_call_takes_over_from_one_that_has_not_noticed_the_drop(world, bank, refund, is_same_process):
    first = await Phone.ring(world, None if is_same_process else await other_process(world), customer="c-1")
    await first.exchange("hello", "Hello.")
    first.speech.caller_said("are you there")
    await world.settle()
    second = await Phone.ring(world, customer="c-1")
    assert (await second.exchange("refund", "Done.", refund, "A1", 40)).status == "applied"
    assert (first.is_disconnected, second.is_disconnected) == (True, False)
    assert (await first.use(refund, "A1", 41)).status == "not_started"
    assert [text for _, text in said(await second.transcript())] == [
        *("hello", "Hello.", "are you there", "refund", "Done.")
    ]


async def test_a_caller_who_is_verified_midway_joins_their_conversation(world, bank, refund, verify):
    await world.sp.profiles.put("c-1", flags=["vip"])
    first = await Phone.ring(world, customer="c-1")
    first.call.state["order"] = "A1"
    first.speech.caller_said("refund")
    await first.use(refund, "A1", 40)
    await first.call.close()

    second = await Phone.ring(world)
    second.call.state["tries"] = 1
    await second.exchange("I was cut off", "Your PIN?")
    anonymous = second.call.run
    assert (second.restored, second.call.context.profile) == ([], None)
    second.speech.caller_said("1234")
    await second.use(verify, "1234")
    assert (second.call.run, second.call.state) == (first.call.run, {"order": "A1", "tries": 1})
    assert (second.call.context.profile["flags"], "vip" in str(second.restored)) == (["vip"], True)
    assert (await second.use(refund, "A1", 40)).status == "applied"
    second.answer("It was done.")
    assert [text for _, text in said(await second.transcript())] == [
        *("refund", "I was cut off", "Your PIN?", "1234", "It was done.")
    ]
    with pytest.raises(CustomerMismatch):
        await second.call.identify("c-2")
    await second.call.close()
    await world.settle()
    assert bank.paid == [40]
    assert {each.id: (each.customer, each.outcome) for each in await world.sp.runs()} == {
        anonymous: ("c-1", "left"),
        first.call.run: ("c-1", None),
    }
    total = (await world.sp.report()).total
    assert (total.runs, total.outcomes, total.repeat_contacts.count) == (1, {}, 0)


async def test_an_action_from_before_verification_is_neither_asked_twice_nor_left_untold(world, bank, refund):
    @world.sp.tool
    async def verify() -> None:
        await current_turn().identify("c-1")

    phone = await Phone.ring(world)
    await phone.exchange("refund", "I have asked.", refund, "A1", 400)
    await phone.exchange("1234", "Thanks.", verify)
    await phone.exchange("refund", "Not yet.", refund, "A1", 400)
    await decide(world.sp)
    await world.advance(1)
    assert (phone.call.customer, bank.paid, answers(phone.announced[0])) == ("c-1", [400], ["applied"])
    phone.answer("It is approved.")
    await world.settle()
    assert said(await phone.transcript())[-1] == ("assistant", "It is approved.")


async def test_a_calls_labels_outcome_and_usage_are_its_runs_also_after_its_last_turn(world):
    conversation(world.sp, "support")
    phone = await Phone.ring(world, customer="c-1", labels={"channel": "voice"})
    phone.call.usage(model="small", input_tokens=1)
    phone.call.finish(outcome="resolved")
    await phone.exchange("thanks", "Goodbye")
    await world.settle()
    phone.call.usage(model="small", input_tokens=2)
    await phone.call.close()
    await world.settle()

    (run,) = await world.sp.runs(outcome="resolved", labels={"channel": "voice"})
    assert run.usage["small"].input_tokens == 3


async def test_a_silent_call_has_its_labels_and_too_many_cost_no_words(world, caplog):
    conversation(world.sp, "support")
    labels = dict.fromkeys("abcdefgh", "1")
    silent = await Phone.ring(world, customer="c-1", labels=labels)
    silent.answer("Hello?")
    await silent.call.close()
    await world.settle()
    assert [each.labels for each in await world.sp.runs()] == [labels]

    phone = await Phone.ring(world, customer="c-1", labels={"a": "2", "ninth": "1"})
    await phone.exchange("help", "Yes.")
    await world.settle()
    assert [each.labels for each in await world.sp.runs()] == [labels | {"a": "2"}]
    assert ("user", "help") in said(await phone.transcript()) and "lacks ['ninth']" in caplog.text


async def test_finish_outlasts_later_words_and_the_next_call_starts_afresh(world):
    class State(BaseModel):
        order: str = ""

    conversation(world.sp, "support", state=State)
    first = await Phone.ring(world, customer="c-1")
    first.call.state.order = "A1"
    first.call.finish("refunded", summary="A kettle.")
    await first.exchange("thanks", "Anything else?")
    first.speech.caller_said("bye")
    await first.call.close()
    await world.settle()
    second = await Phone.ring(world, customer="c-1")
    assert (second.call.state, said(second.restored)) == (State(), [])
    assert [(each.id, each.summary) for each in second.call.context.recent] == [(first.call.run, "A kettle.")]


@pytest.mark.parametrize("is_in_turn", [True, False])
async def test_without_kafka_the_call_goes_on_and_no_tool_is_made(world, bank, refund, is_in_turn):
    phone = await Phone.ring(world, customer="c-1")
    if not is_in_turn:
        await world.stop("kafka")
    phone.speech.caller_said("refund")
    await world.settle()
    await world.stop("kafka")
    using = asyncio.create_task(phone.use(refund, "A1", 40))
    await world.advance(21)
    assert str(using.result()).startswith("not_started: refund was not carried out, as it cannot be recorded")
    phone.answer("I cannot just now.")
    await phone.exchange("oh", "Sorry.")
    await world.start("kafka")
    await world.advance(10)
    assert [text for _, text in said(await phone.transcript())] == ["refund", "I cannot just now.", "oh", "Sorry."]
    assert (bank.paid, await world.sp.reviews.list()) == ([], [])
    assert ((await phone.exchange("now?", "Done.", refund, "A1", 40)).status, bank.paid) == ("applied", [40])


async def test_a_model_that_was_asked_before_the_earlier_call_was_restored_cannot_repeat_it(world, bank, refund):
    first = await Phone.ring(world, customer="c-1")
    await first.exchange("refund", "Done.", refund, "A1", 40)
    await first.call.close()
    second = Phone(world, customer="c-1")
    assert "earlier call" in str(await second.exchange("refund", "Let me see.", refund, "A1", 40))
    assert (bank.paid, answers(second.restored)) == ([40], ["applied"])


async def test_the_call_acquires_its_run_again_and_tells_a_decision_that_it_missed(world, bank, refund):
    phone = await Phone.ring(world, customer="c-1")
    await phone.exchange("refund", "I have asked.", refund, "A1", 400)
    acquire, phone.call.owners.acquire = phone.call.owners.acquire, lambda *_: asyncio.sleep(0)
    await world.stop("redis")
    await world.start("redis")
    await world.advance(10)
    await decide(world.sp)
    await world.advance(10)
    assert (bank.paid, phone.announced) == ([400], [])  # The worker made it.
    phone.call.owners.acquire = acquire
    await world.advance(2)
    await until(lambda: phone.announced)
    phone.answer("It is approved.")
    assert said(await phone.transcript())[-1] == ("assistant", "It is approved.")


async def test_a_tool_that_outlasts_the_call_still_has_it_and_its_state_is_saved(world, bank, refund):
    @world.sp.tool
    async def pay() -> None:
        await bank.refund("A1", 40)
        current_call().state["paid"] = True

    phone = await Phone.ring(world, customer="c-1")
    bank.answers.clear()
    using = asyncio.create_task(phone.use(pay))
    await bank.reached.wait()
    phone.call.hang_up()
    await world.settle()
    bank.answers.set()
    await world.advance(2)
    assert ((await using).status, await world.sp.state(phone.call.run)) == ("applied", {"paid": True})


async def test_an_erasure_covers_the_part_before_verification_and_a_call_that_goes_on(world, refund, verify):
    phone = await Phone.ring(world)
    phone.call.state["name"] = "secret"
    await phone.exchange("my secret", "Your PIN?")
    anonymous = phone.call.run
    await phone.exchange("1234", "Thanks.", verify, "1234")
    verified = phone.call.run
    erasing = asyncio.create_task(world.sp.erase("c-1", actor="operator"))
    await world.advance(5)
    await erasing
    await world.advance(5)
    await phone.exchange("hello", "Hello.")
    assert (said(await phone.transcript()), phone.call.state) == ([("user", "hello"), ("assistant", "Hello.")], {})
    for run in anonymous, verified:
        with pytest.raises(RunErased):
            await world.sp.transcript(run)


async def test_a_call_that_could_not_write_does_not_take_over_from_a_later_one(world, refund):
    await world.stop("kafka")
    first = Phone(world, await other_process(world), customer="c-1")
    first.speech.caller_said("hello")
    await world.advance(5)
    await world.start("kafka")
    second = await Phone.ring(world, customer="c-1")
    await world.advance(5)
    assert (first.is_disconnected, second.is_disconnected) == (True, False)


async def test_a_state_that_cannot_be_stored_loses_no_words(world, refund, caplog):
    phone = await Phone.ring(world)
    phone.call.state["socket"] = object()
    await phone.exchange("hello", "Hello.")
    assert (len(said(await phone.transcript())), "was not saved" in caplog.text) == (2, True)


async def test_closing_the_client_stores_a_call_that_is_still_open(world):
    sp = await other_process(world)
    phone = await Phone.ring(world, sp, customer="c-1")
    phone.speech.caller_said("hello")
    phone.speech.agent_said("Hel")
    await sp.__aexit__()
    assert said(await phone.transcript()) == [("user", "hello"), ("assistant", "Hel")]
    await sp.__aenter__()


async def test_a_name_with_a_handler_of_its_own_is_refused(world):
    @world.sp.conversation("support")
    async def support(turn):
        return "hello"

    with pytest.raises(InvalidArgument, match="handler of its own"):
        Phone(world)
