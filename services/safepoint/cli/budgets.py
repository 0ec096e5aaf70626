"""The part of `safepoint calibrate` that is about error budgets."""

from safepoint.admin.calibration.budgets import BudgetStatus, load_past, past_outcomes, status_of
from safepoint.admin.calibration.observations import Observation
from safepoint.admin.table import folded
from safepoint.cli.common import with_client
from safepoint.cli.output import cell, console, errors, print_json, print_table
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_labels, check_name
from safepoint.core.policy.budget import Alarm
from safepoint.core.policy.budget_records import BUDGET_LABELS, BudgetId
from safepoint.core.ports import Topic
from safepoint.sdk.client import Safepoint, setup_of

_CATCH_UP_SECONDS = 30
_ALARMS = {
    Alarm.ERROR_ROSE: "Its error rose above the budget, so it began again.",
    Alarm.SAMPLES_OVERDUE: "Too many of its samples were left without a review, so it began again.",
}


def load_outcomes(
    groups: dict[str, list[Observation]],
    field: str,
    labels: list[str],
    by: str | None,
    max_error: float | None,
    tenant: str,
    *,
    as_json: bool,
) -> None:
    """Load each group of a file into its budget, and show where those stand."""
    given, column = _labels(labels), by and folded(by)
    if column and (column not in BUDGET_LABELS or column in given):
        raise InvalidArgument("With --load, --by names a column `model` or `prompt` that --label does not give.")
    past = {}
    for group, observations in groups.items():
        own = check_labels(given | {column: group} if column else given) or {}
        past[BudgetId.labelled(tenant, check_name(field, "field"), own)] = past_outcomes(observations)

    async def load(sp: Safepoint) -> list[BudgetStatus]:
        connection, limit = setup_of(sp).connected(), max_error or setup_of(sp).policy.gate.rule_for(field).max_error
        if limit is None:
            raise InvalidArgument(
                f"The policy here gives the field {field!r} no `max_error`. Check its name, or pass --max-error."
            )
        await connection.require_persisted(Topic.CHECKPOINTS, None, _CATCH_UP_SECONDS)
        statuses = []
        for budget, outcomes in past.items():
            is_new, rows = await load_past(connection.backend, budget, outcomes)
            statuses.append(await status_of(connection.backend, budget, limit, rows))
            if not is_new:
                errors.print(cell(f"{_name(statuses[-1])}: these outcomes were loaded before, so nothing changed."))
        return statuses

    print_budgets(with_client(load, tenant), as_json=as_json)


def print_budgets(statuses: list[BudgetStatus], *, as_json: bool) -> None:
    if as_json:
        print_json(statuses)
        return
    rows = [
        (_name(each), f"{each.max_error:g}", _threshold(each), each.answered, each.unanswered, each.from_file)
        for each in statuses
    ]
    headings = ["Error budget", "Max error", "Threshold", "Answered", "Unanswered", "From a file"]
    print_table(headings, rows, empty="No claim has been judged under an error budget.")
    for each in statuses:
        if each.threshold is None:
            needs = f"holds every claim, and needs about {each.reviews_needed:,} more reviews, oldest first."
            why = f" {_ALARMS[each.alarm]}" if each.alarm else ""
            console.print(cell(f"{_name(each)} {needs}{why}"), soft_wrap=True)


def _labels(pairs: list[str]) -> dict[str, str]:
    labels = {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
    if not labels.keys() <= set(BUDGET_LABELS) or not all(labels.values()):
        raise InvalidArgument("Write --label as model=VALUE or prompt=VALUE. No other label has evidence of its own.")
    return labels


def _name(status: BudgetStatus) -> str:
    return " ".join([status.field, *(f"{name}={value}" for name, value in status.labels.items())])


def _threshold(status: BudgetStatus) -> str:
    return "-" if status.threshold is None else str(status.threshold)
