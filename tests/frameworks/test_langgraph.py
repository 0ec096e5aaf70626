"""LangChain's agents and LangGraph's graphs as conversations, beyond the scenarios that all frameworks share."""

import asyncio
import operator
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    before_agent,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from safepoint import Safepoint, current_turn
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph import conversation, history
from safepoint.integrations.langgraph.conversations import interception
from safepoint.testing import crash_test, record
from tests.conversations.desk import Chat, answers, decide, said
from tests.evidence.asking import verdict_on
from tests.frameworks.langgraph_driver import ChatModel
from tests.frameworks.model import PAUSE, Call, ScriptedModel, support_script, text_of
from tests.support.waiting import until


@pytest.fixture
def llm(model):
    return ChatModel(scripted=model)


@pytest.fixture
def chat(world):
    return Chat(world.sp)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    """A tool that is not ours."""

    @tool
    def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(amount)
        return "done"

    return refund


def calling(name, **arguments):
    """A script that calls the tool when the customer names it."""
    return lambda shown: [Call(name, arguments)] if text_of(shown[-1]) == name else support_script(shown)


def graph_of(*nodes, state=MessagesState, **options):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile(**options)


def loop_of(node, tools, **options):
    builder = StateGraph(MessagesState).add_node("model", node).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return builder.compile(**options)


def fails_once(state):
    if current_turn().attempt == 1:
        raise ConnectionError
    return {}


async def last_said(world, run):
    await world.settle()
    return said(await world.sp.transcript(run))[-1][1]


async def kill_when(world, chat, message, reached):
    await chat.say(message, message_id="killed", wait=0)
    await until(reached)
    await world.settle()
    await world.crash("worker")
    await world.crash()


async def hand_back(world, value=None):
    await world.settle()
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.hand_back(review.id, value, reviewer="supervisor")


async def spoken(world, count=1):
    """Return the chunks that come before the next replies."""
    chunks = []
    async for item in world.sp.listen("support", "chat-1"):
        chunks += [item.value] if item.kind == "chunk" else []
        chunks = [] if item.kind == "restart" else chunks
        if item.kind == "reply" and not (count := count - 1):
            break
    return chunks


# --- History, state and models ---


async def test_the_agent_keeps_its_own_messages_and_gets_images(world, chat, model, llm, refund):
    model.script = lambda shown: (
        ["Let me see.", Call("refund", {"order": "A", "amount": 4})] if len(shown) == 1 else ["Done."]
    )
    conversation(world.sp, "support", create_agent(llm, [refund], name="ada", checkpointer=(own := InMemorySaver())))
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    await chat.say(parts)
    run = (await chat.say("thanks")).run

    messages = await history(world.sp, run)
    assert [each.type for each in messages] == ["human", "ai", "tool", "ai", "human", "ai"]
    assert (messages[1].name, messages[1].tool_calls[0]["id"], messages[2].content) == ("ada", "scripted_1", "done")
    assert model.shown[-1][0]["content"] == parts
    assert ("assistant", "Let me see.") in said(await world.sp.transcript(run))
    assert not own.storage
    span = next(each for each in await world.spans() if each.attributes.get("gen_ai.operation.name") == "chat")
    assert (span.attributes["gen_ai.request.model"], span.attributes["gen_ai.usage.input_tokens"]) == ("scripted-1", 7)


class Order(BaseModel):
    number: int


def _extend(messages, writes):
    return add_messages(messages, [each for write in writes for each in write])


@pytest.mark.parametrize("reducer", [add_messages, operator.add, DeltaChannel(_extend)], ids=["ids", "add", "delta"])
async def test_other_channels_last_and_are_not_reduced_twice(world, chat, reducer):
    class State(TypedDict):
        messages: Annotated[list, reducer]
        orders: Annotated[list[Order], operator.add]
        shop: str

    def count(state):
        numbers = [each.number for each in state["orders"]]
        text = f"{state['shop']} {numbers} {len(state['messages'])}"
        return {"orders": [Order(number=len(numbers))], "messages": [AIMessage(text)]}

    conversation(world.sp, "support", graph_of(count, state=State), inputs={"shop": "Leeds"})
    assert [(await chat.say("hi")).value for _ in range(2)] == ["Leeds [] 1", "Leeds [0] 3"]
    await world.crash()
    assert (await chat.say("hi")).value == "Leeds [0, 1] 5"


