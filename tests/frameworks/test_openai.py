"""What is particular to the OpenAI Agents SDK. test_scenarios.py has the rest."""

import asyncio
import json
import sys
from unittest.mock import Mock

import agents
import httpx
import mcp.types
import pytest
from agents import Agent, GuardrailFunctionOutput, RunConfig, RunContextWrapper, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServer
from agents.testing import ScriptedModel as SdkModel
from agents.tracing.provider import DefaultTraceProvider
from openai import AsyncOpenAI
from openai.types.responses import ResponseCustomToolCall
from pydantic import BaseModel

from safepoint import EffectRejected, InvalidArgument
from safepoint.integrations.openai_agents import conversation, history
from tests.conversations.desk import Chat, answers, decide, said
from tests.frameworks.model import PAUSE, Call, support_script, text_of
from tests.frameworks.openai_driver import PlainModel, StreamingModel, output
from tests.frameworks.test_scenarios import eventually, transcript

SORRY = "I'm sorry, I can't help with that."


def obedient(shown):
    """Call the tools that the customer names, and answer with the agent's instructions and the last thing heard."""
    last = text_of(shown[-1])
    if shown[-1]["role"] == "user" and last.startswith("call "):
        return [Call(name, {"input": "refund 400"} if name.startswith("ask") else {}) for name in last.split()[1:]]
    if shown[-1]["role"] == "user" and last.startswith("refund"):
        return support_script(shown)
    return [f"{shown[0]['content']}: {last}"]


@pytest.fixture
def agent(model):
    model.script = obedient
    return lambda name="Support", **options: Agent(name, instructions=name, model=StreamingModel(model), **options)


@pytest.fixture
def chat(world):
    return Chat(world.sp)


@pytest.fixture
async def heard(world):
    """The kind and value of all that a listener gets."""
    items = []

    async def listen():
        async for item in (await world.client()).listen("support", "chat-1"):
            items.append((item.kind, item.value))

    listening = asyncio.create_task(listen())
    yield items
    listening.cancel()


async def last_reply(world):
    return (await transcript(world))[-1]["content"]


async def answer_after_retries(world, chat, message):
    await chat.say(message, message_id="retried", wait=0)
    await world.advance(30)
    return await chat.say(message, message_id="retried")


class Server(MCPServer):
    """An MCP server with one tool, `cancel`."""

    name = ""

    def __init__(self, name, error=None, **options):
        super().__init__(**options)
        self.name, self.error, self.calls = name, error, []

    async def list_tools(self, *args, **kwargs):
        return [mcp.types.Tool(name="cancel", inputSchema={"type": "object"})]

    async def call_tool(self, name, arguments, meta=None):
        self.calls.append(arguments)
        if self.error:
            raise self.error
        return mcp.types.CallToolResult(content=[mcp.types.TextContent(type="text", text=f"{self.name} did")])

    connect = cleanup = list_prompts = get_prompt = None


# --- Models ---


@pytest.mark.parametrize("kind", [StreamingModel, PlainModel])
async def test_a_replayed_call_is_streamed_again_and_its_text_is_the_preface(world, chat, model, bank, heard, kind):
    failures = [ConnectionError()]

    def script(shown):
        if shown[-1]["role"] == "user":
            return ["One moment. ", *support_script(shown)]
        if failures:
            raise failures.pop()
        return ["Done.", *([PAUSE] if kind is StreamingModel else [])]

    model.script = script
    conversation(world.sp, "support", Agent("Support", model=kind(model), tools=[world.sp.tool(bank.refund)]))
    run = (await chat.say("refund 40", wait=0)).run
    await world.advance(1)
    await eventually(world, lambda: ("chunk", "Done.") in heard or ("reply", "Done.") in heard)
    model.goes_on.set()

    assert said(await transcript(world))[1:] == [("assistant", "One moment. "), ("assistant", "Done.")]
    assert heard[heard.index(("restart", None)) + 1] == ("chunk", "One moment. ")
    assert (bank.paid, len(model.shown)) == ([40], 3)
    kinds = [each.get("type", each.get("role")) for each in await history(world.sp, run)]
    assert kinds == ["user", "message", "function_call", "function_call_output", "message"]


