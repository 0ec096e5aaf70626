from typing import Annotated, Literal

import typer

from safepoint.cli.common import Limit, Tenant, json_option, with_client, with_stale_warning
from safepoint.cli.output import (
    JsonFlag,
    console,
    print_fields,
    print_json,
    print_table,
    print_transcript,
    report,
    report_table,
)
from safepoint.core.evidence.checking import not_found_words
from safepoint.core.log.records import Evidence, EvidenceCheck
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.policy.reviewing import Role
from safepoint.core.state.shape_words import shape_words
from safepoint.core.state.shapes import Shape, resolved
from safepoint.sdk.calls.reports import ReviewDetails

app = typer.Typer(no_args_is_help=True, help="Work the review queue: evidence first, then your own view, then decide.")

ReviewId = Annotated[str, typer.Argument(metavar="ID", help="The review's id.")]
Reviewer = Annotated[str, typer.Option(help="Your name, for the record.")]
Note = Annotated[str | None, typer.Option(help="Why. The run gets it too.")]
Reason = Annotated[str | None, typer.Option(help="Why. An override or a refusal needs it. The run gets it too.")]
ReviewerRole = Annotated[Role, typer.Option(help="Your role. Only a senior may take an escalated review.")]


@app.command("list")
def list_reviews(
    run: Annotated[str | None, typer.Option(help="Only this run's.")] = None,
    kind: Annotated[str | None, typer.Option(help="claim, sample, proposal, checkpoint, effect or handoff.")] = None,
    limit: Limit = 100,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """List the open reviews, by deadline and then by age."""
    reviews = with_stale_warning(lambda sp: sp.reviews.list(run=run, kind=kind, limit=limit), tenant)
    rows = [
        (each.id, each.run, each.kind, each.name, each.opened_at, each.expires_at, "yes" if each.escalations else "")
        for each in reviews
    ]
    columns = ["Review", "Run", "Kind", "Name", "Opened (UTC)", "Expires", "Escalated"]
    report_table(reviews, columns, rows, "No open reviews.", as_json)


@app.command()
def show(
    review: ReviewId,
    reviewer: Annotated[str | None, typer.Option(help="Once you have assessed, shows the agent's conclusion.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Show a review's evidence."""
    _print(with_client(lambda sp: sp.reviews.show(review, reviewer=reviewer), tenant), as_json)


@app.command()
def assess(
    review: ReviewId,
    text: Annotated[str, typer.Argument(help="What you would conclude from the evidence.")],
    reviewer: Reviewer,
    role: ReviewerRole = Role.SENIOR,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Give your own conclusion. Then you are shown the agent's, and may decide."""
    _print(with_client(lambda sp: sp.reviews.assess(review, text, reviewer=reviewer, role=role), tenant), as_json)


@app.command()
def decide(
    review: ReviewId,
    decision: Annotated[Literal["approve", "override", "refuse", "escalate"], typer.Argument(case_sensitive=False)],
    reviewer: Reviewer,
    value: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="For override: the right value, action or arguments."),
    ] = None,
    note: Reason = None,
    role: ReviewerRole = Role.SENIOR,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Decide a review that you have assessed. The first decision stands."""
    given = {} if value is None else {"value": json_option(value, "--value")}
    details = with_client(
        lambda sp: sp.reviews.decide(review, decision, reviewer=reviewer, role=role, note=note, **given), tenant
    )
    outcome = "escalated: it starts again with another, senior reviewer" if details.status == "open" else details.status
    report(details, f"Review {details.id} is {outcome}.", as_json)


@app.command("hand-back")
def hand_back(
    review: ReviewId,
    reviewer: Reviewer,
    value: Annotated[str, typer.Option(metavar="JSON", help="What the agent gets back.")] = "null",
    note: Note = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Return a handed-off case to its agent."""
    returned = json_option(value, "--value")
    details = with_client(lambda sp: sp.reviews.hand_back(review, returned, reviewer=reviewer, note=note), tenant)
    report(details, f"Run {details.run} is back with its agent.", as_json)


def _check_in_words(evidence: Evidence, check: EvidenceCheck | None) -> str:
    if check is None:
        return "Not checked."
    if not check.found:
        return not_found_words(evidence, check)
    marked = "".join(f">>>{text}<<<" if is_quoted else text for text, is_quoted in check.pieces())
    return f"Found in {check.source}: {' '.join(marked.split())}" if marked else f"Found in {check.source}."


def _print_shape(what: str, root: Shape) -> None:
    shape = resolved(root, root)
    console.print()
    if not (fields := shape.get("properties")):
        print_fields({f"{what} must be": shape_words(shape, root)})
        return
    needed = shape.get("required", ())
    rows = [(name, shape_words(each, root), "yes" if name in needed else "") for name, each in fields.items()]
    print_table([f"{what} has the field", "Which is", "Needed"], rows)


def _print(review: ReviewDetails, as_json: bool) -> None:
    if as_json:
        print_json(review)
        return
    heading = {"id", "run", "kind", "name", "status", "opened_at", "expires_at", "escalated_by"}
    print_fields(review.model_dump(include=heading))
    if review.evidence_is_transcript:
        console.print()
        print_transcript((each.source, each.excerpt) for each in review.evidence)
    elif review.evidence:
        console.print()
        rows = [
            (each.source, each.excerpt, each.retrieved_at, _check_in_words(each, check))
            for each, check in zip(review.evidence, review.checks, strict=True)
        ]
        print_table(["Source", "Excerpt", "Retrieved", "Check"], rows)
    console.print()
    if review.details:
        print_fields(review.details)
    if review.shape and review.status == "open":
        _print_shape("A result" if review.kind == "effect" else "An override", review.shape)
    if review.id in review.assess_first:
        console.print("Based on this evidence, what would you conclude?", style="bold")
        console.print(f'safepoint reviews assess {review.id} --reviewer NAME "YOUR CONCLUSION"', soft_wrap=True)
    elif review.withheld:
        console.print("The rest could give away a conclusion under review. Assess these, then pass --reviewer:")
        console.print("\n".join(review.assess_first))
    if review.events:
        console.print()
        rows_of_events = [(each.at, each.reviewer, each.what, each.text, each.value) for each in review.events]
        print_table(["At (UTC)", "Reviewer", "Did", "Said", "Value"], rows_of_events)
