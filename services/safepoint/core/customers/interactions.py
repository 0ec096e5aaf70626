"""A customer's runs that have ended, and which of them last resolved something."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from safepoint.core.limits import RECENT_INTERACTIONS
from safepoint.core.log.head import Head
from safepoint.core.log.records import Record, Status
from safepoint.core.log.run_outcomes import was_finished
from safepoint.core.log.view import data_of
from safepoint.core.ports import RunRow
from safepoint.core.times import to_datetime

# The last resolution is looked for among this many ended runs. Only a run's content tells whether it has a summary.
RESOLUTION_RUNS = 20


class Interaction(BaseModel):
    """A run of the customer's that has ended.

    Its `outcome` is the one given to `finish`, or else `completed`, `idle`, `left`, `failed` or `canceled`.
    """

    model_config = ConfigDict(frozen=True)

    id: str
    at: datetime
    summary: str | None
    result: Any
    outcome: str = "completed"


def interaction_of(run: RunRow, end: Record | None) -> Interaction:
    """Return an ended run's interaction. Give `end` only for a run that completed, as no other has a result."""
    data = data_of(end) if end else {"summary": None, "result": None}
    return Interaction(id=run.ref.id, at=to_datetime(run.head.ended_at or 0), outcome=str(run.head.outcome), **data)


def is_recent(head: Head, recent: Sequence[Interaction]) -> bool:
    """Whether an ended run belongs among these interactions, which are newest first."""
    return len(recent) < RECENT_INTERACTIONS or to_datetime(head.ended_at or 0) > recent[-1].at


def interaction_candidates(runs: Iterable[RunRow]) -> list[RunRow]:
    """Return the ended runs that a context needs, newest first. The query `customers.sql` makes the same choice.

    They are the latest few, and the completed ones back to the latest that its own code finished.
    """
    ended = sorted((run for run in runs if run.head.ended), key=lambda run: run.head.ended_at or 0, reverse=True)
    chosen, has_finished = [], False
    for rank, run in enumerate(ended[:RESOLUTION_RUNS]):
        if rank < RECENT_INTERACTIONS or (run.head.ended is Status.COMPLETED and not has_finished):
            chosen.append(run)
        has_finished |= was_finished(run.head.outcome)
    return chosen


def last_resolution(interactions: Iterable[Interaction]) -> Any:
    """Return the summary, or else the result, of the first run that its code finished or that has a summary."""
    resolved = (each for each in interactions if each.summary or was_finished(each.outcome))
    return next((each.summary or each.result for each in resolved), None)