async def test_a_named_model_comes_from_the_provider_and_its_span_has_the_tokens(world, chat, model):
    settings = []

    class Provider(agents.ModelProvider):
        def get_model(self, name):
            return PlainModel(model)

    class Hooks(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            settings.append((agent.model, context.usage.input_tokens))

    config = RunConfig(model_provider=Provider())
    conversation(world.sp, "support", Agent("Support", model="gpt-5"), run_config=lambda turn: config, hooks=Hooks())
    await chat.say("hello")
    (call,) = [each for each in await world.spans() if "gen_ai.request.model" in each.attributes]
    assert settings == [("gpt-5", 7)]
    assert (call.attributes["gen_ai.request.model"], call.attributes["gen_ai.usage.output_tokens"]) == ("scripted-1", 3)


async def test_the_responses_model_gets_its_reasoning_back_from_an_endpoint_that_will_not_stream(world, chat, bank):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    call = output("", [Call("refund", {"order": "A-17", "amount": 40}, "c1")])[0].model_dump(exclude_unset=True)
    outputs, inputs = [[reasoning, call], *([output(text, [])[0].model_dump()] for text in ("Done.", "Bye."))], []

    def respond(request):
        if (body := json.loads(request.content)).get("stream"):
            return httpx.Response(400, json={"error": {"message": "Verify to stream.", "param": "stream"}})
        inputs.append(body["input"])
        return httpx.Response(200, json={"id": "resp_1", "status": "completed", "output": outputs.pop(0)})

    http = httpx.AsyncClient(transport=httpx.MockTransport(respond))
    model = agents.OpenAIResponsesModel(
        "test", AsyncOpenAI(base_url="http://model.invalid", api_key="k", http_client=http)
    )
    conversation(world.sp, "support", Agent("Support", model=model, tools=[world.sp.tool(bank.refund)]))
    assert [(await chat.say(each)).value for each in ("refund 40", "thanks")] == ["Done.", "Bye."]
    assert (inputs[-1][1:3], bank.paid) == ([reasoning, call], [40])


async def test_a_structured_output_is_the_reply_and_a_malformed_one_is_asked_for_again(
    world, chat, model, agent, heard
):
    class Triage(BaseModel):
        urgent: bool

    conversation(world.sp, "support", agent(output_type=Triage))
    texts = ['{"urgent": true}', "It is urgent."]
    model.script = lambda shown: [texts.pop()]
    assert (await answer_after_retries(world, chat, "Fire!")).value == {"urgent": True}
    await world.settle()
    assert [each for each in heard if each[0] != "restart"] == [("reply", {"urgent": True})]


async def test_content_parts_reach_the_model_and_an_unknown_one_breaks_nothing(world, chat, model, agent):
    conversation(world.sp, "support", agent())
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
    parts = [{"type": "text", "text": "Look"}, image, {"type": "file", "file": {"file_id": "f1"}}]
    await chat.say([*parts, {"type": "sticker"}])
    await chat.say("Well?")
    assert model.shown[-1][1]["content"] == [*parts, {"type": "text", "text": '{"type":"sticker"}'}]


# --- Tools ---


async def test_a_tool_gets_the_turns_context_under_another_name_also_after_its_approval(world, chat, model, agent):
    paid = []

    @world.sp.tool(approve=True)
    def pay(context: RunContextWrapper[str], order: str, amount: float, note: str = "none"):
        paid.append((context.context, amount, note))

    support = agent(tools=[tool := function_tool(pay, name_override="refund")])
    conversation(world.sp, "support", support, context=lambda turn: turn.customer)
    assert "awaiting_approval:" in (await chat.say("refund 400", customer="c-1")).value
    await decide(world.sp, "override", value={"order": "A-17", "amount": 250}, note="Half was used.")

    assert (await last_reply(world)).startswith("Support: applied: A person approved pay")
    assert paid == [("c-1", 250, "none")]
    assert (support.tools[0] is tool, tool.__wrapped__, "get_all_tools" in vars(support)) == (True, pay, False)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "plain"])
