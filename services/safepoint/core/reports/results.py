"""What `Safepoint.report` returns."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict


class _Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class Share(_Result):
    """`count` runs out `of` so many. `low` and `high` are its 95% interval. With no runs, the three shares are None."""

    count: int
    of: int
    share: float | None
    low: float | None
    high: float | None


class Percentiles(_Result):
    """Percentiles of `count` waits, in seconds, to two significant digits."""

    count: int
    median: float | None
    p95: float | None
    p99: float | None


class ApprovalFigures(_Result):
    """Tools' approvals and proposals, by how they ended. The waits are those that a reviewer's decision ended.

    `overridden` ones were approved with changes. A refusal that 0.1.0 recorded counts there too.
    """

    asked: int
    approved: int
    overridden: int
    refused: int
    expired: int
    withdrawn: int
    open: int
    wait_seconds: Percentiles


class ToolFigures(_Result):
    """A tool's or an effect's calls: those that were rejected or raised, and those that were in doubt at any time."""

    tool: str
    calls: int
    failed: int
    in_doubt: int


class ModelFigures(_Result):
    """A model's usage. `cost` leaves out the `unpriced_calls`, and is None if no call had a price."""

    model: str
    calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    unpriced_calls: int


class Figures(_Result):
    """The figures of some runs.

    `outcomes` are shares of the runs that have ended. `repeat_contacts` is of those that have a customer, and
    `came_back` of those that are also a week old. `uncounted` runs were stored by an earlier release and have not been
    counted yet, so they are in no other share or sum. `cost` leaves out the `unpriced_calls`.
    """

    runs: int
    open: int
    uncounted: int
    outcomes: dict[str, Share]
    no_person: Share
    handed_off: Share
    tool_trouble: Share
    repeat_contacts: Share
    came_back: Share
    handoffs: int
    turns: int
    turns_per_run: float | None
    failed_turns: int
    reply_seconds: Percentiles
    approvals: ApprovalFigures
    tools: list[ToolFigures]
    crashes: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    unpriced_calls: int
    models: list[ModelFigures]


class _Named(_Result):
    group: str | None


class GroupFigures(Figures, _Named):
    """The runs with one value of a label. `group` is None for those without the label, and "all" with no `by`."""


class _Timed(_Result):
    start: datetime
    end: datetime


class IntervalFigures(Figures, _Timed):
    """The runs that began in one hour, day or week. The first and the last interval are cut to the report's period."""


class Comparison(_Result):
    """How a group's share differs from the baseline's.

    `low` and `high` bound the `difference`. All of a report's comparisons hold together with 95% confidence.
    """

    figure: str
    group: str
    baseline: str
    share: float
    baseline_share: float
    difference: float
    low: float
    high: float
    verdict: Literal["higher", "lower", "unclear"]
    sentence: str


class Report(_Result):
    """The figures of the runs that began in a period: in `total`, in `groups` (largest first), and in a `series`."""

    since: datetime
    until: datetime
    by: str | None
    total: Figures
    groups: list[GroupFigures]
    comparisons: list[Comparison]
    series: list[IntervalFigures]
