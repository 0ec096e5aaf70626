"""What the Pydantic AI adapter does beyond the scenarios that all adapters share."""

import asyncio
import sys

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    DeferredToolRequests,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.usage import RequestUsage

from safepoint import InvalidArgument, current_turn
from safepoint.integrations.pydantic_ai import conversation, history
from tests.conversations.desk import Chat, answers, decide, said
from tests.frameworks.model import PAUSE, Call, ScriptedModel
from tests.frameworks.pydantic_ai_driver import pydantic_model

PNG = BinaryContent(b"\x89PNG\xff", media_type="image/png")


def calls(tool, *before, **arguments):
    """Return a script that calls a tool for any message but "hello", and then repeats the tool's answer."""

    def script(shown):
        last = shown[-1]
        return (
            [last["content"]]
            if last["role"] == "tool" or last["content"] == "hello"
            else [*before, Call(tool, arguments)]
        )

    return script


def chat_with(world, model, script=None, options=None, **agent):
    model.script = script or model.script
    conversation(world.sp, "support", Agent(pydantic_model(model), **agent), **options or {})
    return Chat(world.sp)


async def last_reply(world, run):
    await world.settle()
    return said(await world.sp.transcript(run))[-1][1]


async def kill(world):
    await world.settle()
    await world.crash("worker")
    await world.crash()
    await world.advance(60)


async def chunks_of(world):
    """Return a list that fills with what listeners get."""
    found = []

    async def listen():
        async for item in (await world.client()).listen("support", "chat-1"):
            found.append(item.value if item.kind == "chunk" else item.kind)

    task = asyncio.create_task(listen())
    await world.settle()
    return found, task


# --- History ---


async def test_prompts_and_instructions_reach_the_model_once_in_every_turn_and_are_not_stored(world, model, bank):
    agent = Agent(pydantic_model(model), system_prompt="Be kind.", tools=[world.sp.tool(bank.refund)])
    agent.system_prompt(dynamic=True)(lambda ctx: f"Dynamic {ctx.deps}.")
    agent.instructions(lambda ctx: f"Turn {ctx.deps}.")

    async def deps(turn):
        return turn.number

    conversation(world.sp, "support", agent, deps=deps)
    chat = Chat(world.sp)
    await chat.say("refund 4")
    reply = await chat.say("hello")
    told = [each["content"] for each in model.shown[-1] if each["role"] == "system"]
    assert told == ["Turn 2.", "Be kind.", "Dynamic 2."]
    stored = await history(world.sp, reply.run)
    assert [part.part_kind for each in stored for part in each.parts] == [
        *("user-prompt", "tool-call", "tool-return", "text"),
        *("user-prompt", "text"),
    ]
    assert (stored[1].model_name, "Turn 1." in repr(stored)) == ("scripted", False)
    parts = (await world.sp._history(reply.run, None))._parts
    assert [(len(each.kept), each.replaces) for each in parts] == [(3, False), (1, False)]


async def test_an_event_is_not_told_as_a_tool_that_has_gone(world, model):
    reply = await chat_with(world, model).say("hello")
    await world.sp.signal(reply.run, "shipped", 1)
    assert await last_reply(world, reply.run) == "The tool said The signal shipped has arrived, with: 1"


async def test_a_history_processors_summary_replaces_the_history(world, model):
    def summarise(messages):
        summary = ai.ModelRequest([ai.SystemPromptPart("Summary.")])
        return [summary, messages[-1]] if messages[-1].parts[-1].content == "two" else messages

    chat = chat_with(world, model, system_prompt="Be kind.", capabilities=[ProcessHistory(summarise)])
    for text in "one", "two", "three":
        await chat.say(text)
    assert [each["content"] for each in model.shown[-1]] == ["Be kind.", "Summary.", "two", "You said two.", "three"]


