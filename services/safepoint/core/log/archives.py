"""A run as one object: its records in log order, as a JSON text sequence (RFC 7464), compressed with zstd.

An object's name says how many records it has and which key they need. So whoever writes a name again writes the same
records, and a slow writer cannot replace a longer history with a shorter one.
"""

from collections.abc import Iterable, Sequence

import cramjam

from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import decode
from safepoint.core.log.head import Archived, Head
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import EXTERNAL_KINDS, Kind, Record, Status
from safepoint.core.names import hash_of
from safepoint.core.policy.retention import DEADLINE_KINDS
from safepoint.core.ports import Entry

_SEPARATOR = b"\x1e"


def folder_of(root: str) -> str:
    """Return the folder of a run's objects. The id of its first record names neither the run nor its customer."""
    return f"{root[:2]}/{root}"


def name_of(archived: Archived) -> str:
    records = archived.depth + archived.answers
    return f"{folder_of(archived.root)}/{records}.{archived.key_label or 'plain'}.json-seq.zst"


def replaced_by(name: str, names: Iterable[str]) -> list[str]:
    """Return the objects of a run that the log can never point to again, once it has pointed to `name`."""
    return [each for each in names if each != name and _records_in(each) <= _records_in(name)]


def _records_in(name: str) -> int:
    count = name.rpartition("/")[2].partition(".")[0]
    return int(count) if count.isdecimal() else 0


def digest_of(records: Iterable[Record]) -> str:
    return hash_of("".join(record.id for record in records).encode())


def kinds_kept(head: Head) -> tuple[Kind, ...]:
    """Return the kinds of record that stay in Postgres as well, for the customer's context and for retention.

    An open or a failed run may become the customer's session again.
    """
    if head.ended in (Status.COMPLETED, Status.CANCELED):
        return (Kind.END,)
    return (Kind.END, Kind.CLAIM, Kind.VERDICT, Kind.DECISION, *(() if head.ended else DEADLINE_KINDS))


def pack_run(records: Sequence[Record]) -> bytes:
    return bytes(cramjam.zstd.compress(b"".join(b"%b%b\n" % (_SEPARATOR, each.raw) for each in records), level=6))


def records_of(packed: bytes, keys: Keyring) -> list[Record]:
    """Return an object's records, or none if it is damaged."""
    try:
        return [decode(raw[:-1], keys) for raw in bytes(cramjam.zstd.decompress(packed)).split(_SEPARATOR)[1:]]
    except (cramjam.DecompressionError, BadRecord):
        return []


def unpack_run(packed: bytes, archived: Archived, keys: Keyring) -> list[Entry]:
    records = records_of(packed, keys)
    if digest_of(records) != archived.digest:
        raise BadRecord(
            f"damaged_archive: a record in the object {name_of(archived)} was changed or is missing. "
            "Restore the object from a backup."
        )
    entries, depth, answers = [], 0, 0
    for record in records:
        is_external = record.header.kind in EXTERNAL_KINDS
        depth, answers = depth + (not is_external), answers + is_external
        entries.append(Entry(depth, answers if is_external else 0, record))
    return entries
