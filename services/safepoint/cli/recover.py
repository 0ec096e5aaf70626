import asyncio
import re
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated

import typer

from safepoint.admin.recovery import differences, loss
from safepoint.admin.recovery.roll_forward import roll_forward
from safepoint.cli.common import Actor, Limit, Yes, actor_or_user, confirm, with_client
from safepoint.cli.output import JsonFlag, cell, console, print_json, report, report_table
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_limit, check_name
from safepoint.core.times import from_datetime, seconds
from safepoint.sdk.removal.orphans import survey_orphans
from safepoint.settings import Settings, load_settings

app = typer.Typer(no_args_is_help=True, help="Look at the store as it was, or go on after records were lost.")

Copy = Annotated[
    str, typer.Option(help="The Postgres that a snapshot was restored to.", metavar="URL", envvar="SAFEPOINT_COPY_URL")
]
_NAMES_SHOWN = 10


def _settings_of(copy: str) -> Settings:
    if not copy.startswith(("postgres://", "postgresql://")):
        raise InvalidArgument("--copy takes a Postgres URL: postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")
    settings = load_settings(postgres_url=copy)
    # The live store's password would win over the URL's own.
    has_password = re.match(r"[^/]*//[^/:@]*:[^/@]+@", copy) or re.search(r"[?&]password=", copy)
    return settings.model_copy(update={"postgres_password": None}) if has_password else settings


def _instant(text: str) -> int:
    if ":" not in text:  # A bare date could mean the start of that day or, as in `audit`, its end.
        raise InvalidArgument("Write --until with the year first, and a time of day: 2026-03-02T09:40:00Z.")
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return from_datetime(moment.replace(tzinfo=moment.tzinfo or UTC))
    except (ValueError, OverflowError):
        raise InvalidArgument("Write --until with the year first: 2026-03-02T09:40:00Z.") from None


@app.command("replay")
def replay_copy(
    copy: Copy,
    until: Annotated[str, typer.Option(help="By Kafka's clock, in UTC unless it says.", metavar="TIME")],
    as_json: JsonFlag = False,
) -> None:
    """Replay the log into a restored copy up to a time, and freeze the copy there, to be read."""
    done = asyncio.run(roll_forward(load_settings(), _settings_of(copy), max(0, _instant(until))))
    sentence = (
        f"The copy is frozen at {cell(done.until)} UTC, after {done.records:,} more record(s). It leaves out "
        f"{done.runs_removed:,} run(s) removed and {done.customers_erased:,} customer(s) erased since then. "
        "To read it, set SAFEPOINT_POSTGRES_URL to it."
    )
    report(done, sentence, as_json)


@app.command()
def diff(copy: Copy, limit: Limit = 100, as_json: JsonFlag = False) -> None:
    """List the runs and profiles that differ between a copy and the live store, in every tenant."""
    counts, shown, rows_max = Counter[str](), list[differences.Difference](), check_limit(limit)

    async def compare() -> None:
        async for each in differences.differences(load_settings(), _settings_of(copy)):
            counts[each.change] += 1
            if counts[each.change] <= rows_max:  # Per kind, so that new runs do not hide a damaged run.
                shown.append(each)

    asyncio.run(compare())
    order = ("inconsistent", "gone", "changed", "new")
    shown.sort(key=lambda each: (order.index(each.change), each.kind != "run", each.tenant, each.id))
    del shown[rows_max:]
    data = {"counts": {change: counts[change] for change in order}, "differences": shown}
    rows = [(each.change, each.kind, each.tenant, each.id, _extent(each.then), _extent(each.now)) for each in shown]
    report_table(data, ["Change", "Kind", "Tenant", "Id", "In the copy", "Live"], rows, "No difference.", as_json)
    if counts.total() > len(shown) and not as_json:
        console.print(f"{len(shown):,} of {counts.total():,}. Raise --limit for more.")


def _extent(extent: differences.Extent | None) -> str | None:
    return f"{extent.status}, {extent.records:,} record(s)" if extent else None


