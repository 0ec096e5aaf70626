"""A run's story: the forms of chat that it reads, its crashes, its cost, and what it withholds."""

import asyncio
import contextlib
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.channels import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph

from safepoint.apps.console.story import newest_part, read_story, reading
from safepoint.apps.console.story.items import Call, Note, Said
from safepoint.core.chat.chat_forms import Answer, Request, Words, parts_of
from safepoint.core.chat.state_chat import StateChat
from safepoint.core.chat.thread_state import channels_of
from safepoint.core.log import codec
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import WITHHELD
from safepoint.integrations.langgraph import SafepointSaver, packing
from safepoint.testing import Crashed
from tests.console.harness import EVIDENCE, propose, review_of
from tests.support.desk import Desk

CALL, ANSWER = Request("c1", "find", {"id": 7}), Answer("c1", {"found": True})


def _story(world, run, **options):
    return read_story(world.sp._connected(), RunRef("default", run), "reviewer", **options)


def _said(story):
    return [WITHHELD if each.is_withheld else each.text for each in story.items.values() if isinstance(each, Said)]


def _notes(story):
    return [each.words for each in story.items.values() if isinstance(each, Note)]


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        ({"speaker": "Caller", "text": "Hi"}, [Words("customer", "Hi")]),
        (["ai", "Hi"], [Words("agent", "Hi")]),
        ({"type": "human", "data": {"content": "Hi"}}, [Words("customer", "Hi")]),
        (
            {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": '{"id":7}'}}]},
            [CALL],
        ),
        ({"role": "tool", "tool_call_id": "c1", "content": '{"found":true}'}, [ANSWER]),
        ({"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"id":7}'}, [CALL]),
        (
            {
                "role": "assistant",
                "content": [{"type": "thinking"}, {"type": "tool_use", "id": "c1", "name": "find", "input": {"id": 7}}],
            },
            [CALL],
        ),
        (
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"found":true}'}]},
            [ANSWER],
        ),
        (
            {
                "role": "model",
                "parts": [{"text": "Hi"}, {"functionCall": {"id": "c1", "name": "find", "args": {"id": 7}}}],
            },
            [Words("agent", "Hi"), CALL],
        ),
        (
            {
                "kind": "request",
                "parts": [
                    {"part_kind": "system-prompt", "content": "Be kind"},
                    {"part_kind": "user-prompt", "content": "Hi"},
                ],
            },
            [Words("instructions", "Be kind"), Words("customer", "Hi")],
        ),
        ({"role": "user", "name": "An account's owner"}, None),
        ({"sku": "A1", "text": "A kettle"}, None),
    ],
)
def test_the_forms_of_a_chat_message(message, parts):
    assert parts_of(message) == parts


_WORDS = st.sampled_from(["role", "type", "content", "parts", "tool_calls", "function", "data", "user", "tool", "text"])
_JSON = st.recursive(
    st.none() | st.integers(0, 2) | _WORDS,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(_WORDS, each, max_size=4),
    max_leaves=12,
)


@given(st.lists(_JSON, max_size=4))
@settings(max_examples=150, derandomize=True, deadline=None)
def test_no_state_breaks_the_page(states):
    chat = StateChat()
    for state in states:
        for change in chat.changes({"messages": [state, {"role": "user", "content": state}]}):
            assert all(isinstance(each.text, str) for each in change.parts if isinstance(each, Words))


async def test_messages_that_the_state_trims_or_streams_are_each_said_once(world):
    texts = [f"Message {number}" for number in range(9)]
    async with world.sp.run("case") as run:
        messages = []
        for number, text in enumerate(texts):
            for so_far in (text[:3], text):
                run.state["messages"] = [*messages, {"role": ("user", "assistant")[number % 2], "content": so_far}][-5:]
                await run.checkpoint("step_completed")
            messages = run.state["messages"]
    assert _said(await _story(world, "case")) == texts


async def test_a_thread_with_a_delta_channel_or_a_packed_state(world):
    class State(TypedDict):
        messages: Annotated[
            list, DeltaChannel(lambda old, writes: [*old, *(x for w in writes for x in w)], snapshot_frequency=3)
        ]

    reply = "Noted. " * 40
    builder = StateGraph(State).add_node("reply", lambda _: {"messages": [{"role": "assistant", "content": reply}]})
    graph = builder.add_edge(START, "reply").compile(checkpointer=SafepointSaver(world.sp))
    for text in "abcd":
        given = {"messages": [{"role": "user", "content": text}]}
        await graph.ainvoke(given, {"configurable": {"thread_id": "thread"}}, durability="sync")
    assert _said(await _story(world, "thread")) == [each for text in "abcd" for each in (text, reply)]

    state = await world.sp.state("thread")
    packed, _ = packing.pack(state, state)
    plain, unpacked = ([item(at) for n, item in channels_of(each) for at in range(n)] for each in (state, packed))
    assert "shared" in packed and len(plain) == 8 and unpacked == plain


async def test_a_wake_up_is_no_crash(world):
    @world.sp.agent("support")
    async def support(run, _):
        await run.sleep(3600)

    await world.sp.start("support", "case")
    await world.advance(3700)
    story = await _story(world, "case")
    assert (story.crashes, _notes(story)[-2:]) == (0, ["The agent woke up.", "The run completed."])