@pytest.mark.parametrize("decision", ["approve", "override"])
async def test_needs_approval_opens_a_review_that_outlives_a_handoff(world, chat, agent, ours, decision):
    paid = []

    async def refund(order: str, amount: int):
        paid.append(amount)

    async def is_large(context, arguments, call_id):
        return arguments["amount"] > 100

    tool = function_tool(world.sp.tool(refund) if ours else refund, needs_approval=is_large)
    conversation(world.sp, "support", agent(tools=[tool], handoffs=[agent("Sales")]))
    assert "applied:" in (await chat.say("refund 40")).value
    assert "awaiting_approval:" in (await chat.say("refund 400")).value
    await chat.say("call transfer_to_sales")
    await decide(world.sp, decision, note="Checked.")

    status, amounts = ("applied", [40, 400]) if decision == "approve" else ("refused", [40])
    assert (await last_reply(world)).startswith(f"Sales: {status}:")
    assert (paid, (await chat.say("thanks")).value) == (amounts, "Sales: thanks")


@pytest.mark.parametrize("fault", ["exception", "time-out", "crash"])
async def test_a_plain_tools_unknown_outcome_goes_to_a_person(world, chat, agent, fault):
    calls = []

    @function_tool(failure_error_function=lambda context, error: "Try again.", timeout=5)
    async def cancel():
        calls.append(1)
        if fault == "exception":
            raise ConnectionError
        await asyncio.Event().wait()

    conversation(world.sp, "support", agent(tools=[cancel]))
    await chat.say("call cancel", wait=0)
    await eventually(world, lambda: calls)
    if fault == "crash":
        await world.crash()
    await world.advance(30)
    assert (await last_reply(world)).startswith("Support: in_doubt:")
    assert "in_doubt:" in (await chat.say("call cancel")).value
    assert (calls, len(await world.sp.reviews.list())) == ([1], 1)


async def test_what_is_known_not_to_have_acted_needs_no_person(world, chat, model, agent, bank):
    @function_tool
    def cancel(order: str):
        raise AssertionError

    @function_tool
    def close():
        raise EffectRejected("It is closed already.")

    @function_tool(failure_error_function=lambda context, error: "Try again.")
    def search():
        raise ConnectionError

    support = agent(tools=[cancel, close, search, world.sp.tool(bank.refund)])
    conversation(world.sp, "support", support, repeatable=["search"])
    assert (await chat.say("call cancel close refund search unknown")).status == "answered"
    told = sorted(text_of(each).partition(":")[0] for each in model.shown[-1] if each["role"] == "tool")
    assert (told[1:], await world.sp.reviews.list()) == (["Try again.", *["rejected"] * 3], [])


async def test_an_approval_reaches_its_own_tool_among_several_of_one_name(world, chat, agent):
    calls = []

    def cancel(by):
        return function_tool(lambda: calls.append(by), name_override="cancel", needs_approval=True)

    orders, tickets = Server("orders", require_approval="always"), Server("tickets", require_approval="always")
    last = agent("D", mcp_servers=[tickets])
    third = agent("C", mcp_servers=[orders], handoffs=[last])
    second = agent("B", tools=[cancel("B")], handoffs=[third])
    conversation(world.sp, "support", agent("A", tools=[cancel("A")], handoffs=[second]))
    for move in ["b"], ["c", "d"]:
        for name in move:
            await chat.say(f"call transfer_to_{name}")
        assert "awaiting_approval:" in (await chat.say("call cancel")).value
        await decide(world.sp)
        await world.settle()
    assert (calls, orders.calls, tickets.calls) == (["B"], [], [{}])
    assert (await last_reply(world)).endswith("Its result: tickets did")


