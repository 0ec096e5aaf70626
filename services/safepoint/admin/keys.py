"""Says what still needs each key, and moves archived runs to the first key, so that an old one can go."""

from collections.abc import AsyncIterator
from datetime import datetime
from functools import partial

import orjson
from pydantic import BaseModel

from safepoint.adapters.postgres.key_rows import KeyRows, KeyUse
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.keys import Keyring, key_label_of
from safepoint.core.ports import Backend, Topic
from safepoint.core.times import microseconds, to_datetime
from safepoint.sdk.connection import Connection
from safepoint.sdk.removal.archiving import archive_run, few_at_a_time, reach_archive, sweep
from safepoint.sdk.removal.writes import longest_lifetime


class KeyStatus(BaseModel):
    id: str
    check: str  # Tells two keys of one id apart, and gives neither away.
    role: str  # "encrypts", "decrypts", or "missing" from this process's ring.
    rows: int
    archives: int
    last_written: datetime | None
    in_kafka_until: datetime | None  # None if it is not there, or stays for ever.
    in_snapshots_taken_before: datetime | None
    advice: str


class KeysStatus(BaseModel):
    keys: list[KeyStatus]
    unencrypted_rows: int
    unencrypted_archives: int


async def key_status(backend: Backend, rows: KeyRows) -> KeysStatus:
    keys, now = backend.keys, backend.now()
    counts, uses, lifetime = await rows.counts(), await rows.uses(), await longest_lifetime(backend)
    archives = await rows.archive_counts()
    last_written = {label: use.last_at for label, use in uses.items()}
    for letter in await read_dead_letters(backend):
        if label := key_label_of(orjson.dumps(letter.encrypted)):
            last_written[label] = max(letter.at, last_written.get(label, 0))

    def status(label: str) -> KeyStatus:
        name, _, check = label.partition(".")
        written, use = last_written.get(label, 0), uses.get(label, KeyUse(0, None))
        until = written + microseconds(lifetime) if written and lifetime is not None else None
        found = KeyStatus(
            id=name,
            check=check,
            role=_role(keys, label),
            rows=counts.get(label, 0),
            archives=archives.get(label, 0),
            last_written=to_datetime(written) if written else None,
            in_kafka_until=None if until is None else to_datetime(until),
            # A key that went with its rows, and not by re-encryption, was in every snapshot until now.
            in_snapshots_taken_before=to_datetime(use.cleared_at or now) if label in uses else None,
            advice="",
        )
        return found.model_copy(update={"advice": _advice(found, to_datetime(now), bool(keys))})

    labels = dict.fromkeys([*keys.labels, *sorted(last_written), *filter(None, counts | archives)])
    return KeysStatus(
        keys=list(map(status, labels)), unencrypted_rows=counts.get(None, 0), unencrypted_archives=archives.get(None, 0)
    )


def _role(keys: Keyring, label: str) -> str:
    return "encrypts" if label == keys.label else "decrypts" if label in keys.labels else "missing"


def _advice(key: KeyStatus, now: datetime, encrypting: bool) -> str:
    in_kafka = key.last_written and (key.in_kafka_until is None or key.in_kafka_until > now)
    if key.role == "encrypts":
        return "Keep it: it encrypts."
    if key.role == "decrypts" and not encrypting:
        return "Keep it. To encrypt with it, take `off` from the start of SAFEPOINT_ENCRYPTION_KEYS."
    if key.role == "missing" and (key.rows or key.archives or in_kafka):
        return "Content needs it. Add it to SAFEPOINT_ENCRYPTION_KEYS."
    if key.rows or key.archives:
        stored = " and ".join(name for name in ("rows", "archives") if getattr(key, name))
        return f"Keep it. `safepoint keys reencrypt` moves its {stored} to the first key."
    if in_kafka and key.in_kafka_until is None:
        return "Keep it: a topic keeps its messages for ever. Give every topic a retention."
    waits = [f"after {key.in_kafka_until:%Y-%m-%d %H:%M} UTC"] if in_kafka else []
    if key.in_snapshots_taken_before:
        waits.append(f"once no snapshot from before {key.in_snapshots_taken_before:%Y-%m-%d %H:%M} UTC is kept")
    return f"It can go {', '.join(waits) or 'now'}."


async def reencrypt_archives(connection: Connection, rows: KeyRows, wait: float) -> AsyncIterator[int]:
    """Yield the size of each batch, once its old objects are gone. A run that was retried waits until it ends."""
    backend = connection.backend
    if not (await rows.archive_counts()).keys() - {backend.keys.label}:
        return
    await reach_archive(backend, "Re-encrypting archived runs")
    await sweep(backend)
    async for refs in rows.stale_archives():
        moved = await few_at_a_time(partial(archive_run, connection, ended_by=backend.now()), refs)
        await connection.require_persisted(Topic.CHECKPOINTS, None, wait)
        await sweep(backend)
        yield sum(moved)
