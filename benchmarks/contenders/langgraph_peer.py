"""LangGraph with its Postgres saver: a conversation is one invocation, and a turn is a step of a node that loops."""

import contextlib
import operator
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from benchmarks.contenders.base import Contender
from benchmarks.timing import clock
from benchmarks.workload import Conversation, Message


def _extend(messages: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
    return [*messages, *(each for write in writes for each in write)]


class _Plain(TypedDict):
    messages: Annotated[list[dict[str, Any]], operator.add]


class _Delta(TypedDict):
    messages: Annotated[list[dict[str, Any]], DeltaChannel(_extend)]


class _Typed(BaseModel):
    messages: Annotated[list[Message], operator.add]


class LangGraph(Contender):
    def __init__(self, name: str, state: type, postgres_url: str, exits: contextlib.AsyncExitStack) -> None:
        self.name = name
        self.schema = f"langgraph{state.__name__.lower()}"
        self.typed = state is _Typed
        self._url = f"{postgres_url}?options=-csearch_path%3D{self.schema}"
        self._exits = exits
        self._live: dict[str, tuple[Conversation, list[float]]] = {}
        self._builder = StateGraph(state).add_node("turn", self._turn, input_schema=state).add_edge(START, "turn")
        # A saver runs one query at a time, even on a pool, so each concurrent run gets a saver and a connection.
        self._idle: list[Any] = []

    async def _connect(self) -> Any:
        saver = await self._exits.enter_async_context(AsyncPostgresSaver.from_conn_string(self._url))
        return self._builder.compile(checkpointer=saver)

    async def set_up(self) -> None:
        graph = await self._connect()
        await graph.checkpointer.conn.execute(f"CREATE SCHEMA {self.schema}")
        await graph.checkpointer.setup()
        self._idle.append(graph)

    async def _turn(self, state, config):  # LangGraph reads a node's annotations as its schema.
        talk, stamps = self._live[config["configurable"]["thread_id"]]
        stamps.append(clock())
        if len(stamps) > len(talk.turns):
            return None
        return Command(update={"messages": [self._message(talk.turns[len(stamps) - 1])]}, goto="turn")

    def _message(self, fields: dict[str, Any]) -> Any:
        return Message(**fields) if self.typed else dict(fields)

    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        graph = self._idle.pop() if self._idle else await self._connect()
        self._live[run_id] = talk, []
        config = {"configurable": {"thread_id": run_id}, "recursion_limit": len(talk.turns) + 10}
        await graph.ainvoke({"messages": [self._message(talk.prompt)]}, config, durability="sync")
        self._idle.append(graph)
        return self._live.pop(run_id)[1]

    async def messages(self, run_id: str) -> list[Any]:
        snapshot = await self._idle[-1].aget_state({"configurable": {"thread_id": run_id}})
        return list(snapshot.values["messages"])


@contextlib.asynccontextmanager
async def open_langgraph(postgres_url: str) -> AsyncIterator[list[Contender]]:
    states = {"LangGraph": _Plain, "LangGraph, pydantic": _Typed, "LangGraph, DeltaChannel": _Delta}
    async with contextlib.AsyncExitStack() as exits:
        variants = [LangGraph(name, state, postgres_url, exits) for name, state in states.items()]
        for each in variants:
            await each.set_up()
        yield list(variants)