@pytest.mark.parametrize("obstacle", ["disabled", "reject_content", "raise_exception"])
async def test_an_approved_call_that_cannot_be_made_is_rejected_at_once(world, chat, agent, obstacle):
    calls, now, verdicts = [], [], agents.ToolGuardrailFunctionOutput

    @agents.tool_input_guardrail
    def check(data):
        if now == ["reject_content"]:
            return verdicts.reject_content("Stopped.")
        return verdicts.raise_exception() if now else verdicts.allow()

    @function_tool(needs_approval=True, tool_input_guardrails=[check], is_enabled=lambda *_: now != ["disabled"])
    def cancel():
        calls.append(1)

    conversation(world.sp, "support", agent(tools=[cancel]))
    await chat.say("call cancel")
    now.append(obstacle)
    await decide(world.sp)
    assert (answers(await transcript(world)), calls) == (["awaiting_approval", "rejected"], [])
    assert ("Stopped." if obstacle == "reject_content" else "rejected:") in await last_reply(world)


async def test_an_mcp_servers_failure_is_a_doubt(world, chat, agent):
    conversation(world.sp, "support", agent(mcp_servers=[Server("orders", ConnectionError())]))
    assert "in_doubt: It is not known yet whether cancel was" in (await chat.say("call cancel")).value


async def test_a_custom_tool_waits_for_its_approval_and_an_image_stays_one(world, chat):
    ran, url = [], "data:image/png;base64,AAAA"
    sql = agents.CustomTool("sql", "Runs SQL.", lambda context, text: ran.append(text) or "1 row", needs_approval=True)
    label = function_tool(lambda: agents.ToolOutputImage(image_url=url), name_override="label")
    call = ResponseCustomToolCall(type="custom_tool_call", call_id="a", name="sql", input="DELETE")

    class Model(SdkModel):
        stream_response = PlainModel.stream_response

    model = Model([[call, *output("", [Call("label", id="b")])], output("Asked.", []), output("Done.", [])])
    conversation(world.sp, "support", Agent("Support", model=model, tools=[sql, label]))
    run = (await chat.say("go")).run
    assert ran == []
    await decide(world.sp)

    assert (await last_reply(world), ran) == ("Done.", ["DELETE"])
    (words, image), *_ = [
        each["output"] for each in await history(world.sp, run) if each.get("call_id") == "b" and "output" in each
    ]
    assert (words["text"].endswith("see below."), image) == (True, {"type": "input_image", "image_url": url})


@pytest.mark.parametrize("behavior", ["stop_on_first_tool", {"stop_at_tool_names": ["refund"]}])
async def test_a_tools_value_may_be_the_reply_but_not_its_words(world, chat, agent, bank, behavior):
    refund = world.sp.tool(approve=lambda amount: amount > 100)(bank.refund)
    conversation(world.sp, "support", agent(tools=[refund], tool_use_behavior=behavior))
    assert (await chat.say("refund 40")).value == "{'refunded': 40.0}"
    assert (await chat.say("refund 400")).value.startswith("Support: awaiting_approval:")


# --- Several agents ---


class State(BaseModel):
    current_agent: str | None = None


@pytest.mark.parametrize("state", [dict, State])
async def test_handoffs_go_round_survive_a_kill_and_filter_for_good(world, chat, model, agent, bank, state):
    front, handed = agent("Front", tools=[world.sp.tool(bank.refund)]), []
    front.handoffs = [
        handoff(agent("Sales", handoffs=[front]), on_handoff=handed.append, input_filter=remove_all_tools)
    ]
    conversation(world.sp, "support", front, state=state)
    await chat.say("refund 40")
    await chat.say("call transfer_to_sales", wait=0)
    model.script = lambda shown: obedient(shown) if shown[0]["content"] == "Front" or handed[1:] else ["Sales here."]
    await world.advance(1)
    await world.crash()
    assert (await chat.say("hello")).value == "Sales here."
    assert ("tool" in {each["role"] for each in model.shown[-1]}, len(handed)) == (False, 1)

    model.script = obedient
    await chat.say("call transfer_to_front")
    assert (await chat.say("hello")).value == "Front: hello"


