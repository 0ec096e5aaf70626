from pathlib import Path
from typing import Annotated

import typer

from safepoint.admin.calibration.budgets import BudgetStatus
from safepoint.admin.calibration.csv_file import Columns, parse_share, read_observations
from safepoint.admin.calibration.fields import Calibration, calibration_of
from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.report import Report, build_report
from safepoint.admin.calibration.threshold import recommend_threshold, rows_needed
from safepoint.admin.calibration.verdicts import Checked, FieldVerdict, fixed_threshold_verdict
from safepoint.cli.budgets import load_outcomes, print_budgets
from safepoint.cli.common import Tenant, with_stale_warning
from safepoint.cli.output import JsonFlag, cell, console, errors, print_json, print_table
from safepoint.common.policy_file import load_policy
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.policy.model import GatePolicy, Policy, Rule
from safepoint.core.ports import Topic
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.settings import load_settings

_WRONG_SHOWN = 5


def calibrate(
    file: Annotated[Path | None, typer.Argument(help="A CSV file. Without one, the stored claims are read.")] = None,
    predicted: Annotated[str | None, typer.Option(metavar="COLUMN", help="What the model said.")] = None,
    actual: Annotated[str | None, typer.Option(metavar="COLUMN", help="What was true.")] = None,
    correct: Annotated[str | None, typer.Option(metavar="COLUMN", help="Whether it was right: yes or no.")] = None,
    confidence: Annotated[str, typer.Option(metavar="COLUMN", help="From 0 to 1, or a percentage.")] = "confidence",
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Report on each of its values.")] = None,
    encoding: Annotated[str, typer.Option(help="The file's text encoding.")] = "utf-8-sig",
    max_error: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Judge by this limit on the error, and recommend a threshold.")
    ] = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Report at this threshold, in place of the policy's.")
    ] = None,
    load: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Give the file's outcomes to this field's error budget.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="With --load: the `model` or `prompt` they are of.")
    ] = None,
    budgets: Annotated[bool, typer.Option("--budgets", help="Show only where each error budget stands.")] = False,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Compare confidence with outcomes, and find the threshold that the data supports."""
    limit, tried = _share(max_error, "--max-error"), _share(threshold, "--threshold")
    policy = load_policy(load_settings().config) if tried is None else Policy(gate=GatePolicy(threshold=tried))
    if label and load is None:
        raise InvalidArgument("--label goes with --load FIELD.")
    statuses: list[BudgetStatus] = []
    if load is not None:
        if file is None:
            raise InvalidArgument("--load needs a CSV file: `safepoint calibrate FILE --load FIELD ...`.")
        groups = read_observations(
            file, Columns(confidence, _outcome_columns(predicted, actual, correct), by), encoding
        )
        load_outcomes(groups, load, label or [], by, limit, tenant, as_json=as_json)
        return
    if budgets and file is not None:
        raise InvalidArgument("--budgets reads the stored claims. Leave out the file, or give it with --load FIELD.")
    if file is not None:
        columns = Columns(confidence, _outcome_columns(predicted, actual, correct), by)
        reports = [
            _file_report(group, observations, policy.gate.rule_for(group if by else None), limit)
            for group, observations in read_observations(file, columns, encoding).items()
        ]
        verdicts = {each.group: [each.verdict] for each in reports if each.verdict}
    elif predicted or actual or correct or by or confidence != "confidence":
        raise InvalidArgument("Columns belong to a CSV file. Name it: `safepoint calibrate FILE ...`.")
    else:
        stored = with_stale_warning(lambda sp: _stored(sp, None if tried is None else policy, limit), tenant)
        reports, statuses = [each.report for each in stored.fields if each.report], stored.budgets
        verdicts = {each.name: [budget.verdict for budget in each.budgets] or [each.verdict] for each in stored.fields}
    if budgets:
        print_budgets(statuses, as_json=as_json)
        return
    if as_json:
        print_json(reports)
    else:
        _print(reports, verdicts)
        if statuses:
            console.print()
            print_budgets(statuses, as_json=False)
    for report in reports:
        for warning in report.warnings:
            errors.print(cell(f"Warning ({report.group}): {warning}"))


def _share(text: str | None, option: str) -> float | None:
    try:
        return None if text is None else parse_share(text)
    except ValueError:
        raise InvalidArgument(f"{option} takes a number from 0 to 1, or a percentage with its sign.") from None


def _outcome_columns(predicted: str | None, actual: str | None, correct: str | None) -> tuple[str] | tuple[str, str]:
    if predicted and actual and not correct:
        return predicted, actual
    if correct and not predicted and not actual:
        return (correct,)
    raise InvalidArgument("Say which rows were right: give both --predicted and --actual, or else only --correct.")


def _file_report(group: str, observations: list[Observation], rule: Rule, max_error: float | None) -> Report:
    """Report at the rule's threshold. A budget has no fixed one, so then at the one that the file supports."""
    threshold, limit = rule.threshold, rule.max_error if max_error is None else max_error
    if rule.max_error is not None:
        supported = recommend_threshold(observations, rule.max_error)
        threshold = max(rule.threshold, 1.0 if supported is None else supported)
    report = build_report(group, observations, threshold, limit)
    checked = Checked([each for each in observations if each.confidence >= threshold])
    return report.model_copy(update={"verdict": fixed_threshold_verdict(checked, observations, threshold, limit)})


