"""Turns the persister's changes into the rows that its queries take."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import cramjam
import orjson

from safepoint.core.customers.privacy_events import PrivacyEvent, PrivacyEventKind
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import decode
from safepoint.core.log.head import Head
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Outcome, Record
from safepoint.core.log.run_queues import queue_of
from safepoint.core.log.skips import Skipped
from safepoint.core.names import RunRef
from safepoint.core.ports import BudgetClaimRow, BudgetRow, Changes, ClaimRow, Entry, ProfileRow, Removal, ReviewRow
from safepoint.core.reports.tally import Tally

_NEVER = 2**63 - 1


def rows_of(changes: Changes) -> Iterator[tuple[str, list[tuple[Any, ...]]]]:
    """Yield each query of a commit, in order, with its rows."""
    yield "save_removals", list(map(_removal_row, changes.removals))
    erased = [(each.customer_key,) for each in changes.marks if each.mark is PrivacyEventKind.ERASED]
    yield "delete_profiles", erased
    yield "save_privacy_events", list({each.id: _privacy_event_row(each) for each in changes.marks}.values())
    yield "save_key_uses", [(key_label, *partition, at) for (key_label, partition), at in changes.key_uses.items()]
    yield "save_runs", [_run_row(run.ref, run.head, changes.tallies.get(key)) for key, run in changes.runs.items()]
    yield "save_records", [_record_row(key, entry) for key, entry in changes.entries]
    archived = changes.archived.items()
    yield "drop_archived", [(key, entry.depth, entry.answer, ",".join(kept)) for key, (entry, kept) in archived]
    yield "save_sweeps", list(map(astuple, changes.sweeps))
    yield "save_rejected", [(key, each.id, cause, each.key_label, pack(each)) for key, each, cause in changes.rejected]
    yield "save_reviews", list(map(_review_row, changes.reviews.values()))
    yield "save_claims", list(map(_claim_row, changes.claims.values()))
    yield "save_budgets", list(map(_budget_row, changes.budgets))
    yield "save_budget_claims", list(map(_budget_claim_row, changes.budget_claims.values()))
    yield "save_budget_outcomes", [(claim_id, *each) for claim_id, each in changes.claim_outcomes.items()]
    profiles = changes.profiles.values()
    yield "save_profiles", list(map(_profile_row, profiles))
    yield "delete_addresses", erased + [(each.key,) for each in profiles]
    yield "save_addresses", [(address, each.key) for each in profiles for address in each.addresses]
    yield "empty_skips", [(key,) for key in changes.removed_keys()]
    yield "save_skips", list(map(_skip_row, changes.skipped))


def _run_row(ref: RunRef, head: Head, tally: Tally | None) -> tuple[Any, ...]:
    names = (ref.key, ref.tenant, ref.id, head.customer, head.runnable_by)
    times = (head.created_at, head.updated_at, head.ended_at, head.runnable_at, head.origin)
    progress = (head.fork, head.status, bool(head.open_effects), head.snapshot_depth)
    archive = (head.archived, head.archive and head.archive.key_label)
    linked = f"{{{','.join(head.linked_customers)}}}" if head.linked_customers else None
    waiting = len(head.conversation.waiting) if head.conversation else 0
    for_lists = (head.end_cause, orjson.dumps(head.labels).decode() if head.labels else None)
    return (
        *names,
        *progress,
        *times,
        *archive,
        orjson.dumps(head),
        linked,
        waiting or None,
        queue_of(head),
        *for_lists,
        tally and tally.to_json(),
    )


def _record_row(key: str, entry: Entry) -> tuple[Any, ...]:
    record = entry.record
    return (key, record.id, entry.depth, entry.answer, record.header.kind, record.key_label, pack(record))


def _review_row(review: ReviewRow) -> tuple[Any, ...]:
    ref, subject = review.ref, review.subject
    names = (subject.id, ref.key, ref.tenant, ref.id)
    times = (subject.since, _NEVER if subject.due is None else subject.due)
    return (*names, subject.review_kind, review.status, *times, subject.escalations > 0, orjson.dumps(subject))


def _claim_row(claim: ClaimRow) -> tuple[Any, ...]:
    names = (claim.id, claim.ref.key, claim.ref.tenant, claim.ref.id, claim.field)
    return (*names, claim.at, claim.confidence, claim.verdict, claim.sample_rate, claim.reviewed, claim.observed)


def _budget_row(row: BudgetRow) -> tuple[Any, ...]:
    header = row.header
    stored = header.model_dump_json(exclude_defaults=True).encode()
    return (row.id, header.tenant, header.name, header.subject, row.series, header.seen, header.at, stored)


def _budget_claim_row(row: BudgetClaimRow) -> tuple[Any, ...]:
    entry = row.entry
    names = (row.id, entry.key, row.run_key, row.field)
    return (*names, row.at, entry.confidence, entry.weight, entry.sample_rate, entry.repeats)


def _removal_row(removal: Removal) -> tuple[Any, ...]:
    header = removal.record.header
    names = (removal.key, removal.head.removals, removal.record.id, header.tenant)
    outcome = Outcome.DELETED if header.event == "run_deleted" else header.outcome  # Whether or not its id was freed.
    return (*names, outcome, header.at, header.actor, header.name, removal.customer_key, orjson.dumps(removal.head))


def _profile_row(row: ProfileRow) -> tuple[Any, ...]:
    return (row.key, row.tenant, row.customer, row.key_label, row.raw, orjson.dumps(row.versions))


def _privacy_event_row(event: PrivacyEvent) -> tuple[Any, ...]:
    return (event.id, event.customer_key, event.tenant, event.mark, event.at, event.actor)


def _skip_row(skipped: Skipped) -> tuple[Any, ...]:
    skip, message = skipped.skip, skipped.message
    place = f"{message.topic}:{message.partition}:{message.offset}"
    names = (skip.tenant, skip.run_key, skip.customer_key)
    return (skip.id, place, skip.at, skip.actor, skip.reason, *names, message.at, message.value)


def pack(record: Record) -> bytes:
    return bytes(cramjam.zstd.compress(record.raw, level=3 if record.header.snapshot else 1))


def unpack(body: bytes, keys: Keyring) -> Record:
    try:
        return decode(bytes(cramjam.zstd.decompress(body)), keys)
    except cramjam.DecompressionError:
        raise BadRecord("damaged_row: a record in Postgres cannot be decompressed") from None
