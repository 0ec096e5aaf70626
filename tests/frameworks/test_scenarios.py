"""What holds for an agent in every framework, in a chat and in a call."""

import asyncio
import functools

import pytest

from tests.conversations.desk import answers, decide, said
from tests.frameworks.drivers import NAMES, driver_class
from tests.frameworks.model import STORY_START, Call, problem_with, support_script, text_of
from tests.support.waiting import until


@pytest.fixture(params=NAMES)
async def connect(request, world, model, bank):
    """Return a function that starts an agent whose one tool has the given options, and returns its customer."""
    started = []

    async def start(decorator=lambda tool: tool, **options):
        started.append(driver_class(request.param)(world, model, [decorator(world.sp.tool(**options)(bank.refund))]))
        await started[-1].start()
        return started[-1]

    yield start
    bank.answers.set()
    model.goes_on.set()
    for driver in started:
        await driver.close()


async def eventually(world, condition):
    async def holds():
        await world.settle()
        return condition()

    await until(holds, 20)


def hears(customer, text, times=1):
    return eventually(customer.world, lambda: " ".join(customer.heard().split()).count(text) >= times)


async def ask_for_a_refund_that_hangs(customer, bank):
    bank.answers.clear()
    await customer.say("refund 40")
    await eventually(customer.world, bank.reached.is_set)


async def transcript(world):
    await world.settle()
    (run,) = await world.sp.runs()
    return await world.sp.transcript(run.id)


async def settle_as_applied(world):
    await world.settle()
    (review,) = await world.sp.reviews.list()
    await world.sp.settle(review.run, "refund#1", "applied", {"refunded": 40}, actor="supervisor")


def customers_words(messages):
    return [text_of(each) for each in messages if each["role"] == "user"]


async def test_the_model_is_shown_the_earlier_turns_once_also_after_a_kill(world, connect, model, bank):
    customer = await connect()
    await customer.say("refund 40")
    await hears(customer, "Your refund is applied.")
    await world.advance(1)
    await customer.crash()
    await customer.say("thanks")
    await hears(customer, "You said thanks.")

    roles = [each["role"] for each in model.shown[-1] if each["role"] not in ("system", "developer")]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert (bank.paid, answers(await transcript(world))) == ([40], ["applied"])


async def test_a_kill_inside_an_idempotent_tool_sends_it_again_under_its_key(world, connect, model, bank):
    customer = await connect(idempotent=True)
    await ask_for_a_refund_that_hangs(customer, bank)
    bank.answers = type(bank.answers)()  # The first request is never answered.
    bank.answers.set()
    await customer.crash()
    if not customer.has_message_ids and "is applied" not in customer.heard():
        await customer.repeat()
    await hears(customer, "Your refund is applied.")

    first, second = bank.requests
    assert (first, await world.sp.reviews.list()) == (second, [])
    if customer.has_message_ids:
        assert len(model.shown) == 2  # The call of the model that had finished was not made again.


async def test_a_kill_inside_any_other_tool_goes_to_a_person_and_pays_once(world, connect, bank):
    customer = await connect()
    await ask_for_a_refund_that_hangs(customer, bank)
    await customer.crash()
    bank.answers.set()
    await customer.repeat()
    await hears(customer, "Your refund is in doubt.")

    await settle_as_applied(world)
    await hears(customer, "Your refund is applied.")
    assert bank.paid == [40]


async def test_barge_in_neither_cancels_a_tool_nor_repeats_it(world, connect, bank):
    customer = await connect()
    await ask_for_a_refund_that_hangs(customer, bank)
    await customer.barge_in()
    await customer.say("I said refund 40")
    await world.settle()
    bank.answers.set()
    await hears(customer, "Your refund is applied.")

    assert (bank.paid, await world.sp.reviews.list()) == ([40], [])
    assert set(answers(await transcript(world))) == {"applied"}


def one_at_a_time(tool):
    lock = asyncio.Lock()

    @functools.wraps(tool)
    async def call(*args, **kwargs):
        async with lock:
            return await tool(*args, **kwargs)

    return call