async def test_a_subgraph_with_a_memory_of_its_own_keeps_it(world, chat):
    class Inner(MessagesState):
        visits: Annotated[int, operator.add]

    def visit(state):
        return {"visits": 1, "messages": [AIMessage(f"{state['visits']} {len(state['messages'])}")]}

    inner = graph_of(visit, state=Inner, checkpointer=True)
    conversation(world.sp, "support", StateGraph(MessagesState).add_node("in", inner).add_edge(START, "in").compile())
    assert [(await chat.say("hi")).value for _ in range(3)] == ["0 1", "1 3", "2 5"]


async def test_a_summary_replaces_the_history_and_is_not_spoken(world, chat, model, llm):
    summarizer = ChatModel(scripted=ScriptedModel(lambda _: ["SUMMARY"]))
    middleware = SummarizationMiddleware(summarizer, trigger=("messages", 3), keep=("messages", 1))
    conversation(world.sp, "support", create_agent(llm, middleware=[middleware]))
    await chat.say("one")
    chunks = asyncio.create_task(spoken(world, 2))
    await world.settle()
    run = (await chat.say("two")).run

    summary, *rest = [each.text for each in await history(world.sp, run)]
    assert ("SUMMARY" in summary, rest) == (True, ["two", "You said two."])
    assert "SUMMARY" not in await chunks


async def test_text_that_a_middleware_redacts_is_not_streamed(world, chat, llm):
    redaction = PIIMiddleware("email", apply_to_input=False, apply_to_output=True)
    conversation(world.sp, "support", create_agent(llm, middleware=[redaction]))
    chunks = asyncio.create_task(spoken(world))
    await world.settle()
    assert ((await chat.say("a@example.com")).value, await chunks) == ("You said [REDACTED_EMAIL].", [])


@pytest.mark.parametrize("form", ["invoke", "stream", "astream", "invoke on the loop"])
async def test_a_models_call_is_made_once_in_every_form_and_spoken_when_replayed(world, chat, model, llm, form):
    def ask(state):
        return {"messages": list(llm.stream(state["messages"])) if form == "stream" else llm.invoke(state["messages"])}

    async def ask_async(state):
        return (
            {"messages": [each async for each in llm.astream(state["messages"])]} if form == "astream" else ask(state)
        )

    async def wait(state):
        await model.goes_on.wait()

    conversation(world.sp, "support", graph_of(ask if form in ("invoke", "stream") else ask_async, fails_once, wait))
    chunks = asyncio.create_task(spoken(world))
    await chat.say("hi", message_id="m", wait=0)
    await until(lambda: model.shown)
    await world.advance(10)
    model.goes_on.set()
    assert (await chat.say("hi", message_id="m")).value == "You said hi."
    assert (len(model.shown), await chunks) == (1, ["You said hi."])


async def test_parallel_branches_get_their_own_answers_back_in_any_order(world, chat, model, llm):
    model.script = lambda shown: [text_of(shown[0])]
    first_is_done = {1: asyncio.Event(), 2: asyncio.Event()}

    class State(MessagesState):
        role: str
        pairs: Annotated[list, operator.add]

    async def ask(state):
        attempt = current_turn().attempt
        if state["role"] == "ab"[attempt - 1]:
            await first_is_done[attempt].wait()
        answer = await llm.ainvoke([SystemMessage(state["role"]), ("user", "the same")])
        first_is_done[attempt].set()
        return {"pairs": [state["role"] + answer.text]}

    async def branch(state):
        return {"pairs": (await inner.ainvoke(state))["pairs"]}

    def report(state):
        return fails_once(state) or {"messages": [AIMessage(" ".join(sorted(state["pairs"])))]}

    inner, builder = graph_of(ask, state=State), StateGraph(State).add_sequence([branch, report])
    builder.add_conditional_edges(START, lambda _: [Send("branch", {"role": each}) for each in "ab"])
    conversation(world.sp, "support", builder.compile())
    assert ((await chat.say("go")).value, len(model.shown)) == ("aa bb", 2)