@pytest.mark.parametrize(
    "options",
    [{}, {"on_stream": lambda event: None}, {"run_config": RunConfig()}],
    ids=["plain", "on_stream", "run_config"],
)
async def test_an_agent_as_a_tool_has_its_own_calls_recorded_and_approved(world, chat, model, agent, heard, options):
    paid, failures = [], [ConnectionError()]

    @function_tool(needs_approval=True)
    def refund(order: str, amount: float):
        paid.append(amount)

    def script(shown):
        if shown[0]["content"] == "Billing" and shown[-1]["role"] == "tool" and failures:
            raise failures.pop()
        return obedient(shown)

    billing = agent("Billing", tools=[refund]).as_tool("ask_billing", "Refunds.", **options)
    conversation(world.sp, "support", agent(tools=[billing]))
    model.script = script
    reply = await answer_after_retries(world, chat, "call ask_billing")
    assert reply.value.startswith("Support: Billing: awaiting_approval:")
    assert (len(model.shown), [each for each in heard if str(each[1]).startswith("Billing")]) == (5, [])

    await decide(world.sp)
    assert ((await last_reply(world)).startswith("Support: applied:"), paid) == (True, [400])
    assert (await agents.Runner.run(agent("Outside"), "hello")).final_output == "Outside: hello"


async def test_an_agent_as_a_tool_may_itself_need_approval(world, chat, agent, bank):
    billing = agent("Billing", tools=[world.sp.tool(bank.refund)]).as_tool("ask", "Refunds.", needs_approval=True)
    conversation(world.sp, "support", agent(tools=[billing]))
    await chat.say("call ask")
    assert bank.paid == []
    await decide(world.sp)
    assert (answers(await transcript(world)), bank.paid) == (["awaiting_approval", "applied", "applied"], [400])


@pytest.mark.parametrize("is_asked_for", [False, True])
async def test_the_sdks_traces_have_content_only_if_asked_for(world, chat, agent, bank, monkeypatch, is_asked_for):
    provider, processor = DefaultTraceProvider(), Mock(agents.TracingProcessor)
    provider.set_processors([processor])  # The only one, so nothing is exported.
    provider.set_disabled(False)
    monkeypatch.setattr("agents.tracing.setup.GLOBAL_TRACE_PROVIDER", provider)
    monkeypatch.setenv("OPENAI_AGENTS_TRACE_INCLUDE_SENSITIVE_DATA", "true")
    if not is_asked_for:
        monkeypatch.delenv("OPENAI_AGENTS_TRACE_INCLUDE_SENSITIVE_DATA")
    billing = agent("Billing", tools=[world.sp.tool(bank.refund)]).as_tool("ask", "Refunds.", run_config=RunConfig())
    conversation(world.sp, "support", agent(tools=[billing]), run_config=RunConfig(workflow_name="Desk"))
    await chat.say("call ask")
    spans = [call.args[0].span_data.export() for call in processor.on_span_end.call_args_list]
    has_content = {each["name"]: bool(each["input"] or each["output"]) for each in spans if each["type"] == "function"}
    assert has_content == {"ask": is_asked_for, "refund": is_asked_for}
    assert ("refund 400" in repr(spans)) == is_asked_for
    assert "chat-1" not in repr(processor.on_trace_end.call_args.args[0].export())


# --- Guardrails ---


async def test_a_blocked_message_reaches_no_model_then_or_later_also_after_a_handoff(world, chat, model, agent):
    checked = []

    @agents.input_guardrail
    async def no_secrets(context, agent, items):
        checked.append(items[-1]["content"])
        await asyncio.sleep(0.01)  # A model beside it would have answered.
        return GuardrailFunctionOutput(None, "secret" in str(items))

    conversation(world.sp, "support", agent(input_guardrails=[no_secrets], handoffs=[agent("Sales")]))
    messages = ["a secret", "call transfer_to_sales", "another secret", "hello"]
    replies = [await chat.say(each) for each in messages]
    await world.sp.signal(replies[0].run, "shipped", {})
    assert [each.value for each in replies[::2]] == [SORRY, SORRY]
    assert ("shipped" in await last_reply(world), checked) == (True, messages)
    assert "secret" not in str([model.shown, await history(world.sp, replies[0].run)])


