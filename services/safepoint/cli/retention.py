from typing import Annotated

import typer

from safepoint.cli.common import with_client
from safepoint.cli.output import JsonFlag, errors, print_table, report
from safepoint.common.policy_file import load_policy
from safepoint.sdk.removal.retention import RetentionReport
from safepoint.settings import load_settings

app = typer.Typer(no_args_is_help=True, help="Archive and purge finished and idle runs, as safepoint.toml says.")


@app.command()
def run(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    wait: Annotated[float, typer.Option(help="Seconds that the persister may take over each batch.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Make one pass over every tenant. It can be stopped, and two can run at once."""
    settings = load_settings()
    has_policy = load_policy(settings.config).retention.sets("archive_after_days", "purge_after_days")
    done = RetentionReport(dry_run=dry_run)
    if has_policy or settings.archive_url:  # Erasures and deletions may have left objects to sweep.
        done = with_client(lambda sp: sp.apply_retention(dry_run=dry_run, wait=wait))
    if done.counts and not as_json:
        columns = ["Tenant", "Status", "Purged", "Archived", "On hold", "Waiting", "Unreadable"]
        print_table(columns, [[value for _, value in each] for each in done.counts])
    no_policy = "There is no retention policy, so every run is kept. Add [retention] to safepoint.toml."
    report(done, _sentence(done) if has_policy else no_policy, as_json)
    for problem in done.problems:
        errors.print(f"Not archived. {problem}")
    if done.problems:
        raise typer.Exit(1)


def _sentence(done: RetentionReport) -> str:
    runs = f"{done.purged:,} run{'' if done.purged == 1 else 's'}"
    if done.dry_run:
        return f"This would purge {runs} and archive {done.archived:,}. Nothing was changed."
    return f"Purged {runs} and archived {done.archived:,}."