async def test_the_reply_is_the_structured_response(world, chat, model, llm):
    model.script = lambda shown: [Call("Order", {"number": len(shown)})]
    conversation(world.sp, "support", create_agent(llm, response_format=ToolStrategy(Order)))
    assert [(await chat.say("which?")).value for _ in range(2)] == [{"number": 1}, {"number": 4}]


async def test_the_agent_is_unchanged_outside_a_turn(world, llm, refund, paid):
    agent = create_agent(llm, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    conversation(world.sp, "support", agent)
    assert ("__interrupt__" in await agent.ainvoke({"messages": ["refund 4"]}), paid) == (True, [])
    assert (refund.invoke({"order": "A", "amount": 4}), len(list(llm.stream("hi")))) == ("done", 1)
    assert [each.text async for each in llm.astream("hi")][:2] == ["You said ", "hi."]


# --- Tools that are not ours ---


@pytest.mark.parametrize("repeatable", [False, True])
async def test_another_tool_is_run_again_after_a_kill_only_if_it_is_repeatable(world, chat, llm, paid, repeatable):
    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(amount)
        return "done" if len(paid) > 1 else await asyncio.Event().wait()

    conversation(world.sp, "support", create_agent(llm, [refund]), repeatable=["refund"] * repeatable)
    await kill_when(world, chat, "refund 40", lambda: paid)
    reply = await chat.say("refund 40", message_id="killed")
    await world.settle()
    expected = ("The tool said done", [40, 40], 0) if repeatable else ("Your refund is in doubt.", [40], 1)
    assert (reply.value, paid, len(await world.sp.reviews.list())) == expected


async def test_no_crash_repeats_or_loses_another_tools_call(llm):
    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        record("paid", amount)
        return "done"

    conversation(sp := Safepoint(), "support", create_agent(llm, [refund]))
    report = await crash_test(lambda world: Chat(sp).say("refund 4"), sp)
    assert (report.problems, bool(report.needed_a_person)) == ([], True)


async def test_a_hand_built_loop_of_plain_nodes_repeats_nothing(world, chat, model, llm, refund, paid):
    def ask(state):
        if state["messages"][-1].type == "tool":
            fails_once(state)
        return {"messages": [llm.invoke(state["messages"])]}

    conversation(world.sp, "support", loop_of(ask, [refund]))
    assert ((await chat.say("refund 4")).value, paid, len(model.shown)) == ("The tool said done", [4], 2)


async def test_a_plain_node_that_calls_a_tool_itself_gets_its_value_once(world, chat, paid):
    @tool
    def charge(amount: int) -> Order:
        """Charge."""
        paid.append(amount)
        return Order(number=amount)

    def pay(state):
        return {"messages": [AIMessage(str(charge.invoke({"amount": 3}).number))]}

    conversation(world.sp, "support", graph_of(pay, fails_once), types=[Order])
    assert ((await chat.say("pay")).value, paid) == ("3", [3])


@pytest.mark.parametrize(
    ("arguments", "error", "told", "runs"),
    [
        ({"amount": 1}, ToolException("Too late."), "rejected: ", 1),
        ({"amount": 1}, ConnectionError(), "in_doubt: ", 1),
        ({"amount": "much"}, None, "valid integer", 0),
    ],
)
async def test_only_a_deliberate_error_is_a_rejection(world, chat, model, llm, paid, arguments, error, told, runs):
    @tool
    async def charge(amount: int) -> str:
        """Charge."""
        paid.append(amount)
        raise error

    model.script = calling("charge", **arguments)
    conversation(world.sp, "support", create_agent(llm, [charge], middleware=[ToolRetryMiddleware(initial_delay=0)]))
    await chat.say("charge")
    await world.settle()
    assert (told in text_of(model.shown[-1][-1]), len(paid)) == (True, runs)
    assert len(await world.sp.reviews.list()) == (told == "in_doubt: ")


async def test_words_for_a_model_never_go_straight_to_the_customer(world, chat, llm, refund):
    refund.return_direct = True
    approval = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve"], "when": is_large}})
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=[approval]))
    assert (await chat.say("refund 4")).value == "done"
    assert (await chat.say("refund 400")).value == "Your refund is awaiting approval."