async def test_a_blocked_message_stays_hidden_when_its_reply_is_talked_over(world, chat, model, agent):
    check = agents.input_guardrail(lambda context, agent, items: GuardrailFunctionOutput(None, "secret" in str(items)))
    conversation(world.sp, "support", agent(input_guardrails=[check]))
    for message, heard in ("a secret", "I'm"), ("hello", "Support"), ("bye", None):
        await chat.say(message)
        await chat.interrupt(heard)
    assert [text_of(each) for each in model.shown[-1][1:]] == ["hello", "Support", "bye"]


async def test_a_model_that_only_streams_gives_an_answer_that_must_not_be_streamed(world, chat, model, heard):
    class OnlyStreams(StreamingModel):
        async def get_response(self, *args, **kwargs):
            raise NotImplementedError

    check = agents.output_guardrail(lambda context, agent, text: GuardrailFunctionOutput(None, False))
    conversation(world.sp, "support", Agent("Support", model=OnlyStreams(model), output_guardrails=[check]))
    assert (await chat.say("hello")).value == "You said hello."
    await eventually(world, lambda: heard)
    assert heard == [("reply", "You said hello.")]


async def test_a_blocked_output_is_never_streamed_and_its_tools_stay_known(world, chat, model, agent, bank, heard):
    @agents.output_guardrail
    def no_refunds(context, agent, text):
        return GuardrailFunctionOutput(None, "refunded" in text)

    support = agent(tools=[world.sp.tool(bank.refund)], output_guardrails=[no_refunds])
    conversation(world.sp, "support", support, blocked_reply=lambda turn, error: type(error).__name__[:6])
    await chat.say("refund 40")
    await chat.say("hello")
    await eventually(world, lambda: len(heard) >= 2)
    assert (heard, len(model.shown)) == ([("reply", "Output"), ("reply", "Support: hello")], 3)
    assert [text_of(each)[:8] for each in model.shown[-1][3:5]] == ["applied:", "Output"]


@pytest.mark.parametrize("is_mcp", [False, True])
async def test_a_result_that_a_tools_guardrail_stopped_reaches_no_later_model(world, chat, model, agent, is_mcp):
    stop = [agents.tool_output_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.raise_exception())]
    tools = [] if is_mcp else [function_tool(lambda: "4111", name_override="cancel", tool_output_guardrails=stop)]
    servers = [Server("4111", tool_output_guardrails=stop)] if is_mcp else []
    conversation(world.sp, "support", agent(tools=tools, mcp_servers=servers))
    assert (await chat.say("call cancel")).value == SORRY
    await chat.say("hello")
    assert ("4111" in str(model.shown), text_of(model.shown[-1][3])[:8]) == (False, "applied:")


# --- Bad input ---


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("Support", {}, "must be an `agents.Agent`"),
        (Agent("A"), {"context": {}}, "function of the turn"),
        (Agent("A"), {"run_config": {}}, "must be a `RunConfig`"),
        (Agent("A"), {"repeatable": "search"}, "list of tools' names"),
        (Agent("A", handoffs=[Agent("A")]), {}, "Two agents are named 'A'"),
        (Agent("A", handoffs=[Agent("B")]), {"state": mcp.types.Root}, "needs a field `current_agent"),
        (Agent("A", handoffs=[Agent("B", tools=[agents.LocalShellTool(print)])]), {}, "Offer it as a function tool"),
        (Agent("A", tools=[agents.HostedMCPTool({"type": "mcp", "server_label": "s"})]), {}, "in `mcp_servers`"),
        (Agent("A", tools=[function_tool(lambda: 1, output_type=State)]), {}, "Remove the schema"),
    ],
)
async def test_what_cannot_work_is_refused_at_once(world, agent, options, message):
    with pytest.raises(InvalidArgument, match=message):
        conversation(world.sp, "support", agent, **options)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [each for each in sys.modules if each.startswith("safepoint.integrations.openai_agents")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "agents", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'safepoint\[openai-agents\]'"):
        __import__("safepoint.integrations.openai_agents")
