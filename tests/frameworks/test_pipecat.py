"""What is particular to Pipecat, on its real pipeline."""

import asyncio
import enum
import importlib
import sys

import pytest
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService

from safepoint import InvalidArgument
from safepoint.integrations.pipecat import attach, current_call
from tests.conversations.desk import answers, decide, said
from tests.frameworks.model import PAUSE, Call, support_script
from tests.frameworks.pipecat_driver import Phone
from tests.frameworks.test_scenarios import eventually


@pytest.fixture
async def ring(world, model, bank):
    phones = []

    async def start(functions=(), prepare=lambda _: None, llm=None, **options):
        phones.append(phone := Phone(model, functions, **llm or {}))
        prepare(phone.llm)
        phone.call = await attach(world.sp, "support", phone.worker, **options)
        await phone.run()
        return phone

    yield start
    bank.answers.set()
    for phone in phones:
        await phone.hang_up()


async def asks(world, phone, text, reply):
    before = len(phone.spoken)
    await phone.say(text)
    await eventually(world, lambda: reply in " ".join(phone.spoken[before:]) and phone.call.speech.exchange is None)


def tool_answers(model):
    return [each["content"] for each in model.shown[-1] if each["role"] == "tool"]


async def test_a_call_is_stored_from_its_greeting_and_ends_at_hang_up(world, ring, bank):
    phone = await ring(tools=[world.sp.tool(bank.refund)])
    await phone.worker.queue_frame(frames.TTSSpeakFrame("Hello."))
    await eventually(world, lambda: phone.spoken and phone.call.speech.exchange is None)
    for _ in range(2):  # The first was heard to its end, so the second is another.
        await asks(world, phone, "refund 40", "is applied")
    await phone.worker.queue_frame(frames.LLMMessagesAppendFrame([{"role": "user", "content": "typed"}], run_llm=True))
    await eventually(world, lambda: "You said typed." in phone.spoken)
    await phone.hang_up()
    await world.settle()
    assert [text for _, text in said(await world.sp.transcript(phone.call.run))] == [
        *("Hello.", *["refund 40", "Your refund is applied."] * 2, "typed", "You said typed.")
    ]
    assert (bank.paid, (await world.sp.show(phone.call.run)).outcome) == ([40, 40], "left")


async def test_the_context_is_there_at_the_first_word_of_a_verified_caller_only(world, ring, model):
    await world.sp.profiles.put("c-1", flags=["vip"])
    await asks(world, await ring(), "hello", "You said")
    await asks(world, await ring(customer="c-1"), "hello", "You said")
    assert ["vip" in str(each) for each in model.shown] == [False, True]
    assert [each["role"] for each in model.shown[1]] == ["system", "assistant", "tool", "user"]


async def test_a_tool_finds_the_caller_by_their_number_with_the_resolver(world, ring, model):
    @world.sp.profiles.resolver
    async def owner(address):
        return {"+447700900456": "c-8"}.get(address)

    @world.sp.tool(read_only=True)
    async def verify(pin: str) -> str:
        hint = await world.sp.contacts.context("call-1", address="sip:+447700900456@pbx")
        await current_call().identify(hint.customer)
        return "verified"

    await world.sp.profiles.put("c-8", flags=["vip"])
    model.script = lambda shown: [Call("verify", {"pin": "1"})] if shown[-1]["content"] == "pin" else ["Thank you."]
    phone = await ring(tools=[verify])
    await asks(world, phone, "pin", "Thank you.")
    assert (phone.call.customer, phone.call.context.profile) == ("c-8", {"flags": ["vip"]})


async def test_a_caller_who_rings_back_is_verified_in_a_tool_and_takes_over(world, ring, model, bank):
    @world.sp.tool(read_only=True)
    async def verify(pin: str) -> str:
        await current_call().identify("c-1")
        return "verified"

    model.script = lambda shown: (
        [Call("verify", {"pin": "1"})] if shown[-1]["content"] == "pin" else support_script(shown)
    )
    tools = [verify, world.sp.tool(approve=True)(bank.refund)]
    first = await ring(tools=tools, customer="c-1")
    await asks(world, first, "refund 400", "awaiting approval")
    second = await ring(tools=tools)
    await asks(world, second, "pin", "verified")
    assert [each["content"] for each in model.shown[-1] if each["role"] == "user"] == ["refund 400", "pin"]
    await eventually(world, first.running.done)
    await decide(world.sp)
    await eventually(world, lambda: "Your refund is applied." in second.spoken)
    assert (bank.paid, second.call.run) == ([400], first.call.run)


@pytest.mark.parametrize("cause", ["barge-in", "time-out"])
async def test_the_model_is_never_told_that_a_started_tool_was_cancelled(world, ring, model, bank, cause):
    phone = await ring(tools=[world.sp.tool(bank.refund)], llm={"function_call_timeout_secs": 20})
    bank.answers.clear()
    await phone.say("refund 40")
    await eventually(world, bank.reached.is_set)
    if cause == "time-out":
        await world.advance(21)
        await eventually(world, lambda: phone.spoken and phone.call.speech.exchange is None)
    await asks(world, phone, "hello", "You said")
    assert "still under way" in tool_answers(model)[0]
    bank.answers.set()
    await world.settle()
    await asks(world, phone, "refund 40", "is applied")
    assert (tool_answers(model)[0].startswith("applied"), bank.paid) == (True, [40])