async def _stored(sp: Safepoint, tried: Policy | None, max_error: float | None) -> Calibration:
    """`tried` has a threshold to report at, in place of the policy's and of any budget's."""
    setup = setup_of(sp)
    await setup.connected().persisted(Topic.CHECKPOINTS)
    backend, tenant = setup.connected().backend, setup.settings.tenant
    return await calibration_of(backend, tenant, tried or setup.policy, max_error, ignore_budgets=tried is not None)


def _print(reports: list[Report], verdicts: dict[str, list[FieldVerdict]]) -> None:
    def figures(report: Report) -> list[str]:
        shares = (report.accuracy, report.ece, report.brier, report.coverage, report.error_rate)
        return ["-" if each is None else f"{each:.4f}" for each in shares]

    print_table(
        ["Group", "Rows", "Accuracy", "ECE", "Brier", "Coverage", "Error"],
        [(each.group, each.rows, *figures(each)) for each in reports],
        empty="No claim has a known outcome yet. Decide a review, call `sp.outcome`, or name a CSV file.",
    )
    if any(each.is_weighted for each in reports):
        console.print("Rows are counts. The other figures are weighted, as a sample stands for many claims.")
    findings = {each.group: _findings(each) for each in reports}
    for group, own in verdicts.items():
        console.print()
        console.print(cell(group), style="bold")
        for line in [*(line for verdict in own for line in _words(verdict)), *findings.get(group, [])]:
            console.print(cell(f"  {line}"), soft_wrap=True)


def _words(verdict: FieldVerdict) -> list[str]:
    labels = "".join(f"{name}={value}: " for name, value in verdict.labels.items())
    return [f"{labels}{verdict.headline}. {verdict.reason}", *filter(None, [verdict.advice])]


def _findings(report: Report) -> list[str]:
    lines = [f"Wrong, yet at or above the threshold of {report.threshold}: {report.confident_wrong_count:,}"]
    lines += [f"  {each.run or each.id}, at {each.confidence}" for each in report.confident_wrong[:_WRONG_SHOWN]]
    if report.reviewed:
        lines.append(f"Reviewers overrode {report.overridden:,} of {report.reviewed:,}.")
    if report.max_error is not None:
        lines.append(_recommendation(report, report.max_error))
    return lines


def _recommendation(report: Report, max_error: float) -> str:
    goal = f"error under {max_error * 100:g}% with 95% confidence"
    if report.recommended_threshold is None:
        return (
            f"The data cannot support a threshold with {goal}. That takes at least {rows_needed(max_error):,} "
            "outcomes at or above it if none is wrong, and more if some are."
        )
    return (
        f"Recommended threshold: {report.recommended_threshold}, for {goal} "
        f"(here, coverage {report.recommended_coverage:.4f} and error {report.recommended_error_rate:.4f})."
    )
