"""Before a deploy: which open runs could the new code not load?"""

import asyncio
from dataclasses import dataclass

from safepoint.core.errors import Unavailable
from safepoint.core.ports import LATEST, Backend, RunFilter, RunRow, Topic
from safepoint.core.view import fold
from safepoint.runtime.logs import describe_error
from safepoint.sdk.client import Safepoint
from safepoint.sdk.reader import Reader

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


async def _persister_caught_up(backend: Backend) -> None:
    """The list of runs comes from Postgres. A check that missed some would pass a deploy that it should stop."""
    topic = Topic.CHECKPOINTS
    ends = await backend.log.ends(topic)
    try:
        async with asyncio.timeout(_CATCH_UP_TIMEOUTS * backend.timeout_seconds):
            while True:
                stored = await backend.store.offsets()
                if all(stored.get((topic, each), 0) >= end for each, end in ends.items()):
                    return
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise Unavailable(
            "Postgres is behind the log, so some open runs would go unchecked. Check that the persister is running."
        ) from None


async def check_open_runs(sp: Safepoint) -> Check:
    """Takes no lease and writes nothing."""
    connection, slots = sp._connected(), asyncio.Semaphore(_AT_ONCE)
    problems: list[Problem] = []
    others: dict[str, int] = {}

    async def load(run: RunRow, agent: str) -> None:
        try:
            async with slots:
                reading = await Reader(connection.backend, run.ref).read(LATEST)
            sp._agents[agent].schema.load(fold(reading.entries))
        except Unavailable:
            raise
        except Exception as error:  # A model's own validators may raise anything.
            problems.append(Problem(run.ref.tenant, run.ref.id, agent, describe_error(error)))

    await _persister_caught_up(connection.backend)
    where, checked = RunFilter(open_only=True, limit=_PAGE), 0
    while page := await connection.backend.store.runs(where):
        loads = []
        for run in page:
            if run.head.agent in sp._agents and not run.head.fork:
                loads.append(load(run, run.head.agent))
            elif run.head.agent is not None and not run.head.fork:
                others[run.head.agent] = others.get(run.head.agent, 0) + 1
        await asyncio.gather(*loads)
        where, checked = where.after(page[-1]), checked + len(loads)
    return Check(checked, sorted(problems, key=lambda each: (each.tenant, each.run)), others)