async def test_an_outcome_whose_telling_was_talked_over_is_not_repeated(world, ring, model, bank):
    phone = await ring(tools=[world.sp.tool(bank.refund)])
    model.script = lambda shown: ["Right. ", "Your ", PAUSE] if shown[-1]["role"] == "tool" else support_script(shown)
    await phone.say("refund 40")
    await eventually(world, lambda: phone.spoken)
    model.script = support_script
    await asks(world, phone, "I said refund 40", "is applied")
    assert (bank.paid, said(await world.sp.transcript(phone.call.run))[1]) == ([40], ("assistant", "Right."))


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("is_direct", [True, False])
async def test_a_function_that_answers_by_callback_is_recorded_and_not_run_again_after_a_kill(
    world, ring, model, bank, is_ours, is_direct
):
    paid, went_on = [], []

    async def refund(params: FunctionCallParams, order: str, amount: float) -> None:
        paid.append(amount)
        await bank.answers.wait()
        await params.result_callback({"refunded": amount})
        went_on.append(amount)

    async def handle(params: FunctionCallParams) -> None:
        await refund(params, **params.arguments)

    fn = refund if is_direct else handle
    fn = world.sp.tool(name="refund")(fn) if is_ours else fn
    given = {"functions": [fn]} if is_direct else {"prepare": lambda llm: llm.register_function("refund", fn)}
    first = await ring(customer="c-1", **given)
    await asks(world, first, "refund 40", "is applied" if is_ours else '{"refunded": 40}')
    assert ("40" in (await world.sp.transcript(first.call.run))[2]["content"], went_on) == (True, [40])
    bank.answers.clear()
    await first.say("refund 41")
    await eventually(world, lambda: len(paid) == 2)
    await world.crash()
    await first.hang_up()
    await world.advance(10)

    await asks(world, await ring(customer="c-1", **given), "refund 41", "in doubt")
    assert (paid, len(await world.sp.reviews.list())) == ([40, 41], 1)


async def test_without_kafka_the_agent_still_speaks_and_says_that_it_cannot_act(world, ring, bank):
    await world.stop("kafka")
    phone = await ring(tools=[world.sp.tool(bank.refund)])
    await asks(world, phone, "hello", "You said hello.")
    await phone.say("refund 40")
    await eventually(world, lambda: phone.call.speech.exchange and phone.call.speech.exchange.tools)
    await world.advance(6)
    await eventually(world, lambda: "Your refund is not started." in phone.spoken)
    await world.start("kafka")
    await world.advance(2)
    await asks(world, phone, "refund 40", "is applied")
    transcript = await world.sp.transcript(phone.call.run)
    assert (bank.paid, len(said(transcript)), answers(transcript)) == ([40], 6, ["applied"])


async def test_tools_are_added_to_those_of_the_context(world, ring):
    class Reason(enum.Enum):
        BROKEN = "broken"

    async def end_call(params: FunctionCallParams):
        """Hang up."""

    @world.sp.tool
    async def complain(reason: Reason, note: str = "") -> None:
        """Lodge a complaint."""

    offered = (await ring([end_call], tools=[complain])).context.tools
    assert [each.function for each in offered.direct_functions] == [end_call]
    schema = offered.standard_tools[1]
    assert (schema.description, schema.required) == ("Lodge a complaint.", ["reason"])
    assert schema.properties["reason"]["enum"] == ["broken"]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [each for each in sys.modules if each.startswith("safepoint.integrations.pipecat")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pipecat.frames", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'safepoint\[pipecat\]'"):
        importlib.import_module("safepoint.integrations.pipecat")


async def test_what_cannot_work_is_refused_at_attachment(world, model):
    @world.sp.tool(approve=True)
    async def refund(params: FunctionCallParams, amount: float) -> None:
        await params.result_callback(amount)

    @world.sp.tool
    async def untyped(params, amount: float) -> None: ...

    pair = LLMContextAggregatorPair(LLMContext())
    for worker, tools, cause in [
        *[  # Neither connects until its pipeline starts.
            (PipelineWorker(Pipeline([pair.user(), service(api_key="none"), pair.assistant()])), [], "speech-to-speech")
            for service in (OpenAIRealtimeLLMService, OpenAILiveLLMService)
        ],
        (Phone(model, [refund]).worker, [], "after the call has ended"),
        (Phone(model, [untyped]).worker, [], "Annotate the first parameter"),
        (Phone(model).worker, [asyncio.sleep], "takes `@sp.tool` functions"),
        (PipelineWorker(Pipeline([])), [], "must have an LLM service"),
        (Pipeline([]), [], "takes the call's PipelineWorker"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await attach(world.sp, "support", worker, tools=tools)
    assert await world.sp.runs() == []
