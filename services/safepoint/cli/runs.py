from datetime import datetime
from typing import Annotated, Any

import orjson
import typer

from safepoint.cli.choosing import Labels, Outcome, Since, Until
from safepoint.cli.common import (
    Actor,
    Limit,
    Tenant,
    actor_or_user,
    assignments,
    json_option,
    with_client,
    with_stale_warning,
)
from safepoint.cli.export import export
from safepoint.cli.output import (
    JsonFlag,
    console,
    errors,
    print_fields,
    print_json,
    print_table,
    print_transcript,
    report,
    report_table,
)
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.conversation.readable import lines_of
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.forks import set_paths
from safepoint.core.log.records import Status
from safepoint.core.names import DEFAULT_TENANT, RunRef
from safepoint.core.reports.traits import Trait
from safepoint.sdk.calls.reports import RunSummary
from safepoint.sdk.calls.run_filters import labels_of
from safepoint.sdk.calls.settling import Settlement

app = typer.Typer(no_args_is_help=True, help="Read runs, travel through their history, and put stuck ones right.")

app.command()(export)

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
_CHECKPOINT_HELP = "A checkpoint: the start of its id, or an ISO 8601 time."


def _at(text: str) -> str | datetime:
    if not any(mark in text for mark in "-:"):
        return text.lower()
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgument(f"{text!r} is neither a checkpoint's id nor a time like 2026-03-02T09:40:00Z.") from None


@app.command("list")
def list_runs(
    status: Annotated[Status | None, typer.Option(case_sensitive=False)] = None,
    customer: Annotated[str | None, typer.Option(metavar="ID", help="Only this customer's.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's.")] = None,
    outcome: Outcome = None,
    label: Labels = None,
    since: Since = None,
    until: Until = None,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Go on from an earlier page.")] = None,
    in_doubt: Annotated[bool, typer.Option("--in-doubt", help="Only runs with an effect in doubt.")] = False,
    having: Annotated[Trait | None, typer.Option(case_sensitive=False, help="Only the runs behind a figure.")] = None,
    tool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only runs that called it, or had the trouble in --having.")
    ] = None,
    slower_than: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Only runs with a reply that took at least this long.")
    ] = None,
    without_label: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs that lack this label.")] = None,
    forks: Annotated[bool, typer.Option(help="List forks too. Reports leave them out.")] = True,
    limit: Limit = 100,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """List runs, newest first."""
    labels = labels_of(label or [])
    runs = with_stale_warning(
        lambda sp: sp.runs(
            status=status,
            customer=customer,
            agent=agent,
            outcome=outcome,
            labels=labels,
            since=since,
            until=until,
            in_doubt=in_doubt,
            having=having,
            tool=tool,
            slower_than=slower_than,
            without_label=without_label,
            forks=forks,
            after=after,
            limit=limit,
        ),
        tenant,
    )
    rows = [
        (r.id, _standing(r), r.customer, r.agent, r.last_event, r.updated_at, ", ".join(r.in_doubt), _labels(r))
        for r in runs
    ]
    columns = ["Run", "Status", "Customer", "Agent", "Last event", "Updated (UTC)", "In doubt", "Labels"]
    report_table(runs, columns, rows, "No runs.", as_json)
    if len(runs) == limit and not as_json:
        errors.print(f"There may be more. For the next page, add --after {runs[-1].cursor}", soft_wrap=True)


def _standing(run: RunSummary) -> str:
    return run.status if run.outcome in (None, run.status) else f"{run.status} ({run.outcome})"


def _labels(run: RunSummary) -> str:
    return ", ".join(f"{name}={value}" for name, value in run.labels.items())