async def test_content_parts_reach_the_model_and_a_bad_one_fails_no_turn(world):
    def answer(messages, info):
        shown.append(messages[0].parts[0].content)
        return ai.ModelResponse([ai.TextPart("Seen.")])

    shown, bad = [], {"type": "image_url", "image_url": {"url": "data:broken"}}
    conversation(world.sp, "support", Agent(FunctionModel(answer)))
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (PNG.data_uri, "https://example.com/photo")]
    chat = Chat(world.sp)
    await chat.say([{"type": "text", "text": "Look"}, *images, bad])
    assert (await chat.say("Well?")).value == "Seen."
    for text, inline, linked, unread in shown:
        assert (text, inline.data, linked.url) == ("Look", PNG.data, "https://example.com/photo")
        assert "data:broken" in unread


async def test_a_structured_output_is_the_reply_as_json_and_no_effect(world, model):
    class Ticket(BaseModel):
        queue: str

    chat = chat_with(world, model, lambda shown: [Call("final_result", {"queue": "billing"})], output_type=Ticket)
    await chat.say("one")
    reply = await chat.say("two")
    assert (reply.value, answers(await world.sp.transcript(reply.run))) == ({"queue": "billing"}, [])
    assert [each["role"] for each in model.shown[-1]] == ["user", "assistant", "tool", "user"]


# --- Models ---


def whole(messages, info):
    return ai.ModelResponse([ai.TextPart("Whole.")], usage=RequestUsage(input_tokens=7, output_tokens=2))


class Shouting(WrapperModel):
    async def request(self, *request):
        return whole(None, None)


@pytest.mark.parametrize(
    "make",
    [
        lambda streaming: FunctionModel(whole),
        lambda streaming: FallbackModel(FunctionModel(whole), streaming),
        Shouting,
    ],
    ids=["plain", "fallback", "wrapper"],
)
async def test_a_model_that_cannot_stream_answers_whole_and_has_a_span(world, model, make):
    conversation(world.sp, "support", Agent(make(pydantic_model(model))))
    assert (await Chat(world.sp).say("hi")).value == "Whole."
    (span,) = [
        each.attributes for each in await world.spans() if each.attributes.get("gen_ai.operation.name") == "chat"
    ]
    assert (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.output_tokens"]) == (7, 2)


async def test_a_turn_that_runs_again_says_its_recorded_text_again(world, model, bank):
    def script(shown):
        return (
            ["Done", PAUSE, "."]
            if shown[-1]["role"] == "tool"
            else calls("refund", "One ", "moment.", order="A", amount=4)(shown)
        )

    async def on_event(ctx, event):
        events.append(event.event_kind)

    events = []
    chat = chat_with(world, model, script, tools=[world.sp.tool(bank.refund)], capabilities=[Hooks(event=on_event)])
    heard, listener = await chunks_of(world)
    reply = await chat.say("refund", wait=0)
    await kill(world)
    listener.cancel()
    assert (heard[:3], heard[-3:]) == (["One ", "moment.", "Done"], ["restart", "One moment.", "Done"])
    model.goes_on.set()
    await world.settle()
    spoken = [text for _, text in said(await world.sp.transcript(reply.run))]
    assert (spoken, bank.paid, "part_start" in events) == (["refund", "One moment.", "Done."], [4], True)


# --- Tools ---


REGISTRATIONS = {
    "list": lambda fn: ("refund", {"tools": [fn]}),
    "tool": lambda fn: ("pay", {"tools": [Tool(fn, name="pay")]}),
    "prefixed": lambda fn: ("bank_refund", {"toolsets": [FunctionToolset([fn]).prefixed("bank")]}),
    "renamed": lambda fn: ("pay", {"toolsets": [FunctionToolset([fn]).renamed({"pay": "refund"})]}),
    "dynamic": lambda fn: ("refund", {"toolsets": [lambda ctx: FunctionToolset([fn])]}),
}


class Refund(BaseModel):
    amount: int


@pytest.mark.parametrize("how", REGISTRATIONS)
async def test_a_safepoint_tool_with_a_context_is_one_action_however_it_is_registered(world, model, how):
    @world.sp.tool(approve=True)
    async def refund(ctx: RunContext[str], request: Refund) -> str:
        return f"{request.amount} to {ctx.deps}"

    name, agent = REGISTRATIONS[how](refund)
    chat = chat_with(world, model, calls(name, amount=4), {"deps": lambda turn: turn.customer}, **agent)
    reply = await chat.say("refund", customer="c-1")
    assert reply.value.startswith("awaiting_approval: refund has not")
    await decide(world.sp)
    assert await last_reply(world, reply.run) == (
        "applied: A person approved refund. refund was carried out. Its result: 4 to c-1"
    )
    assert answers(await world.sp.transcript(reply.run)) == ["awaiting_approval", "applied"]


async def test_an_approved_safepoint_tool_runs_though_the_model_is_not_offered_it(world, model):
    @world.sp.tool(approve=True)
    async def refund(ctx: RunContext[int]) -> int:
        return ctx.deps

    offered = FunctionToolset([refund]).filtered(lambda ctx, tool: ctx.deps == 1)
    chat = chat_with(world, model, calls("refund"), {"deps": lambda turn: turn.number}, toolsets=[offered])
    reply = await chat.say("refund")
    model.script = lambda shown: ["Told."]
    await decide(world.sp)
    assert await last_reply(world, reply.run) == "Told."
    assert (await world.sp.transcript(reply.run))[-2]["content"].endswith("Its result: 2")


def asking(how, mail):
    """Return the arguments of an agent that asks for approval of `mail` in one of the framework's ways."""
    if how == "toolset":
        return {"toolsets": [FunctionToolset([mail]).approval_required()]}
    listed = {"output_type": [str, DeferredToolRequests]} if how == "listed" else {}
    return {"tools": [Tool(mail, requires_approval=how != "raised")], **listed}


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "plain"])
@pytest.mark.parametrize("how", ["flag", "listed", "toolset", "raised"])
async def test_the_frameworks_approval_is_a_review_and_the_customer_may_write_meanwhile(world, model, how, is_ours):
    sent = []

    async def mail(ctx: RunContext, to: str) -> str:
        if how == "raised" and not ctx.tool_call_approved:
            raise ApprovalRequired
        sent.append(to)
        return "sent"

    chat = chat_with(world, model, calls("mail", to="a"), **asking(how, world.sp.tool(mail) if is_ours else mail))
    for text in "mail it", "mail it again":
        assert (await chat.say(text)).value.startswith("awaiting_approval:")
    reply = await chat.say("hello")
    await kill(world)
    assert (reply.value, sent) == ("hello", [])
    await decide(world.sp, "override", value={"to": "b"}, note="The other address.")
    assert (await last_reply(world, reply.run)).startswith("applied: A person approved mail, with these arguments")
    await chat.say("hello")
    assert (sent, await world.sp.reviews.list()) == (["b"], [])
    assert [each["content"].partition(":")[0] for each in model.shown[-1] if each["role"] == "tool"] == [
        *["awaiting_approval"] * 2,
        "applied",
    ]