@app.command()
def accept_loss(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be lost.")] = False,
    yes: Yes = False,
    actor: Actor = None,
    as_json: JsonFlag = False,
) -> None:
    """Go on without the records that neither Postgres nor the log has. It says first what that costs."""
    settings, who = load_settings(), check_name(actor_or_user(actor), "actor")
    found = asyncio.run(loss.accept_loss(settings, dry_run=dry_run or not yes, actor=who))
    already_shown = bool(found.gaps) and not (dry_run or yes)
    if found.finishes_earlier and not (found.gaps or dry_run or yes):  # It was agreed to then.
        found = asyncio.run(loss.accept_loss(settings, dry_run=False, actor=who, only_finish=True))
    if already_shown:
        confirm(f"{_describe_loss(found)}\n", "Nothing was changed.")
        agreed, found = found, asyncio.run(loss.accept_loss(settings, dry_run=False, actor=who))
        already_shown = _describe_loss(found) == _describe_loss(agreed)
    if as_json:
        print_json(found)
    elif found.finishes_earlier and not found.gaps:
        ending = "Run this without --dry-run to finish it." if dry_run else "It is finished now."
        console.print(f"An earlier attempt accepted the loss, and was interrupted. {ending}")
    elif not found.gaps:
        console.print("The log carries on from where Postgres is, so there is nothing to accept.")
    else:
        ending = "Nothing was changed." if dry_run else "Accepted. Start the services, and take a snapshot."
        console.print(ending if already_shown else f"{_describe_loss(found)}\n{ending}", soft_wrap=True)


@app.command()
def archives(
    wait: Annotated[float, typer.Option(help="Seconds that the persister may take to catch up.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """List the archived objects of lost runs, and let their customers' erasures find them. It deletes nothing."""
    found = with_client(lambda sp: survey_orphans(sp._connected(), seconds(wait, "wait")))  # noqa: SLF001
    rows = [(each.object, each.tenant, each.run, each.customer, "yes" if each.erasable else "no") for each in found]
    columns = ["Object", "Tenant", "Run", "Customer", "Erasure finds it"]
    report_table(found, columns, rows, "Every archived object belongs to a run that Postgres has.", as_json)


def _describe_loss(found: loss.Loss) -> str:
    lines = []
    for topic, cause in dict.fromkeys((gap.topic, gap.cause) for gap in found.gaps):
        gaps = [gap for gap in found.gaps if (gap.topic, gap.cause) == (topic, cause)]
        where = f"{topic}, in {len(gaps)} partition(s)"
        if cause == "expired":
            lines.append(f"{where}: {sum(gap.records or 0 for gap in gaps):,} record(s) expired, and are not stored.")
        else:
            last = max((gap.after for gap in gaps if gap.after), default=None)
            stored = f" It has up to {cell(last)} UTC." if last else ""
            lines.append(f"{where}: Kafka lost its records. Those that Postgres had yet to store are gone.{stored}")
    consequences = {
        "have lost their beginning. What is left of them goes, and their ids are refused": found.lost_runs,
        "may have got further than Postgres knows. They are failed. A conversation's goes to a person, and any other "
        "waits for `safepoint runs retry`": found.failed_runs,
        "go on from what Postgres has, and may repeat an effect that it lacks": found.resumed_runs,
    }
    for consequence, runs in consequences.items():
        if runs:
            names = ", ".join(str(cell(f"{run.tenant}/{run.id}")) for run in runs[:_NAMES_SHOWN])
            more = " and more, which --json lists" if len(runs) > _NAMES_SHOWN else ""
            lines.append(f"{len(runs):,} run(s) {consequence}: {names}{more}.")
    if found.claims_resent or found.handoffs_resent:
        lines.append(f"{found.claims_resent:,} claim(s) and {found.handoffs_resent:,} handoff(s) are sent again.")
    if found.revokes_access:
        lines.append("Revocations may be lost too, so every token and session is revoked. Issue new tokens afterwards.")
    known = f" Redis shows {found.unknown_runs:,} such run(s)." if found.unknown_runs else ""
    lines.append(f"A run of which nothing is left opens as new, and repeats its effects.{known}")
    lines.append("If you archive runs, run `safepoint recover archives` afterwards, so that erasures find lost ones.")
    lines.append("Profiles, decisions, holds and erasures among the missing records must be made again.")
    return "\n".join(lines)