@app.command()
def show(
    run: RunId,
    at: Annotated[str | None, typer.Option(help=f"Print only the state, as it was. {_CHECKPOINT_HELP}")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Show a run: its status, facts, steps, effects and state."""
    if at is not None:
        print_json(with_client(lambda sp: sp.state(run, _at(at)), tenant))
        return
    details = with_client(lambda sp: sp.show(run), tenant)
    if as_json:
        print_json(details)
        return
    unset = {name for name in ("fork", "archived", "on_hold", "unread_signals") if not getattr(details, name)}
    fields = dict(details) | {"status": _standing(details), "labels": _labels(details) or None}
    print_fields(
        {name: value for name, value in fields.items() if name not in {"state", "effects", "outcome", "cursor", *unset}}
    )
    if details.effects:
        console.print()
        rows = [(each.name, each.status, each.idempotency_key, each.result) for each in details.effects]
        print_table(["Effect", "Status", "Idempotency key", "Result"], rows)
    console.print("\nstate", style="bold")
    print_json(details.state)
    if ConversationRef.of_run(RunRef(details.tenant, details.id)):
        console.print("\n`safepoint runs transcript` prints what was said.")


@app.command()
def transcript(run: RunId, tenant: Tenant = DEFAULT_TENANT, as_json: JsonFlag = False) -> None:
    """Print what was said and done in a conversation's run. With --json: as chat messages, attachments included."""
    messages = with_client(lambda sp: sp.transcript(run), tenant)
    if as_json:
        print_json(messages)
    else:
        print_transcript(lines_of(messages))


@app.command()
def history(
    run: RunId,
    everything: Annotated[bool, typer.Option("--all", help="Add messages, openings, decisions and the like.")] = False,
    path: Annotated[
        str | None, typer.Option(help="Only the checkpoint that last changed this part of the state.")
    ] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """List a run's safe boundaries, oldest first."""
    if path is None:
        entries = with_client(lambda sp: sp.history(run, everything=everything), tenant)
    else:
        entries = [with_client(lambda sp: sp.last_change(run, path), tenant)]
    columns = ["Checkpoint", "At (UTC)", "Event", "Name", "Tier", "Outcome", "By"]
    rows = [(each.id[:10], each.at, each.event, each.name, each.tier, each.outcome, each.actor) for each in entries]
    report_table(entries, columns, rows, "No boundaries yet.", as_json)


@app.command()
def diff(
    run: RunId,
    before: Annotated[str, typer.Argument(help=_CHECKPOINT_HELP)],
    after: Annotated[str | None, typer.Argument(help="By default, the latest.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Show how the state changed between two checkpoints."""
    patch = with_client(lambda sp: sp.diff(run, _at(before), None if after is None else _at(after)), tenant)
    rows = [(each["op"], each["path"], _operand(each)) for each in patch]
    report_table(patch, ["Change", "Path", "Value"], rows, "No change.", as_json)


def _operand(operation: dict[str, Any]) -> str:
    if "from" in operation:
        return f"from {operation['from']}"
    return orjson.dumps(operation["value"]).decode() if "value" in operation else ""


@app.command()
def fork(
    run: RunId,
    at: Annotated[str | None, typer.Option(help=f"{_CHECKPOINT_HELP} By default, the latest.")] = None,
    new_id: Annotated[str | None, typer.Option("--id", help="The fork's id.")] = None,
    state: Annotated[list[str] | None, typer.Option("--set", metavar="PATH=JSON", help="Edit the state.")] = None,
    effect: Annotated[
        list[str] | None, typer.Option(metavar="NAME=JSON", help="Give an effect another result.")
    ] = None,
    new_effect: Annotated[
        list[str] | None, typer.Option(metavar="NAME=JSON", help="Give a result to an effect the run never reached.")
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Let the fork start effects on the outside world.")] = False,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Copy a run as it was at a checkpoint."""
    edits, effects = assignments(state, "--set"), assignments(effect, "--effect")
    edit = (lambda stored: set_paths(stored, edits)) if edits else None
    where, new_effects = None if at is None else _at(at), assignments(new_effect, "--new-effect")
    options: dict[str, Any] = {"new_id": new_id, "state": edit, "effects": effects, "new_effects": new_effects}
    fork_id = with_client(lambda sp: sp.fork(run, where, **options, live=live, actor=actor_or_user(actor)), tenant)
    report({"id": fork_id, "origin": run, "live": live}, f"Forked as {fork_id}", as_json)


@app.command()
def cancel(
    run: RunId,
    reason: Annotated[str | None, typer.Option(help="Why, for the record.")] = None,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """End a run as canceled. Its owner starts no further effect."""
    with_client(lambda sp: sp.cancel(run, reason=reason, actor=actor_or_user(actor)), tenant)
    report({"id": run, "status": Status.CANCELED}, "Canceled.", as_json)


@app.command()
def retry(run: RunId, actor: Actor = None, tenant: Tenant = DEFAULT_TENANT, as_json: JsonFlag = False) -> None:
    """Open a failed run again, from its last safe boundary."""
    with_client(lambda sp: sp.retry(run, actor=actor_or_user(actor)), tenant)
    report({"id": run, "retried": True}, "The run is open again.", as_json)


@app.command()
def signal(
    run: RunId,
    name: Annotated[str, typer.Argument(help="The signal's name.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help="Its value.")] = "null",
    signal_id: Annotated[str | None, typer.Option(help="The same signal under the same id is delivered once.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Send a value to a run that waits, or will wait, for it."""
    with_client(lambda sp: sp.signal(run, name, json_option(value, "The value"), signal_id=signal_id), tenant)
    report({"id": run, "signal": name}, "Sent.", as_json)


@app.command()
def verify(run: RunId, tenant: Tenant = DEFAULT_TENANT, as_json: JsonFlag = False) -> None:
    """Check a run's hash chain. Exits 1 if a record was changed or is missing."""
    records = with_client(lambda sp: sp.verify(run), tenant)
    report({"id": run, "ok": True, "records": records}, f"The chain is sound: {records:,} records.", as_json)


@app.command()
def settle(
    run: RunId,
    effect: Annotated[str, typer.Argument(help="The effect's name, such as a tool's refund#3.")],
    outcome: Annotated[Settlement, typer.Argument(case_sensitive=False, help="What really happened.")],
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="What the run gets back. `applied` needs it, even if it is null.")
    ] = None,
    note: Annotated[str | None, typer.Option(help="Why. For `rejected`, the run gets it too.")] = None,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: JsonFlag = False,
) -> None:
    """Record what really happened to an effect in doubt. After `not_applied` the run may try it again.

    Until the run has used a settlement, another one corrects it.
    """
    if result is None and outcome == "applied":
        raise InvalidArgument(
            "Give --result: the JSON that the effect's function would have returned, or null if it returns nothing."
        )
    value, who = None if result is None else json_option(result, "--result"), actor_or_user(actor)
    with_client(lambda sp: sp.settle(run, effect, outcome, value, actor=who, note=note), tenant)
    report({"id": run, "effect": effect, "outcome": outcome}, f"Recorded as {outcome}.", as_json)