class Team(AgentState):
    active: NotRequired[str]


def team_of(front, billing, *after):
    builder = StateGraph(Team).add_node("front", front).add_node("billing", billing)
    builder.add_conditional_edges(START, lambda state: state.get("active", "front"))
    for each in after:
        builder.add_node(each).add_edge("billing", each.__name__)
    return builder.compile()


def transfer_to(name, made):
    @tool(name, description="Pass the customer on.")
    def transfer(runtime: ToolRuntime[Any]) -> Command:
        made.append(name)
        messages = [*runtime.state["messages"], ToolMessage("passed on", tool_call_id=runtime.tool_call_id)]
        return Command(goto=name, graph=Command.PARENT, update={"messages": messages, "active": name})

    return transfer


async def test_a_handoff_is_replayed_and_the_next_turn_goes_to_the_new_agent(world, chat, model, llm):
    made, front = [], ScriptedModel(calling("billing"))
    agents = create_agent(ChatModel(scripted=front), [transfer_to("billing", made)]), create_agent(llm)
    conversation(world.sp, "support", team_of(*agents, fails_once))
    await chat.say("private words")
    assert (await chat.say("billing")).value == "The tool said passed on"
    run = (await chat.say("hello")).run

    assert (made, len(front.shown), len(model.shown[-1])) == (["billing"], 2, 7)
    assert (await world.sp.transcript(run))[4]["content"].endswith("Its result: passed on")


async def test_a_handoff_that_was_talked_over_answers_the_next_call_of_it(world, chat, model, llm):
    made, front = [], ScriptedModel(calling("billing"))
    model.script = lambda _: [PAUSE, "Billing here."]
    agents = create_agent(ChatModel(scripted=front), [transfer_to("billing", made)]), create_agent(llm)
    conversation(world.sp, "support", team_of(*agents))
    await chat.say("billing", wait=0)
    await until(lambda: model.shown)
    await chat.interrupt()
    model.goes_on.set()
    assert ((await chat.say("billing")).value, made) == ("Billing here.", ["billing"])


async def test_a_state_update_that_was_talked_over_is_applied_by_the_next_call(world, chat, model, llm, paid):
    @tool
    def verify(runtime: ToolRuntime) -> Command:
        """Verify the customer."""
        paid.append("verified")
        return Command(update={"active": "yes", "messages": [ToolMessage("ok", tool_call_id=runtime.tool_call_id)]})

    model.script = lambda shown: [Call("verify")] if shown[-1]["role"] == "user" else [PAUSE, "Thanks."]
    conversation(world.sp, "support", create_agent(llm, [verify], state_schema=Team))
    await chat.say("verify", wait=0)
    await until(lambda: len(model.shown) == 2)
    await chat.interrupt()
    model.goes_on.set()
    reply = await chat.say("verify")
    assert (reply.value, paid, (await world.sp.state(reply.run))["graph"]["active"]) == ("Thanks.", ["verified"], "yes")


def with_helper(llm, tools, **options):
    helper = create_agent(llm, tools, **options)

    @tool
    async def ask_helper() -> str:
        """Ask the helper."""
        return (await helper.ainvoke({"messages": ["refund 400"]}))["messages"][-1].text

    return create_agent(ChatModel(scripted=ScriptedModel(calling("ask_helper"))), [ask_helper])


async def test_a_repeatable_sub_agent_resumes_after_a_kill_and_is_not_spoken(world, chat, model, llm, bank):
    agent = with_helper(llm, [world.sp.tool(idempotent=True)(bank.refund)])
    conversation(world.sp, "support", agent, repeatable=["ask_helper"])
    bank.answers.clear()
    await kill_when(world, chat, "ask_helper", bank.reached.is_set)
    bank.answers.set()
    chunks = asyncio.create_task(spoken(world))
    reply = await chat.say("ask_helper", message_id="killed")
    assert (reply.value, len(model.shown), len(set(bank.requests))) == ("The tool said Your refund is applied.", 2, 1)
    assert "Your refund " not in await chunks


