import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from safepoint.adapters.kafka.common import not_migrated
from safepoint.adapters.kafka.markers import declare
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.postgres.key_rows import KeyRows
from safepoint.admin.id_secret import store_id_secret
from safepoint.admin.keys import KeysStatus, key_status, reencrypt_archives
from safepoint.admin.migrate import declare_encryption
from safepoint.cli.common import with_connection
from safepoint.cli.output import JsonFlag, console, errors, print_json, print_table, report
from safepoint.core.errors import ConfigError, InvalidArgument
from safepoint.core.log.encryption import Mode
from safepoint.core.log.keys import KEY_BYTES, KEY_ID_PATTERN, format_key
from safepoint.core.ports import Topic
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings, load_settings

app = typer.Typer(no_args_is_help=True, help="The keys that encrypt customers' content.")

_CATCH_UP_SECONDS = 60


@app.command()
def new(
    name: Annotated[str | None, typer.Option("--id", help="A name for it.", show_default="from the date")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a new key, as SAFEPOINT_ENCRYPTION_KEYS takes it. Nothing keeps a copy."""
    name = f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(2)}" if name is None else name
    if not re.fullmatch(KEY_ID_PATTERN, name):
        raise InvalidArgument("--id takes up to 32 letters, digits, - and _.")
    key = format_key(name, secrets.token_bytes(KEY_BYTES))
    report({"id": name, "key": key}, key, as_json)


@app.command()
def status(as_json: JsonFlag = False) -> None:
    """Say what needs each key, and when an old one can go. It reads every row."""

    async def read_status(connection: Connection, settings: Settings) -> KeysStatus:
        async with _key_rows(connection, settings) as rows:
            return await key_status(connection.backend, rows)

    found = with_connection(read_status)
    if as_json:
        print_json(found)
        return
    rows = [
        (key.id, key.check, key.role, f"{key.rows:,}", f"{key.archives:,}", key.last_written, key.advice)
        for key in found.keys
    ]
    empty = "Encryption is off. `safepoint keys new` makes a key for SAFEPOINT_ENCRYPTION_KEYS."
    print_table(["Key", "Check", "Role", "Rows", "Archives", "Last written (UTC)", ""], rows, empty=empty)
    for count, what in ((found.unencrypted_rows, "rows"), (found.unencrypted_archives, "archived runs")):
        if count and found.keys:
            console.print(f"{count:,} {what} are not encrypted. Run `safepoint keys reencrypt`.")


@app.command()
def reencrypt(as_json: JsonFlag = False) -> None:
    """Move what Postgres and the archive hold to the first key, while agents work. It can be stopped and run again."""

    async def reencrypt_all(connection: Connection, settings: Settings) -> tuple[int, int]:
        backend, moved, archives = connection.backend, 0, 0
        if not backend.keys:
            raise ConfigError("There is no key to encrypt with. Put one first in SAFEPOINT_ENCRYPTION_KEYS.")
        await declare_encryption(settings)
        await store_id_secret(settings)
        async with _key_rows(connection, settings) as rows:
            with errors.status("Re-encrypting") as progress:
                async for count in rows.reencrypt():
                    moved += count
                    progress.update(f"Re-encrypted {moved:,} rows")
                async for count in reencrypt_archives(connection, rows, _CATCH_UP_SECONDS):
                    archives += count
                    progress.update(f"Re-encrypted {archives:,} archived runs")
            await rows.record_cleared_keys(backend.now())
        return moved, archives

    moved, archives = with_connection(reencrypt_all)
    also = f" and {archives:,} archived runs" if archives else ""
    sentence = f"Re-encrypted {moved:,} rows{also}. `safepoint keys status` says when an old key can go."
    report({"reencrypted": moved, "archives": archives}, sentence, as_json)


@app.command()
def off(as_json: JsonFlag = False) -> None:
    """Let processes that are set to `off` write customers' content in the clear. `migrate`, with a key, undoes it."""
    settings = load_settings()

    async def turn_off() -> None:
        if Topic.CHECKPOINTS not in (await survey(settings)).topics:
            raise not_migrated(settings, Topic.CHECKPOINTS)
        await declare(settings, Mode.OFF)

    asyncio.run(turn_off())
    sentence = (
        f"The namespace {settings.namespace} takes content in the clear. Put `off,` before the keys in every "
        "process's SAFEPOINT_ENCRYPTION_KEYS, and keep the keys: what is stored needs them."
    )
    report({"namespace": settings.namespace, "encryption": Mode.OFF}, sentence, as_json)


@contextlib.asynccontextmanager
async def _key_rows(connection: Connection, settings: Settings) -> AsyncIterator[KeyRows]:
    """Wait for the persister, then open the rows. Postgres knows only the keys of the records that it has stored."""
    await connection.require_all_persisted(_CATCH_UP_SECONDS)
    rows = KeyRows(settings, connection.backend.keys)
    try:
        yield rows
    finally:
        await rows.close()