async def test_each_call_in_one_answer_is_told_of_an_unseen_action_though_they_run_in_order(
    world, connect, model, bank
):
    def script(shown):
        if text_of(shown[-1]) == "both":
            return [Call("refund", {"order": "A-17", "amount": amount}) for amount in (41, 42)]
        if "not_started" in text_of(shown[-1]):  # It has read that, so this call is new.
            return [Call("refund", {"order": "B-2", "amount": 7})]
        return support_script(shown)

    model.script, customer = script, await connect(one_at_a_time)
    await ask_for_a_refund_that_hangs(customer, bank)
    await customer.barge_in()
    await customer.say("both")
    await world.settle()
    bank.answers.set()
    await hears(customer, "Your refund is applied.")
    assert bank.paid == [40, 7]


async def test_barge_in_leaves_only_what_was_heard(world, connect, model):
    customer = await connect()
    await customer.say("tell a story")
    await hears(customer, STORY_START)
    await customer.barge_in(STORY_START)
    model.goes_on.set()
    await customer.say("stop")
    await hears(customer, "You said stop.")

    for messages in model.shown[-1], await transcript(world):
        spoken = [text_of(each).strip() for each in messages if each["role"] == "assistant"]
        assert (customers_words(messages), spoken[0]) == (["tell a story", "stop"], STORY_START)
    assert "kettle" not in customer.heard()


async def test_a_repeated_message_pays_once(world, connect, model, bank):
    customer = await connect()
    await ask_for_a_refund_that_hangs(customer, bank)
    await customer.repeat()
    await world.settle()
    bank.answers.set()
    await hears(customer, "Your refund is applied.")

    if customer.has_message_ids:
        await customer.crash()
        await customer.repeat()
        assert said(await transcript(world)) == [("user", "refund 40"), ("assistant", "Your refund is applied.")]
        assert len(model.shown) == 2
    assert bank.paid == [40]


@pytest.mark.parametrize(
    ("decision", "options", "outcome", "paid"),
    [
        ("approve", {}, "applied", [400]),
        ("override", {"value": {"order": "A-17", "amount": 250}, "note": "Half was used."}, "applied", [250]),
        ("override", {"note": "It was not ours."}, "refused", []),
    ],
    ids=["approved", "changed", "refused"],
)
async def test_a_decision_after_a_further_message_acts_and_is_told(
    world, connect, model, bank, decision, options, outcome, paid
):
    customer = await connect(approve=True)
    await customer.say("refund 400")
    await hears(customer, "Your refund is awaiting approval.")
    await customer.say("hello")
    await hears(customer, "You said hello.")
    await world.settle()
    assert bank.paid == []

    await decide(world.sp, decision, **options)
    await hears(customer, f"Your refund is {outcome}.")
    assert (bank.paid, customers_words(model.shown[-1])) == (paid, ["refund 400", "hello"])
    assert answers(await transcript(world)) == ["awaiting_approval", outcome]


async def test_a_tool_in_doubt_starts_nothing_new_until_a_person_settles_it(world, connect, bank):
    customer = await connect()
    bank.error = ConnectionError("The line dropped.")
    await customer.say("refund 40")
    await hears(customer, "Your refund is in doubt.")
    bank.error = None
    await customer.say("refund 41")
    await hears(customer, "Your refund is in doubt.", times=2)

    await settle_as_applied(world)
    await hears(customer, "Your refund is applied.")
    assert bank.paid == [40]


def test_the_scripted_model_refuses_what_an_endpoint_would():
    user, answer = {"role": "user", "content": "hi"}, {"role": "tool", "tool_call_id": "a", "content": "done"}
    call = {"role": "assistant", "tool_calls": [{"id": "a"}]}
    assert problem_with([user, call, answer, user]) is None
    for history in [call], [call, user, answer], [user, answer], [call, answer, answer], [call, answer, call, answer]:
        assert problem_with(history)


async def test_each_call_of_the_model_is_counted_once(world, connect, model):
    customer = await connect()
    await customer.say("refund 40")
    await hears(customer, "Your refund is applied.")
    await world.advance(1)
    await customer.crash()
    await customer.say("thanks")
    await hears(customer, "You said thanks.")

    async def counted():
        await world.advance(1)
        return [each for run in await world.sp.runs() for each in run.usage.values() if each.calls >= 3]

    (usage,) = await until(counted, 20)
    assert usage.calls == len(model.shown) == 3
    assert usage.cost is None
    if "pydantic" not in type(customer).__module__:  # Its test model estimates its tokens.
        assert (usage.input_tokens, usage.output_tokens) == (21, 9)
