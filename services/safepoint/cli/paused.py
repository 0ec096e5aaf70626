from typing import Annotated

import typer

from safepoint.adapters.kafka.pauses import paused_partitions
from safepoint.admin.skipping import Skipping
from safepoint.cli.common import Actor, Yes, actor_or_user, confirm, with_connection
from safepoint.cli.output import JsonFlag, report, report_table
from safepoint.core.errors import NotFound
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Partitions in which a consumer waits at a record that it cannot use.")

_WAIT_SECONDS = 60


@app.command("list")
def list_paused(as_json: JsonFlag = False) -> None:
    """List the record at which each partition is paused, with the cause. Its content is not shown."""
    found = with_connection(lambda connection, settings: paused_partitions(settings, connection.backend.log))
    rows = [{"id": each.id, "consumer": each.consumer, "cause": each.cause} for each in found]
    columns = ["Topic:partition:offset", "Consumer", "Cause"]
    report_table(rows, columns, [list(each.values()) for each in rows], "No partition is paused.", as_json)


@app.command()
def skip(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `list` prints it.")],
    reason: Annotated[str, typer.Option(help="Why, for the audit trail. Leave customers' details out.")],
    actor: Actor = None,
    yes: Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Have the persister go on without a record, for good. If the record may have counted, its run is canceled."""
    who = actor_or_user(actor)

    async def find(connection: Connection, settings: Settings) -> Skipping:
        for each in await paused_partitions(settings, connection.backend.log):
            if (each.consumer, each.id) == ("persister", id):
                return Skipping(connection, each.partition, each.offset)
        raise NotFound(f"The persister is not paused at {id!r}. See `safepoint paused list`.")

    async def describe(connection: Connection, settings: Settings) -> str:
        plan = await (await find(connection, settings)).plan()
        ending = f" Run {plan.run!r} of the tenant {plan.tenant!r} will be canceled." if plan.ends_run else ""
        return f"{id}, of the kind {plan.kind!r}, will never count.{ending} "

    async def carry_out(connection: Connection, settings: Settings) -> None:
        done = await (await find(connection, settings)).carry_out(who, reason, _WAIT_SECONDS)
        ending = f" Run {done.run!r} of the tenant {done.tenant!r} has ended." if done.ends_run else ""
        report(done.model_dump(), f"Skipped {id}, of the kind {done.kind!r}.{ending}", as_json)

    if not yes:
        confirm(with_connection(describe), "Nothing was skipped.")
    with_connection(carry_out)
