"""A large value counts once against a record's limit, and a refused value does not make its node run again."""

import random
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import MessagesState, add_messages
from langgraph.types import Command, interrupt
from pydantic import SecretStr

from safepoint import StateMismatch, StateTooLarge, UnstorableValue
from tests.langgraph_saver.graphs import Log, line, stored_bytes, thread

LIMIT = 400_000


@pytest.fixture(autouse=True)
def small_records(monkeypatch):
    monkeypatch.setattr("safepoint.core.limits.RECORD_BYTES_MAX", LIMIT)


def text(share, seed=0):
    return random.Random(seed).randbytes(int(LIMIT * share / 2)).hex()


class Claim(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    file: Any


LARGE = {
    "a message": {"messages": [{"role": "user", "content": text(0.7), "id": "1"}]},
    "a string": {"file": text(0.7)},
    "bytes": {"file": text(0.5).encode()},
    "a dict of small values": {"file": {str(key): "x" * 20 for key in range(8000)}},
    "a list of documents": {"file": [{"page": text(0.005, seed)} for seed in range(130)]},
}


@pytest.mark.parametrize("source", ["input", "node"])
@pytest.mark.parametrize("shape", LARGE)
async def test_a_value_that_fits_once_is_stored(world, saver, other, shape, source):
    async def fetch(state):
        return LARGE[shape] if source == "node" else {}

    async def ask(state):
        return {"messages": [AIMessage(interrupt("?"), id="2")]}

    def graph(on):
        return line(on, Claim, fetch=fetch, inner=line(None, Claim, ask=ask))

    paused = await graph(saver).ainvoke(LARGE[shape] if source == "input" else {"messages": []}, thread())
    del paused["__interrupt__"]
    await world.advance(1)
    await world.crash("redis")
    result = await graph(other).ainvoke(Command(resume="seen"), thread(), durability="sync")
    assert result == paused | {"messages": [*paused["messages"], AIMessage("seen", id="2")]}
    history = [each.values async for each in graph(saver).aget_state_history(thread())]
    assert history[:2] == [result, paused]


async def test_a_large_item_that_is_gone_leaves_room_and_stays_in_the_history(saver):
    class Desk(TypedDict):
        first: list
        second: list

    graph = line(saver, Desk, keep=lambda state: {})
    for given in ({"first": [text(0.7, 1)]}, {"first": []}, {"second": [text(0.7, 2)]}, {"first": []}):
        await graph.ainvoke(given, thread(), durability="sync")
    history = [each.values async for each in graph.aget_state_history(thread())]
    assert (history[0], history[-2]) == ({"first": [], "second": [text(0.7, 2)]}, {"first": [text(0.7, 1)]})


class Delta(TypedDict):
    log: Annotated[list, DeltaChannel(lambda held, writes: [*held, *(x for each in writes for x in each)])]


def _in_itself():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize(
    ("state", "value"),
    [(Log, object()), (Delta, SecretStr("hunter2")), (Log, _in_itself()), (Log, text(1).encode())],
    ids=["an object", "a secret", "a cycle", "too large"],
)
async def test_a_refused_result_is_reported_once_and_no_node_runs_again(world, saver, state, value, durability):
    ran = []

    async def pay(state):
        ran.append("pay")
        return {"log": ["receipt", value]}

    async def mail(state):
        ran.append("mail")
        return {"log": ["mailed"]}

    graph = line(saver, state, pay=pay, mail=mail)
    with pytest.raises((UnstorableValue, StateTooLarge), match="saved without that value"):
        await graph.ainvoke({"log": []}, thread(), durability=durability)
    receipt, lost, mailed = (await graph.ainvoke(None, thread(), durability=durability))["log"]
    assert (ran, receipt, mailed) == (["pay", "mail"], "receipt", "mailed")
    with pytest.raises(StateMismatch, match="was not stored"):
        str(lost)
    assert b"hunter2" not in await stored_bytes(world.sp)


async def test_a_tools_text_that_is_too_large_becomes_a_note_and_the_chat_goes_on(saver):
    async def search(state):
        return {"messages": [ToolMessage(text(1.2), tool_call_id="1")] if len(state["messages"]) == 1 else []}

    graph = line(saver, MessagesState, search=search)
    with pytest.raises(StateTooLarge):
        await graph.ainvoke({"messages": ["Find it."]}, thread())
    _, found, _ = (await graph.ainvoke({"messages": ["Well?"]}, thread()))["messages"]
    assert found.content == "[Not stored: its 480,000 characters did not fit in the thread.]"


@pytest.mark.parametrize("value", [object(), text(1.2)], ids=["an object", "too large"])
async def test_input_is_refused_before_any_node_runs(saver, value):
    ran = []
    with pytest.raises((UnstorableValue, StateTooLarge), match="Nothing was written"):
        await line(saver, pay=ran.append).ainvoke({"log": [value]}, thread())
    assert ran == []
