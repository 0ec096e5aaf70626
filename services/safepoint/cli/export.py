import asyncio
import contextlib
import os
import signal
import sys

import typer

from safepoint.admin.export.exporting import Export
from safepoint.cli.choosing import Agent, Ids, Labels, Newest, Outcome, Since, Until, run_choice
from safepoint.cli.common import Actor, Tenant, actor_or_user, with_connection
from safepoint.cli.output import errors
from safepoint.cli.progress import Progress
from safepoint.core.control_codes import escape_json
from safepoint.core.log.exported import ExportedRun
from safepoint.core.names import DEFAULT_TENANT
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings


def export(
    ids: Ids = None,
    since: Since = None,
    until: Until = None,
    label: Labels = None,
    outcome: Outcome = None,
    agent: Agent = None,
    limit: Newest = None,
    actor: Actor = None,
    tenant: Tenant = DEFAULT_TENANT,
) -> None:
    """Print runs as JSON Lines, newest first, each with its transcript as `messages` and all that a replay needs.

    The lines hold customers' content, unencrypted, so the export is in the audit trail. Erased customers and forks are
    left out. A run with an open review that you have not assessed has only what the customer said.
    """
    choice = run_choice(tenant, ids, since=since, until=until, label=label, outcome=outcome, agent=agent, limit=limit)
    who = actor_or_user(actor)

    async def stream(connection: Connection, _: Settings) -> str:
        source, count, withheld = Export(connection, choice, actor=who), 0, 0
        with Progress(in_place=not sys.stdout.isatty()) as progress:
            progress.show("Looking for runs")
            async with contextlib.aclosing(source.lines()) as runs:
                async for run in runs:
                    await asyncio.to_thread(_write, run)  # A full pipe must not stall the connections.
                    count, withheld = count + 1, withheld + run.withheld
                    progress.show(f"Exported {count:,} run(s), back to {run.created_at:%Y-%m-%d %H:%M}")
        return _summary(count, withheld, source.removed)

    try:
        errors.print(with_connection(stream))
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would report the closed pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(128 + signal.SIGPIPE) from None


def _write(run: ExportedRun) -> None:
    sys.stdout.buffer.write(escape_json(run.model_dump_json()).encode() + b"\n")
    sys.stdout.buffer.flush()


def _summary(count: int, withheld: int, removed: int) -> str:
    sentences = [f"Exported {count:,} run(s)."]
    if withheld:
        sentences.append(f"{withheld:,} have only what the customer said, until their open reviews are decided.")
    if removed:
        sentences.append(f"Left out {removed:,} that were erased or purged.")
    return " ".join(sentences)
