from typing import Annotated

import typer

from safepoint.cli.common import Limit, with_connection
from safepoint.cli.output import JsonFlag, report, report_table
from safepoint.common.dead_letters import retry_dead_letter, waiting_dead_letters
from safepoint.core.errors import InvalidArgument, NotFound
from safepoint.core.names import check_limit
from safepoint.core.times import to_datetime
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Messages that a consumer could not use, with the cause.")


@app.command("list")
def list_dead_letters(limit: Limit = 1000, as_json: JsonFlag = False) -> None:
    """List the dead letters that have not been retried, oldest first. Their content is not shown."""
    check_limit(limit)
    letters = [
        {"id": each.id, "at": to_datetime(each.at), "consumer": each.consumer, "cause": each.cause}
        for each in with_connection(lambda connection, _: waiting_dead_letters(connection.backend))[:limit]
    ]
    columns = ["Topic:partition:offset", "At (UTC)", "Consumer", "Cause"]
    report_table(letters, columns, [list(each.values()) for each in letters], "No dead letters.", as_json)


@app.command()
def retry(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="As `list` prints them.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every dead letter.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Give messages to the consumers that refused them again, once the cause is put right."""
    if everything == bool(ids):
        raise InvalidArgument("Give the ids to retry, or --all.")

    async def resend(connection: Connection, _: Settings) -> list[str]:
        letters = {letter.id: letter for letter in await waiting_dead_letters(connection.backend)}
        chosen = list(dict.fromkeys(ids or (key for key, letter in letters.items() if not letter.too_large)))
        if unknown := [each for each in chosen if each not in letters]:
            raise NotFound(f"There is no dead letter {unknown[0]!r} to retry. See `safepoint dead-letters list`.")
        for each in chosen:
            await retry_dead_letter(connection.backend, letters[each])
        return chosen

    retried = with_connection(resend)
    report({"retried": retried}, f"Retried {len(retried):,}.", as_json)
