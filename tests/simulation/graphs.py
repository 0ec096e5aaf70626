"""Callers that invoke a real LangGraph graph on one thread, each through a real saver, and get in each other's way.

plan -> act and audit, in parallel -> confirm (which interrupts every other turn)
"""

import asyncio
import contextlib
import itertools
import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt

from safepoint import EffectInDoubt, LeaseLost, RunBusy, RunFinished, Unavailable
from safepoint.integrations.langgraph import SafepointSaver, current_run
from tests.simulation.agents import EVIDENCE
from tests.simulation.network import LEASE_SECONDS

THREAD = "thread"
_CONFIG = {"configurable": {"thread_id": THREAD}}


class State(TypedDict):
    turn: Annotated[int, operator.add]
    marks: Annotated[str, operator.add]  # A string is stored as it is, so the ledger can read it from the log.
    items: Annotated[list[dict], operator.add]  # The same marks, in the form that the saver stores apart.
    answered: Annotated[list[str], operator.add]


def _node(name):
    async def node(state):
        graphs, durability = get_runtime().context
        return await graphs.run_node(name, state, durability)

    return node


def _compile():
    builder = StateGraph(State)
    for name in ("plan", "act", "audit", "confirm"):
        builder.add_node(name, _node(name))
    builder.add_edge(START, "plan").add_edge("plan", "act").add_edge("plan", "audit")
    return builder.add_edge(["act", "audit"], "confirm").compile()


_GRAPH = _compile()


class Graphs:
    def __init__(self, schedule, ledger, agents, payments):
        self._schedule, self._random, self._ledger = schedule, schedule.random, ledger
        self._agents, self._payments = agents, payments
        self._truth = ledger.runs[THREAD]
        self._numbers = itertools.count()

    async def run_node(self, name, state, durability):
        marks, step = state["marks"].split(), f"{state['turn']}.{name}"
        if durability == "sync":  # That a node starts is then the word that the step before it is saved.
            self._ledger.saved(THREAD, marks)
        self._ledger.require(step not in [mark.partition("/")[0] for mark in marks], "a step is done once", step)
        update = await getattr(self, f"_{name}")(state) or {}
        self._schedule.note("node", step, "returned", update)
        mark = f"{step}/{next(self._numbers)}"
        padding = str(next(self._numbers)) * 1000 if self._random.random() < 0.1 else ""  # So snapshots are written.
        return update | {"marks": f"{mark} ", "items": [{"mark": mark, "padding": padding}]}

    async def _plan(self, state):
        """Take a model's time. The saver releases a thread that is idle for long."""
        await asyncio.sleep(self._schedule.stall() if self._random.random() < 0.3 else 0.004)

    async def _act(self, state):
        if self._schedule.pays:
            return {"answered": await self._payments.ask_for_some(current_run(), state["answered"])}
        with contextlib.suppress(EffectInDoubt):
            await self._agents.effect(current_run(), "graph")
        return {}

    async def _audit(self, state):
        await asyncio.sleep(self._random.random() * 0.03)
        if self._random.random() < 0.3:
            run = current_run()
            verdict = await run.claim("field 0", 0, confidence=0.95, evidence=EVIDENCE, wait=0.03)
            self._ledger.claim_returned(THREAD, verdict.id, await run.facts())

    async def _confirm(self, state):
        if state["turn"] % 2:
            interrupt("Go on?")

    async def caller(self, sp, name):
        """Take turns until the storm is over. Some processes have several callers, which share a saver."""
        graph = _GRAPH.copy({"checkpointer": SafepointSaver(sp)})
        async with asyncio.TaskGroup() as callers:
            for number in range(self._random.choice((1, 1, 2, 3))):
                callers.create_task(self._take_turns(graph, f"{name}.{number}"))

    async def _take_turns(self, graph, name):
        while self._schedule.stormy:
            await asyncio.sleep(self._random.random() * 0.3)
            try:
                async with self._schedule.impatience(0.2), contextlib.AsyncExitStack() as block:
                    if self._random.random() < 0.3:
                        await block.enter_async_context(graph.checkpointer.thread(THREAD, wait=0.1))
                    await self._take_turn(graph, name)
            except (Unavailable, LeaseLost, RunBusy, TimeoutError) as error:
                self._schedule.note(name, "gave up:", type(error).__name__)
            except RunFinished:
                return

    async def _take_turn(self, graph, name):
        """Resume the thread's unfinished turn, or start a new one. New input sometimes replaces an unfinished turn."""
        acknowledged = set(self._truth.acknowledged)
        now = await graph.aget_state(_CONFIG)
        self._ledger.found(name, acknowledged, self._marks_in(now.values))
        if not now.next or self._random.random() < 0.2:
            given = {"turn": 1}
        else:
            given = Command(resume=True) if now.interrupts else None
        durability = self._random.choice(("sync", "sync", "async", "exit"))
        self._schedule.note(name, "invokes with", given, durability)
        values = await graph.ainvoke(given, _CONFIG, durability=durability, context=(self, durability))
        self._schedule.note(name, "returned")
        self._ledger.saved(THREAD, self._marks_in(values))

    def _marks_in(self, values):
        marks, items = values.get("marks", "").split(), [each["mark"] for each in values.get("items", ())]
        self._ledger.require(items == marks, "a thread reads back as it was written", marks, items)
        return marks

    async def last_caller(self, sp):
        """Take one more turn, and compare the thread's history with the log."""
        await asyncio.sleep(3 * LEASE_SECONDS)  # Every outage has ended.
        graph = _GRAPH.copy({"checkpointer": SafepointSaver(sp)})
        with contextlib.suppress(RunFinished):
            async with graph.checkpointer.thread(THREAD, wait=10):
                await self._take_turn(graph, "last")
        history = {
            each.config["configurable"]["checkpoint_id"]: self._marks_in(each.checkpoint["channel_values"])
            async for each in graph.checkpointer.alist(_CONFIG)
        }
        logged = self._truth.checkpoints
        self._ledger.require(history == logged, "a thread reads back as it was written", history, logged)