async def test_a_turn_that_was_cut_off_is_one_crash(world):
    attempts = []

    @world.sp.conversation("support")
    async def support(turn):
        attempts.append(turn.number)
        await turn.checkpoint("account_verified")
        if attempts == [1, 2]:
            await world.crash()
        return "Done"

    for message in "abc":
        with contextlib.suppress(Crashed):
            run = (await world.sp.send("support", "chat", message, message_id=message)).run
        await world.advance(60)
    story = await _story(world, run)
    assert (story.crashes, _said(story)) == (1, ["a", "Done", "b", "Done", "c", "Done"])


async def test_a_thread_that_was_cut_off_in_a_node_has_crashed(world):
    agent, reached = await world.client(), asyncio.Event()

    async def reply(_):
        if not reached.is_set():
            reached.set()
            await asyncio.Future()
        return {"messages": [("ai", "Hello")]}

    def invoke(sp, given):
        graph = (
            StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile(checkpointer=SafepointSaver(sp))
        )
        return graph.ainvoke(given, {"configurable": {"thread_id": "thread"}}, durability="sync")

    first = asyncio.ensure_future(invoke(agent, {"messages": [("user", "Hi")]}))
    await reached.wait()
    await world.crash(agent)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)
    await world.advance(60)
    await invoke(world.sp, None)
    await world.crash("redis")  # So the next invocation writes a fence too.
    await world.advance(60)
    await invoke(world.sp, {"messages": [("user", "Again")]})
    story = await _story(world, "thread")
    assert (story.crashes, _said(story)) == (1, ["Hi", "Hello", "Again", "Hello"])


async def test_only_the_messages_on_the_page_are_decoded(world, monkeypatch):
    monkeypatch.setattr(reading, "PART_ITEMS", 4)
    desk = Desk(world.sp)
    for number in range(20):
        run = (await desk.say(f"Message {number}")).run
    await world.settle()
    decoded, plain_body = [], codec._plain_body
    monkeypatch.setattr(codec, "_plain_body", lambda record: decoded.append(record.header.kind) or plain_body(record))
    assert _said(await _story(world, run))[-1] == "You said Message 19"
    assert decoded.count("message") == 2


async def test_a_reviews_evidence_ends_where_it_opened(world):
    desk = Desk(world.sp)
    for message in ("Hello", {"refund": [4000, 321]}, "And another thing"):
        run = (await desk.say(message)).run
    story = await _story(world, run, until=await review_of(world.sp, run, "proposal"))
    assert _said(story) == ["Hello", "You said Hello", '{"refund":[4000,321]}', WITHHELD]
    assert [each.arguments for each in story.actions.values()] == [WITHHELD]


@pytest.mark.parametrize(
    ("value", "giveaway"),
    [
        ("duplicate_charge", "That is a Duplicate."),
        (1249.5, "You are owed £1,249.50."),
        (49.5, "That is 4950 pence."),
        (True, "You are eligible."),
        ({"plan": "goldTier"}, "Welcome to Gold."),
        ("不正利用", "これは不正利用です。"),
        ("احتيال", "هذا احتيال"),
    ],
)
async def test_a_later_reply_that_repeats_the_conclusion_is_withheld(world, value, giveaway):
    async with world.sp.run("case") as run:
        chat = run.state["messages"] = []
        for reply in ("Hello.", "In other words.", giveaway, "Goodbye."):
            run.state["messages"] = chat = [*chat, {"role": "user", "content": "Well?"}]
            if reply == "In other words.":
                await run.claim("is_eligible", value, confidence=0.1, evidence=EVIDENCE, wait=30)
            run.state["messages"] = chat = [*chat, {"role": "assistant", "content": reply}]
            await run.checkpoint("step_completed")
    await world.sp.fork("case", new_id="copy")
    assert _said(await _story(world, "case"))[1::2] == ["Hello.", WITHHELD, WITHHELD, "Goodbye."]
    assert _said(await _story(world, "copy")) == ["Well?", WITHHELD] * 4


async def test_a_look_up_has_no_gap_that_shows_what_was_chosen_and_a_fact_does_not_repeat_it(world):
    @world.sp.tool(read_only=True)
    async def charges() -> dict:
        return {"charges": [49, 20], "amount_due": 49}

    @world.sp.conversation("support")
    async def support(turn):
        await charges()
        await turn.claim("owed", "49 pounds", confidence=1, evidence=EVIDENCE, wait=30)
        await turn.claim("plan", "basic", confidence=1, evidence=EVIDENCE, wait=30)
        await turn.claim("amount_due", 49, confidence=0.1, evidence=EVIDENCE, wait=30)

    story = await _story(world, (await world.sp.send("support", "chat", EVIDENCE[0].excerpt, message_id="m1")).run)
    (call,) = [each for each in story.items.values() if isinstance(each, Call)]
    assert call.result == {"charges": [49, 20], "amount_due": WITHHELD}
    assert story.facts == {"owed": WITHHELD, "plan": "basic"}


async def test_a_long_state_opens_from_its_last_snapshot_unless_something_is_withheld(world, reviewer, monkeypatch):
    monkeypatch.setattr(newest_part, "LONG_RECORDS", 5)
    async with world.sp.run("case") as run:
        for number in range(12):
            run.state["messages"] = [{"role": "assistant", "content": f"Reply {number}. " + "and so on " * 3000}]
            await run.checkpoint("step_completed")
    await world.settle()
    page = (await reviewer.get("/run?id=case")).text
    assert ("Reply 0." in page, "Reply 11." in page, "Open the whole run" in page) == (False, True, True)
    await propose(world.sp, "case")
    page = (await reviewer.get("/run?id=case")).text
    assert ("Reply 11." in page, "Open the whole run" in page) == (False, False)
