"""DBOS: a conversation is an async workflow, and a turn is a step that returns the new message."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from dbos import DBOS, SetWorkflowID

from benchmarks.contenders.base import Contender
from benchmarks.sizes import FULL
from benchmarks.timing import clock
from benchmarks.workload import Conversation, Message

# Turns and clock readings pass beside the workflow, or DBOS would store them as its input and output.
_live: dict[str, tuple[Conversation, list[float]]] = {}


@DBOS.step()
async def _turn(message: dict[str, Any], typed: bool) -> Message | dict[str, Any]:
    return Message(**message) if typed else dict(message)


@DBOS.workflow()
async def _chat(run_id: str, prompt: dict[str, Any], typed: bool) -> None:
    talk, stamps = _live[run_id]
    messages: list[Any] = [prompt]
    stamps.append(clock())
    for turn in talk.turns:
        messages.append(await _turn(turn, typed))
        stamps.append(clock())


class _Dbos(Contender):
    schema = "dbos"

    def __init__(self, *, typed: bool) -> None:
        self.name = "DBOS, pydantic" if typed else "DBOS"
        self.typed = typed

    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        _live[run_id] = talk, []
        with SetWorkflowID(run_id):
            await _chat(run_id, talk.prompt, self.typed)
        return _live.pop(run_id)[1]


@contextlib.asynccontextmanager
async def open_dbos(postgres_url: str) -> AsyncIterator[list[Contender]]:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": postgres_url,
            "sys_db_pool_size": FULL.concurrent_runs,
            # A single run then stays on one warm connection.
            "db_engine_kwargs": {"pool_use_lifo": True},
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    try:
        yield [_Dbos(typed=False), _Dbos(typed=True)]
    finally:
        DBOS.destroy()
