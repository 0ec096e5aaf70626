from pathlib import Path
from typing import Annotated

import typer

from safepoint.admin.calibration.csv_file import Columns, parse_share, read_observations
from safepoint.admin.calibration.report import Report, build_report
from safepoint.admin.calibration.stored import stored_reports
from safepoint.admin.calibration.threshold import rows_needed
from safepoint.cli.common import Tenant, with_stale_warning
from safepoint.cli.output import JsonFlag, cell, console, errors, print_json, print_table
from safepoint.common.policy_file import load_policy
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.policy.model import GatePolicy, Policy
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
        str | None, typer.Option(metavar="SHARE", help="Recommend a threshold whose error is under this, such as 0.03.")
    ] = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Report at this threshold, in place of the policy's.")
    ] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Compare confidence with outcomes, and find the threshold that the data supports."""
    limit, tried = _share(max_error, "--max-error"), _share(threshold, "--threshold")
    policy = load_policy(load_settings().config) if tried is None else Policy(gate=GatePolicy(threshold=tried))
    if file is not None:
        columns = Columns(confidence, _outcome_columns(predicted, actual, correct), by)
        reports = [
            build_report(group, observations, policy.gate.rule_for(group if by else None).threshold, limit)
            for group, observations in read_observations(file, columns, encoding).items()
        ]
    elif predicted or actual or correct or by or confidence != "confidence":
        raise InvalidArgument("Columns belong to a CSV file. Name it: `safepoint calibrate FILE ...`.")
    else:
        reports = with_stale_warning(lambda sp: _stored(sp, policy, limit), tenant)
    if as_json:
        print_json(reports)
    else:
        _print(reports)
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


async def _stored(sp: Safepoint, policy: Policy, max_error: float | None) -> list[Report]:
    connection, tenant = setup_of(sp).connected(), setup_of(sp).settings.tenant
    await connection.persisted(Topic.CHECKPOINTS)
    return await stored_reports(connection.backend.store, tenant, policy, max_error)


def _print(reports: list[Report]) -> None:
    def figures(report: Report) -> list[str]:
        shares = (report.accuracy, report.ece, report.brier, report.coverage, report.error_rate)
        return ["-" if each is None else f"{each:.4f}" for each in shares]

    print_table(
        ["Group", "Rows", "Accuracy", "ECE", "Brier", "Coverage", "Error"],
        [(each.group, each.rows, *figures(each)) for each in reports],
        empty="No claim has a known outcome yet. Decide a review, call `sp.outcome`, or name a CSV file.",
    )
    for report in reports:
        console.print()
        console.print(cell(report.group), style="bold")
        for line in _findings(report):
            console.print(cell(f"  {line}"), soft_wrap=True)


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