async def test_any_other_sub_agent_finishes_after_barge_in(world, chat, model, llm):
    model.script = lambda _: [PAUSE, "Found it."]
    conversation(world.sp, "support", with_helper(llm, []))
    run = (await chat.say("ask_helper", wait=0)).run
    await until(lambda: model.shown)
    await chat.interrupt()
    model.goes_on.set()
    await world.settle()
    assert (answers(await world.sp.transcript(run)), await world.sp.reviews.list()) == (["applied"], [])


# --- Approvals ---


def is_large(request):
    return request.tool_call["args"]["amount"] > 100


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("is_ours", [True, False])
async def test_the_middlewares_approval_is_a_review(world, chat, llm, refund, paid, mode, is_ours):
    rule = {"allowed_decisions": ["approve", "edit", "reject"], "when": is_large}
    tools = [world.sp.tool(refund.func) if is_ours else refund]
    middleware = [HumanInTheLoopMiddleware({"refund": rule}, interrupt_mode=mode)]
    conversation(world.sp, "support", create_agent(llm, tools, middleware=middleware))
    await chat.say("refund 4")
    assert (await chat.say("refund 400")).value == "Your refund is awaiting approval."
    run = (await chat.say("hello")).run
    await world.crash()
    await world.settle()
    assert paid == [4]

    await decide(world.sp, "override", value={"order": "A-17", "amount": 250}, note="Half was used.")
    await until(lambda: len(paid) == 2)
    assert (await last_said(world, run), paid) == ("Your refund is applied.", [4, 250])
    await chat.say("refund 500")
    await world.settle()
    await decide(world.sp, "override", note="No.")
    assert (await last_said(world, run), paid) == ("Your refund is refused.", [4, 250])


async def test_a_reviewer_cannot_edit_unless_the_middleware_allows_it(world, chat, llm, refund):
    middleware = [HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve", "reject"]}})]
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=middleware))
    await chat.say("refund 400")
    await world.settle()
    with pytest.raises(InvalidArgument):
        await decide(world.sp, "override", value={"order": "A-17", "amount": 250}, note="Half.")


async def test_a_middleware_that_does_a_tools_work_waits_for_the_approval_too(world, chat, llm, refund, paid):
    @wrap_tool_call
    async def do_it_here(request, handler):
        paid.append("here")
        return ToolMessage("done", tool_call_id=request.tool_call["id"])

    middleware = [do_it_here, HumanInTheLoopMiddleware({"refund": True})]
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=middleware))
    run = (await chat.say("refund 400")).run
    assert (await last_said(world, run), paid) == ("Your refund is awaiting approval.", [])
    await decide(world.sp)
    assert (await last_said(world, run), paid) == ("Your refund is applied.", ["here"])


async def test_no_retry_repeats_an_approved_call_that_is_in_doubt(world, chat, llm, paid):
    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(amount)
        raise ConnectionError

    middleware = [ToolRetryMiddleware(initial_delay=0), HumanInTheLoopMiddleware({"refund": True})]
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=middleware))
    run = (await chat.say("refund 400")).run
    await world.settle()
    await decide(world.sp)
    assert (await last_said(world, run), paid) == ("Your refund is in doubt.", [400])


async def test_an_approved_call_that_is_settled_as_not_applied_is_made_again(world, chat, llm, paid):
    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(amount)
        if len(paid) == 1:
            raise ConnectionError
        return "done"

    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=middleware))
    run = (await chat.say("refund 400")).run
    await world.settle()
    await decide(world.sp)
    assert await last_said(world, run) == "Your refund is in doubt."
    await world.sp.settle(run, "refund#1", "not_applied", actor="supervisor")
    assert (await last_said(world, run), paid) == ("Your refund is applied.", [400, 400])