@pytest.mark.parametrize(("value", "outcome"), [(None, "refused"), ({"to": "nobody"}, "rejected")])
async def test_a_refused_or_invalid_approval_runs_nothing(world, model, value, outcome):
    def check(ctx, to):
        if to == "nobody":
            raise ModelRetry("No such address.")

    def mail(to: str):
        sent.append(to)

    sent = []
    chat = chat_with(
        world, model, calls("mail", to="a"), tools=[Tool(mail, requires_approval=True, args_validator=check)]
    )
    reply = await chat.say("mail it")
    await decide(world.sp, "override", value=value, note="No.")
    assert ((await last_reply(world, reply.run)).partition(":")[0], sent) == (outcome, [])


async def test_a_plain_tool_that_a_kill_cut_off_goes_to_a_person(world, model):
    async def mail():
        sent.append(1)
        await asyncio.Event().wait()

    sent = []
    reply = await chat_with(world, model, calls("mail"), tools=[mail]).say("mail it", wait=0)
    await kill(world)
    assert (await last_reply(world, reply.run)).startswith("in_doubt:")
    assert (sent, len(await world.sp.reviews.list())) == ([1], 1)


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "plain"])
@pytest.mark.parametrize(("cause", "outcome"), [(KeyError(), "rejected"), (TimeoutError(), "in_doubt")])
async def test_model_retry_is_a_rejection_unless_an_answer_was_lost(world, model, is_ours, cause, outcome):
    def mail():
        raise ModelRetry("No such address.") from cause

    chat = chat_with(world, model, calls("mail"), tools=[world.sp.tool(mail) if is_ours else mail], retries=0)
    reply = await chat.say("mail it")
    assert (reply.value.partition(":")[0], "No such address." in reply.value) == (outcome, outcome == "rejected")


