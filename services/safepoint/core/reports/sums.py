"""Adds runs up into figures, in memory that does not grow with their number."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from safepoint.core.reports.results import ApprovalFigures, Figures, ModelFigures, Percentiles, ToolFigures
from safepoint.core.reports.shares import share
from safepoint.core.reports.tally import OTHER, Tally
from safepoint.core.reports.traits import ReportedRun

# Of tools, and of models. Further ones are added up as `OTHER`.
NAMES_PER_REPORT_MAX = 500
_APPROVAL_ENDS = ("approved", "overridden", "refused", "expired", "withdrawn")

ByName = defaultdict[str, defaultdict[str, Any]]


class Sums:
    def __init__(self) -> None:
        self._runs = Counter[str]()  # How many runs have each property.
        self._outcomes = Counter[str]()
        self._counts, self._reply_ms, self._approval_ms = (defaultdict[str, int](int) for _ in range(3))
        self._tools: ByName = defaultdict(lambda: defaultdict(int))
        self._models: ByName = defaultdict(lambda: defaultdict(int))

    def add(self, run: ReportedRun, *, is_a_week_old: bool) -> None:
        if run.tally:
            self._add_sums(run.tally)
        if run.moved:  # Its call is one contact, which counts by the run that it moved to.
            return
        runs = self._runs
        runs["all"] += 1
        if run.outcome:
            self._outcomes[run.outcome] += 1
        if run.has_customer:
            runs["with_customer"] += 1
            runs["repeats"] += run.repeat_contact
            if is_a_week_old:  # A younger run has had less time for it, which would flatter the newer of two prompts.
                runs["week_old"] += 1
                runs["came_back"] += run.came_back
        if run.tally:
            self._add_shares(run.tally)

    def _add_shares(self, tally: Tally) -> None:
        runs = self._runs
        runs["counted"] += 1
        runs["no_person"] += "person" not in tally.counts
        runs["with_turns"] += "turns" in tally.counts
        runs["handed_off"] += "handoffs" in tally.counts
        runs["tool_trouble"] += any(each.get("failed") or each.get("in_doubt") for each in tally.tools.values())

    def _add_sums(self, tally: Tally) -> None:
        _add_all(self._counts, tally.counts)
        _add_all(self._reply_ms, tally.reply_ms)
        _add_all(self._approval_ms, tally.approval_ms)
        _add_by_name(self._tools, tally.tools)
        _add_by_name(self._models, tally.models)

    def figures(self) -> Figures:
        runs, counts, ended = self._runs, self._counts, self._outcomes.total()
        outcomes = sorted(self._outcomes.items(), key=lambda each: (-each[1], each[0]))
        tools = [
            ToolFigures(tool=name, calls=each["calls"], failed=each["failed"], in_doubt=each["in_doubt"])
            for name, each in self._tools.items()
        ]
        models = [_model(name, each) for name, each in sorted(self._models.items())]
        costs = [each.cost for each in models if each.cost is not None]
        ends = {name: counts[name] for name in _APPROVAL_ENDS}
        return Figures(
            runs=runs["all"],
            open=runs["all"] - ended,
            uncounted=runs["all"] - runs["counted"],
            outcomes={name: share(count, ended) for name, count in outcomes},
            no_person=share(runs["no_person"], runs["counted"]),
            handed_off=share(runs["handed_off"], runs["counted"]),
            tool_trouble=share(runs["tool_trouble"], runs["counted"]),
            repeat_contacts=share(runs["repeats"], runs["with_customer"]),
            came_back=share(runs["came_back"], runs["week_old"]),
            handoffs=counts["handoffs"],
            turns=counts["turns"],
            turns_per_run=counts["turns"] / runs["with_turns"] if runs["with_turns"] else None,
            failed_turns=counts["failed_turns"],
            reply_seconds=_times(self._reply_ms),
            approvals=ApprovalFigures(
                asked=counts["approvals"],
                open=counts["approvals"] - sum(ends.values()),
                wait_seconds=_times(self._approval_ms),
                **ends,
            ),
            tools=sorted(tools, key=lambda each: (-each.failed - each.in_doubt, -each.calls, each.tool)),
            crashes=counts["crashes"],
            input_tokens=sum(each.input_tokens for each in models),
            output_tokens=sum(each.output_tokens for each in models),
            cost=round(sum(costs), 9) if costs else None,
            unpriced_calls=sum(each.unpriced_calls for each in models),
            models=models,
        )


def _add_all(sums: defaultdict[str, Any], amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        sums[name] += amount


def _add_by_name(sums: ByName, amounts: Mapping[str, Mapping[str, float]]) -> None:
    for name, each in amounts.items():
        _add_all(sums[name if name in sums or len(sums) < NAMES_PER_REPORT_MAX else OTHER], each)


def _model(name: str, sums: Mapping[str, Any]) -> ModelFigures:
    return ModelFigures(
        model=name,
        calls=sums["calls"],
        input_tokens=sums["input_tokens"],
        output_tokens=sums["output_tokens"],
        cost=round(sums["cost"], 9) if sums["priced_calls"] else None,
        unpriced_calls=sums["calls"] - sums["priced_calls"],
    )


def _times(waits: Mapping[str, int]) -> Percentiles:
    """`waits` says how often each number of milliseconds occurred. A percentile is the wait of the nearest rank."""
    ordered, total = sorted((int(wait), count) for wait, count in waits.items()), sum(waits.values())

    def percentile(percent: int) -> float | None:
        rank = math.ceil(total * percent / 100)
        for wait, count in ordered:
            if (rank := rank - count) <= 0:
                return wait / 1000
        return None

    return Percentiles(count=total, median=percentile(50), p95=percentile(95), p99=percentile(99))
