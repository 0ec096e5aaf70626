"""Finds, before a deploy, the open runs that the new code could not load."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from safepoint.common.error_text import describe_error
from safepoint.common.listing import pages_of_runs
from safepoint.core.engine.tools import arguments_of, status_of
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.log.journal import Journal
from safepoint.core.log.view import view_of
from safepoint.core.ports import LATEST, RunFilter, RunRow, Topic
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.tool import BadArguments, Tool
from safepoint.sdk.host import Reader

_PAGE = 200
_AT_ONCE = 8
_CATCH_UP_TIMEOUTS = 3


@dataclass(frozen=True, slots=True)
class Problem:
    tenant: str
    run: str
    agent: str
    problem: str


@dataclass(frozen=True, slots=True)
class Check:
    checked: int
    problems: list[Problem]
    # Open runs of agents that this code does not have. Another worker may host them, or none.
    other_agents: dict[str, int]


def _unmakeable_action(journal: Journal, tools: Mapping[str, Tool]) -> str | None:
    """Describe an action that awaits approval, and that these tools would reject once a person had approved it."""
    for key, action in journal.conversation.actions.items() if journal.conversation else ():
        if status_of(journal, key) == "awaiting_approval":
            if action.tool not in tools:
                return f"{key} awaits approval, and this code has no tool {action.tool!r}."
            try:
                tools[action.tool].bind(arguments_of(journal, key))
            except (BadArguments, InvalidArgument):
                return f"{key} awaits approval, and its arguments do not fit this code's tool."
    return None


async def check_open_runs(sp: Safepoint) -> Check:
    """Load each open run's state with its agent's schema. This takes no lease and writes nothing."""
    setup = setup_of(sp)
    connection, slots = setup.connected(), asyncio.Semaphore(_AT_ONCE)
    problems: list[Problem] = []
    others: dict[str, int] = {}
    schemas = {name: each.schema for hosted in (setup.agents, setup.handlers) for name, each in hosted.items()}

    async def load(run: RunRow, agent: str) -> None:
        try:
            async with slots:
                cursor = await Reader(connection.backend, run.ref).read(LATEST)
            schemas[agent].load(view := view_of(cursor.entries))
            if problem := _unmakeable_action(view.journal, setup.tools):
                problems.append(Problem(run.ref.tenant, run.ref.id, agent, problem))
        except Unavailable:
            raise
        except Exception as error:  # A model's own validators may raise anything.
            problems.append(Problem(run.ref.tenant, run.ref.id, agent, describe_error(error)))

    # The list comes from Postgres. A check that missed some runs would pass a deploy that it should stop.
    await connection.require_persisted(Topic.CHECKPOINTS, None, _CATCH_UP_TIMEOUTS * connection.backend.timeout_seconds)
    checked = 0
    async for page in pages_of_runs(connection.backend, RunFilter(open_only=True, limit=_PAGE)):
        loads = []
        for run in page:
            if run.head.agent in schemas and not run.head.fork:
                loads.append(load(run, run.head.agent))
            elif run.head.agent is not None and not run.head.fork:
                others[run.head.agent] = others.get(run.head.agent, 0) + 1
        await asyncio.gather(*loads)
        checked += len(loads)
    return Check(checked, sorted(problems, key=lambda each: (each.tenant, each.run)), others)