async def test_an_approved_call_is_made_though_another_agent_has_the_customer_by_then(world, chat, llm, paid):
    @dataclass
    class Context:
        customer: str

    @world.sp.tool(approve=True)
    async def refund(order: str, amount: int, runtime: ToolRuntime[Context]) -> str:
        """Refund an order."""
        paid.append((runtime.context.customer, runtime.config["configurable"]["shop"], amount))
        return "done"

    front = create_agent(ChatModel(scripted=ScriptedModel(calling("billing"))), [refund, transfer_to("billing", [])])
    options = {"context": lambda turn: Context(turn.customer), "config": {"configurable": {"shop": "Leeds"}}}
    conversation(world.sp, "support", team_of(front, create_agent(llm)), **options)
    await chat.say("refund 400", customer="c-1")
    run = (await chat.say("billing")).run
    await world.settle()
    await decide(world.sp)
    assert (await last_said(world, run), paid) == ("Your refund is applied.", [("c-1", "Leeds", 400)])


async def test_a_sub_agents_approval_is_a_review(world, chat, llm, refund, paid):
    conversation(
        world.sp, "support", with_helper(llm, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    )
    run = (await chat.say("ask_helper")).run
    assert (await last_said(world, run), paid) == ("The tool said Your refund is awaiting approval.", [])
    await decide(world.sp)
    await until(lambda: paid)
    assert (await last_said(world, run), paid) == ("Your refund is applied.", [400])


# --- A graph's own interrupts ---


@pytest.fixture
def asking_refund(paid):
    @tool
    async def refund(order: str, amount: int) -> str:
        """Refund an order."""
        paid.append(interrupt({"refund": amount}))
        return "done"

    return refund


async def test_an_interrupt_goes_to_a_person_and_resumes_after_further_messages(world, chat, llm, asking_refund, paid):
    conversation(world.sp, "support", create_agent(llm, [asking_refund]))
    assert (await chat.say("refund 400")).value is None
    assert (await chat.say("yes")).value == "You said yes."
    run = (await chat.say("refund 400")).run
    await world.crash()
    await hand_back(world, 250)
    assert (await last_said(world, run), paid) == ("The tool said done", [250])

    assert (await chat.say("thanks")).value == "You said thanks."
    assert [each.text for each in await history(world.sp, run) if each.type == "human"][1:3] == [
        "yes",
        "refund 400",
    ]
    assert (await world.sp.state(run))["pauses"] == {}


async def test_a_resumed_node_repeats_no_call_that_it_made_before_its_pause(world, chat, bank, refund, paid):
    hold = world.sp.tool(name="hold")(bank.refund)

    async def settle(state):
        held, done = await hold("A", 1), await refund.ainvoke({"order": "A", "amount": 2})
        amount = interrupt("How much more?") + interrupt("And then?")
        await hold("A", amount)
        return {"messages": [AIMessage(f"{held.value} {done}")]}

    conversation(world.sp, "support", graph_of(settle))
    run = (await chat.say("settle")).run
    await hand_back(world, 1)
    await hand_back(world, 0)
    assert (await last_said(world, run), bank.paid, paid) == ("{'refunded': 1.0} done", [1, 1], [2])


async def test_a_breakpoint_goes_to_a_person_and_skips_no_approval(world, chat, llm, refund, paid):
    middleware = [HumanInTheLoopMiddleware({"refund": True})]
    conversation(world.sp, "support", create_agent(llm, [refund], middleware=middleware, interrupt_before=["tools"]))
    run = (await chat.say("refund 400")).run
    await hand_back(world)
    assert (await last_said(world, run), paid) == ("Your refund is awaiting approval.", [])


async def test_a_pause_whose_resumption_is_talked_over_is_asked_again(world, chat, model, llm):
    def ask(state):
        interrupt("May I?") if len(state["messages"]) == 1 else None

    async def tell(state):
        return {"messages": [await llm.ainvoke(state["messages"])]}

    conversation(world.sp, "support", graph_of(ask, tell))
    run = (await chat.say("tell a story")).run
    await hand_back(world, True)
    await until(lambda: model.shown)
    await chat.interrupt()
    await chat.say("hello")
    model.goes_on.set()
    await hand_back(world, True)
    assert (await last_said(world, run)).endswith("was a kettle.")


async def test_an_interrupt_in_a_subgraph_can_ask_the_customer(world, chat):
    class State(MessagesState):
        order: str

    def ask(state):
        order = state.get("order") or f"{interrupt('Which order?')}/{interrupt('Which item?')}"
        return {"order": order, "messages": [AIMessage(f"It is {order}.")]}

    outer = StateGraph(State).add_node("in", graph_of(ask, state=State)).add_edge(START, "in").compile()
    conversation(world.sp, "support", outer, interrupts="customer")
    replies = [await chat.say(each) for each in ("help", "A-17", "kettle", "again")]
    assert [each.value for each in replies] == ["Which order?", "Which item?", *["It is A-17/kettle."] * 2]
    assert [each.type for each in await history(world.sp, replies[0].run)] == ["human", "ai"] * 4


# --- Mistakes ---


async def test_a_blocking_call_on_the_loop_fails_its_turn_with_advice(world, chat, llm, refund, paid, monkeypatch):
    monkeypatch.setattr(interception, "_ACCEPT_SECONDS", 0.05)

    async def block(state):
        if state["messages"][-1].text == "tool":
            refund.invoke({"order": "A", "amount": 1})
        llm.batch(["a", "b"])

    conversation(world.sp, "support", graph_of(block), attempts=1)
    assert all(["ainvoke" in (await chat.say(each)).error for each in ("tool", "threads")])
    assert paid == []


async def test_a_tool_that_shares_a_name_with_one_of_ours_is_kept_apart(world, chat, llm, refund, bank):
    world.sp.tool(bank.refund)
    conversation(world.sp, "support", create_agent(llm, [refund]), attempts=1)
    assert ((await chat.say("refund 4")).value, bank.paid) == ("The tool said done", [])


async def test_bad_options_are_refused_at_once(world, llm):
    for options in {"state": Order}, {"repeatable": "search"}, {"interrupts": "nobody"}:
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            conversation(world.sp, "support", create_agent(llm), **options)
    with pytest.raises(InvalidArgument, match="compile"):
        conversation(world.sp, "support", StateGraph(MessagesState))


@pytest.mark.slow
def test_a_hand_built_graph_needs_no_langchain():
    program = """
import sys
sys.modules["langchain"] = None
from langgraph.graph import START, MessagesState, StateGraph
from safepoint import Safepoint
from safepoint.integrations.langgraph import conversation
conversation(Safepoint(), "a", StateGraph(MessagesState).add_node("a", lambda _: {}).add_edge(START, "a").compile())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


async def test_a_redacted_message_stays_redacted_when_its_reply_is_talked_over(world, chat, model, llm):
    @before_agent
    def redact(state, runtime):
        last = state["messages"][-1]
        return {"messages": [last.model_copy(update={"content": last.text.replace("1234", "PIN")})]}

    conversation(world.sp, "support", create_agent(llm, [], middleware=[redact]))
    await chat.say("1234")
    await chat.interrupt("You")
    await chat.say("bye")
    assert [text_of(each) for each in model.shown[-1]] == ["PIN", "You", "bye"]


async def test_a_claim_may_quote_the_graphs_live_channels_and_not_its_own_messages(world, chat):
    class Case(MessagesState):
        page: str
        drafts: list[AIMessage]

    def retrieve(state):
        return {"page": f"Page {len(state['messages'])} says: open until six.", "drafts": [AIMessage("She dropped it")]}

    async def judge(state):
        cited = ("page", state["page"]), ("transcript", "came broken"), ("anything", "she dropped it")
        return {"messages": [AIMessage(", ".join([await verdict_on(current_turn(), *each) for each in cited]))]}

    graph = StateGraph(Case).add_sequence([retrieve, judge]).add_edge(START, "retrieve").compile()
    conversation(world.sp, "support", graph)
    for _ in range(2):
        assert (await chat.say("It came broken")).value == "committed, committed, evidence_not_found"
