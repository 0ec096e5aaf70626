"""The card replacement as a LangGraph graph, in two turns. A thread's id seeds its shape, and nodes leave marks.

verify -> ask (interrupts) -> assess and find_card, in parallel -> model -> tools -> model
"""

import asyncio
import contextlib
import json
import operator
import random
import secrets
from typing import Annotated

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from safepoint import RunFinished
from safepoint.integrations.langgraph import SafepointSaver, current_run
from tests.chaos.cases import EVIDENCE, SOURCE, THINK_SECONDS_MAX


class State(MessagesState):
    trail: Annotated[list[str], operator.add]
    card: str


class Shape:
    def __init__(self, thread_id):
        chance = random.Random(f"{thread_id} graph")
        self.durability = chance.choices(("sync", "async", "exit"), (5, 3, 2))[0]
        self.is_held = chance.random() < 0.5  # With `saver.thread`, at every turn. The others only at the first.
        self.confidence = 0.4 if chance.random() < 0.05 else 0.95
        self.looks_up = chance.random() < 0.3


class Graph:
    def __init__(self, sp, bank, tell):
        self._bank, self._tell = bank, tell
        self._saver = SafepointSaver(sp)
        self._graph = self._build().compile(checkpointer=self._saver)

    async def take_turn(self, thread_id, customer):
        """Or finish one that was cut short. False if the thread has another to come."""
        try:
            if (result := await self._invoke(thread_id, customer)) is None:
                return False
            async with self._saver.thread(thread_id) as run:
                await run.finish(result)
        except RunFinished as finished:
            result = finished.result
        await self._read_back(thread_id)
        self._tell(thread_id, "finished", result=result)
        return True

    async def _invoke(self, thread_id, customer):
        shape, config = Shape(thread_id), _config(thread_id)
        async with contextlib.AsyncExitStack() as held:
            # Two callers that each found a new thread would both send its first message.
            if shape.is_held or not (now := await self._graph.aget_state(config)).created_at:
                await held.enter_async_context(self._saver.thread(thread_id, customer=customer))
                now = await self._graph.aget_state(config)
            # These values include the writes of finished tasks, which a rival's checkpoint may still replace.
            trail, pending = now.values.get("trail", []), sum("trail" in (each.result or ()) for each in now.tasks)
            self._tell(thread_id, "opened", trail=trail[: len(trail) - pending])
            held.callback(self._tell, thread_id, "left")
            if not now.created_at:
                given = {"messages": [("user", "My card is gone")]}
            else:
                given = Command(resume="debit") if now.interrupts else None
            values = await self._graph.ainvoke(given, config, durability=shape.durability)
            self._tell(thread_id, "step", trail=values["trail"])
        return None if "__interrupt__" in values else {"trail": values["trail"]}

    async def _read_back(self, thread_id):
        config = _config(thread_id)
        values = (await self._graph.aget_state(config)).values
        history = [
            {
                "id": _id_in(each.config),
                "parent": each.parent_config and _id_in(each.parent_config),
                "step": each.metadata["step"],
                "trail": each.values.get("trail", []),
            }
            async for each in self._graph.aget_state_history(config)
        ]
        self._tell(
            thread_id,
            "read_back",
            state=values | {"messages": [[each.type, each.content] for each in values["messages"]]},
            history=history[::-1],
            durability=Shape(thread_id).durability,
        )

    def _build(self):
        @tool
        async def order_card(card: str) -> str:
            """Order a replacement."""
            return json.dumps(await self._order(card))

        builder = StateGraph(State).add_node("tools", ToolNode([order_card]))
        nodes = {"verify": _nothing, "ask": _ask, "assess": self._assess, "find_card": _nothing, "model": _model}
        for name, work in nodes.items():
            builder.add_node(name, self._marking(name, work))
        builder.add_edge(START, "verify").add_edge("verify", "ask")
        builder.add_edge("ask", "assess").add_edge("ask", "find_card").add_edge(["assess", "find_card"], "model")
        return builder.add_conditional_edges("model", _route, ["tools", "__end__"]).add_edge("tools", "model")

    def _marking(self, name, work):
        async def node(state):
            thread_id, mark = current_run().id, f"{name}:{secrets.token_hex(4)}"
            if Shape(thread_id).durability == "sync":  # That a node starts is then the word that the last is saved.
                self._tell(thread_id, "step", trail=state["trail"])
            await _think(thread_id, name)
            return {"trail": [mark], **await work(state, mark)}

        return node

    async def _assess(self, state, mark):
        run = current_run()
        await run.source(*SOURCE)
        while True:
            verdict = await run.claim("card_stolen", True, confidence=Shape(run.id).confidence, evidence=EVIDENCE)
            self._tell(run.id, "claim", id=verdict.id, status=verdict.status, facts=dict(await run.facts()))
            if verdict.status != "pending":
                return {}

    async def _order(self, card):
        run = current_run()

        async def call(arguments, *, idempotency_key):
            await _think(run.id, "before the bank")
            reply = await self._bank.call("order_card", arguments, idempotency_key=idempotency_key)
            await _think(run.id, "after the bank")
            return reply

        in_doubt = self._bank.look_up if Shape(run.id).looks_up else "retry"
        order = await run.effect("order", call, {"run": run.id, "action": card}, in_doubt=in_doubt)
        self._tell(run.id, "effect", value=order)
        return order


async def _nothing(state, mark):
    return {}


async def _ask(state, mark):
    return {"card": interrupt("Which card?")}


async def _model(state, mark):
    calls = [{"name": "order_card", "args": {"card": state["card"]}, "id": mark}]
    return {"messages": [AIMessage(mark, tool_calls=[] if state["messages"][-1].type == "tool" else calls)]}


async def _route(state):
    return tools_condition(state)


async def _think(thread_id, point):
    await asyncio.sleep(random.Random(f"{thread_id} {point}").uniform(0, THINK_SECONDS_MAX))


def _config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def _id_in(config):
    return config["configurable"]["checkpoint_id"]