async def test_a_plain_tool_that_timed_out_or_whose_result_was_refused_is_not_rejected(world, model):
    async def slow():
        await asyncio.Event().wait()

    def refuse(ctx, **call):
        raise ModelRetry("Withheld.")

    def script(shown):
        return ["Done."] if shown[-1]["role"] == "tool" else [Call("slow"), Call("quick")]

    tools = [Tool(slow, timeout=0.01), Tool(lambda: 1, name="quick")]
    chat = chat_with(world, model, script, tools=tools, capabilities=[Hooks(after_tool_execute=refuse)])
    reply = await chat.say("go")
    assert sorted(answers(await world.sp.transcript(reply.run))) == ["applied", "in_doubt"]


async def test_a_plain_tools_files_reach_the_model_and_not_the_transcript(world, model):
    def photo():
        return ToolReturn(["A kettle", PNG], content=["Also", PNG], metadata={"n": 1})

    model.script = lambda shown: ["Seen."] if len(shown) > 1 else [Call("photo")]
    reply = await chat_with(world, model, tools=[photo]).say("show me")
    returned, extra = (await history(world.sp, reply.run))[2].parts
    assert (returned.files[0].data, returned.metadata, extra.content[1].data) == (PNG.data, {"n": 1}, PNG.data)
    assert (await world.sp.transcript(reply.run))[2][
        "content"
    ] == "applied: photo was carried out. Its result: A kettle"


async def test_an_external_tool_is_answered_so_that_the_conversation_goes_on(world, model):
    external = ExternalToolset([ToolDefinition(name="locate")])
    chat = chat_with(world, model, calls("locate"), toolsets=[external], output_type=[str, DeferredToolRequests])
    assert (await chat.say("where")).value.startswith("rejected:")
    assert (await chat.say("hello")).value == "hello"


# --- Delegates ---


async def test_a_delegates_model_does_not_stand_for_the_one_that_was_told_of_an_earlier_action(world, model, bank):
    helper = Agent(pydantic_model(ScriptedModel()))

    @world.sp.tool(read_only=True)
    async def consult() -> str:
        return (await helper.run("hello")).output

    def script(shown):
        if shown[-1]["role"] == "tool":
            return [PAUSE, "Done."]
        refund = Call("refund", {"order": "A-17", "amount": int(shown[-1]["content"][-1])})
        return [refund, Call("consult"), refund] if refund.arguments["amount"] == 6 else [refund]

    tools = [Tool(each, sequential=True) for each in (world.sp.tool(bank.refund), consult)]
    chat = chat_with(world, model, script, tools=tools)
    first = chat.start("refund 5")
    await bank.reached.wait()
    await chat.interrupt()
    await first
    model.goes_on.set()
    assert ((await chat.say("refund 6")).value, bank.paid) == ("Done.", [5])


def delegating(world, model, billing, how, deps=lambda ctx: ctx.deps):
    async def ask_billing(ctx: RunContext) -> str:
        return (await billing.run("refund 4", deps=deps(ctx))).output

    if how == "output":
        agent = {"output_type": [str, ask_billing]}
    else:
        agent = {"tools": [world.sp.tool(read_only=True)(ask_billing) if how == "read_only" else ask_billing]}
    script = calls("final_result" if how == "output" else "ask_billing")
    return chat_with(world, model, script, {"deps": lambda turn: f"deps {turn.number}"}, **agent)


@pytest.mark.parametrize("how", ["plain", "read_only", "output"])
async def test_a_delegates_tools_and_approvals_are_the_turns(world, model, how):
    async def mail(ctx: RunContext) -> str:
        return f"sent with {ctx.deps}"

    billing = Agent(
        pydantic_model(ScriptedModel(calls("mail", "Private."))), tools=[Tool(mail, requires_approval=True)]
    )
    chat = delegating(world, model, billing, how)
    heard, listener = await chunks_of(world)
    reply = await chat.say("mail it")
    await chat.say("hello")
    listener.cancel()
    assert "awaiting_approval: billing-mail" in reply.value
    assert (reply.value in [each["content"] for each in model.shown[-1]], "Private." in heard) == (True, False)
    await kill(world)
    await decide(world.sp)
    assert (await last_reply(world, reply.run)).endswith("Its result: sent with deps 3")


async def test_no_person_is_asked_about_a_delegates_call_that_no_later_turn_could_make(world, model, caplog):
    mail = Tool(lambda: pytest.fail("It ran."), name="mail", requires_approval=True)
    billing = Agent(pydantic_model(ScriptedModel(calls("mail"))), tools=[mail])
    reply = await delegating(world, model, billing, "output", deps=lambda ctx: "its own").say("mail it")
    assert (reply.value[:9], await world.sp.reviews.list()) == ("rejected:", [])
    assert "deps=ctx.deps" in caplog.text


@pytest.mark.parametrize("how", ["read_only", "output"])
async def test_a_kill_inside_a_delegates_plain_tool_repeats_neither_it_nor_a_models_call(world, model, how):
    async def mail():
        sent.append(1)
        await asyncio.Event().wait()

    sent, inner = [], ScriptedModel(calls("mail"))
    reply = await delegating(world, model, Agent(pydantic_model(inner), tools=[mail]), how).say("mail it", wait=0)
    await kill(world)
    assert (await last_reply(world, reply.run)).startswith("in_doubt:")
    assert (sent, len(inner.shown)) == ([1], 2)


async def test_delegates_get_their_own_recorded_answers_in_any_order(world, model):
    inner = ScriptedModel()
    billing = Agent(pydantic_model(inner))

    async def ask_both() -> list[str]:
        if current_turn().attempt > 1:
            return [(await billing.run(each)).output for each in "ba"]
        for each in "ab":
            await billing.run(each)
        raise ConnectionError

    chat = chat_with(world, model, calls("final_result"), output_type=ask_both)
    reply = await chat.say("ask", wait=0)
    await world.advance(5)
    assert (await last_reply(world, reply.run), len(inner.shown)) == ('["You said b.","You said a."]', 2)


@pytest.mark.parametrize("during", ["model", "tool"])
async def test_barge_in_during_a_delegation_leaves_no_doubt(world, model, bank, during):
    inner = ScriptedModel(calls("refund", *[PAUSE] * (during == "model"), order="A", amount=4))
    chat = delegating(world, model, Agent(pydantic_model(inner), tools=[world.sp.tool(bank.refund)]), "plain")
    bank.answers.clear()
    await chat.say("refund", wait=0)
    await world.settle()
    await chat.interrupt()
    await world.settle()
    inner.goes_on.set()
    bank.answers.set()
    await world.settle()
    assert (await chat.say("hello")).value == "hello"
    assert (bank.paid, await world.sp.reviews.list()) == ([4] * (during == "tool"), [])


async def test_an_agent_inside_a_safepoint_tool_or_outside_a_turn_is_left_alone(world, model):
    billing = Agent(TestModel(), tools=[Tool(lambda: 12, name="balance")])

    @world.sp.tool
    async def ask_billing() -> str:
        return (await billing.run("balance")).output

    reply = await chat_with(world, model, calls("ask_billing"), tools=[ask_billing]).say("ask")
    assert reply.value.endswith('Its result: {"balance":12}')
    assert (await billing.run("balance")).output == '{"balance":12}'


# --- Setting up ---


async def test_bad_arguments_say_what_to_pass(world, model):
    with pytest.raises(InvalidArgument, match="must be a Pydantic AI `Agent`"):
        conversation(world.sp, "support", object())
    with pytest.raises(InvalidArgument, match="function of the turn"):
        chat_with(world, model, options={"deps": {"db": 1}})
    with pytest.raises(InvalidArgument, match="`overlap`"):
        chat_with(world, model, options={"overlap": "drop"})


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [each for each in sys.modules if each.startswith("safepoint.integrations.pydantic_ai")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(ModuleNotFoundError, match=r"safepoint\[pydantic-ai\]"):
        __import__("safepoint.integrations.pydantic_ai")
