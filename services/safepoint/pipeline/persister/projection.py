"""Turns records, profiles and privacy events into changes to rows, without any I/O."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEvent, PrivacyEventKind
from safepoint.core.customers.profiles import Profile, customer_key, is_late_copy, profile_row, versions_after
from safepoint.core.log.archives import kinds_kept, name_of
from safepoint.core.log.fold import accept, rejection
from safepoint.core.log.head import Archived, Head, Stage, Subject
from safepoint.core.log.notices import review_notices
from safepoint.core.log.records import Kind, Outcome, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import (
    BudgetClaimRow,
    BudgetRow,
    Changes,
    ClaimRow,
    Removal,
    ReviewRow,
    RunRow,
    Sweep,
    entry_at,
)
from safepoint.core.reports.tally import Tally, accept_and_count

_BUDGET_NUMBERS = range(1, 2**63)
_NO_IDS = frozenset[str]()
_ABOUT_CLAIMS = frozenset({Kind.CLAIM, Kind.VERDICT, Kind.DECISION, Kind.OUTCOME})
# A rejected message is a repeat, or its sender has written it again.
_NEVER_KEPT = frozenset({Kind.ERASE, Kind.MESSAGE, Kind.CONVERSATION})


@dataclass(slots=True)
class KnownCustomers:
    """What is known of a batch's customers at one point of the batch, by their keys."""

    statuses: dict[str, ErasureStatus] = field(default_factory=dict)
    profile_versions: dict[str, dict[str, int]] = field(default_factory=dict)


def add_record(changes: Changes, heads: dict[str, Head], key: str, record: Record) -> None:
    if record.header.kind is Kind.BUDGET:
        if record.header.name and record.header.subject and (record.header.seen or 0) in _BUDGET_NUMBERS:
            changes.budgets.append(BudgetRow(record.id, record.header))
        return
    run = changes.runs.get(key)
    if run is None:
        run = RunRow(RunRef(record.header.tenant, record.header.run), heads.get(key) or Head())
    head = run.head
    if why := rejection(head, record.header):
        # Keep a rejected record only if an erasure would find it: not after a removal, nor about another customer.
        if (
            not head.removals
            and record.header.kind not in _NEVER_KEPT
            and record.header.customer in (None, head.customer)
            and all(each in head.linked_customers for each in record.header.linked_customers or ())
        ):
            changes.rejected.append((key, record, why))
        return
    if record.header.kind is Kind.ERASE:
        _remove(changes, heads, run, record)
        return
    replaced = head.archive
    were_in_review = {each.id for each in head.in_review} if head.subjects else _NO_IDS
    if head.id is None:
        changes.tallies[key] = Tally()
    tally = changes.tallies.get(key)
    subjects = accept_and_count(head, record, tally) if tally else accept(head, record)
    if subjects and not head.fork:
        changes.notices += review_notices(record, subjects, were_in_review)
    if head.archive and record.header.kind is Kind.ARCHIVE:
        changes.archived[key] = entry_at(head, record), kinds_kept(head)
        changes.sweeps.append(_sweep(record, head.archive.root, name_of(head.archive), replaced))
    if not head.fork and record.header.kind in _ABOUT_CLAIMS:
        _add_claim(changes, run.ref, record, subjects)
    for subject in subjects:
        if subject.stage is Stage.IN_REVIEW and not head.fork:
            changes.reviews[subject.id] = ReviewRow(run.ref, subject)
    changes.runs[key] = run
    changes.entries.append((key, entry_at(head, record)))


def _remove(changes: Changes, heads: dict[str, Head], run: RunRow, record: Record) -> None:
    key, head = run.ref.key, run.head
    owner = head.customer and customer_key(run.ref.tenant, head.customer)
    if record.header.subject:
        changes.sweeps.append(_sweep(record, record.header.subject, None, head.archive))
    changes.archived.pop(key, None)
    accept(head, record)
    heads[key] = head
    changes.removals.append(Removal(key, record, copy.deepcopy(head), owner))
    if changes.runs.pop(key, None):
        changes.entries = [each for each in changes.entries if each[0] != key]
        changes.reviews = {name: each for name, each in changes.reviews.items() if each.ref.key != key}
        changes.notices = [each for each in changes.notices if RunRef(each.tenant, each.run) != run.ref]
        changes.claims = {name: each for name, each in changes.claims.items() if each.ref.key != key}
        changes.budget_claims |= {
            name: replace(each, run_key=None) for name, each in changes.budget_claims.items() if each.run_key == key
        }
    changes.rejected = [each for each in changes.rejected if each[0] != key]


def _sweep(record: Record, root: str, keep: str | None, known: Archived | None) -> Sweep:
    header = record.header
    label = known.key_label if known else None
    return Sweep(record.id, header.tenant, root, header.at, header.outcome is Outcome.ERASED, keep, label)


def _add_claim(changes: Changes, ref: RunRef, record: Record, subjects: Sequence[Subject]) -> None:
    header = record.header
    if header.kind is Kind.DECISION and (subjects[0].kind is not Kind.CLAIM or not subjects[0].closed_as):
        return
    claim_id = record.id if header.kind is Kind.CLAIM else header.subject or ""
    row = changes.claims.setdefault(claim_id, ClaimRow(claim_id, ref, header.name or ""))
    if header.kind is Kind.CLAIM:
        row.at, row.confidence = header.at, header.confidence
    elif header.kind is Kind.VERDICT:
        row.verdict, row.sample_rate = header.outcome, header.sample_rate
        if header.budget:
            changes.budget_claims[claim_id] = BudgetClaimRow(claim_id, ref.key, row.field, header.at, header.budget)
    elif header.kind is Kind.DECISION:
        row.reviewed = header.outcome is Outcome.APPROVED
    else:
        row.observed = header.outcome is Outcome.CORRECT
    if header.kind in (Kind.DECISION, Kind.OUTCOME):
        changes.claim_outcomes[claim_id] = row.reviewed, row.observed


def add_profile(changes: Changes, customers: KnownCustomers, profile: Profile, raw: bytes) -> None:
    row = profile_row(profile, raw)
    versions = customers.profile_versions.get(row.key, {})
    status = customers.statuses.get(row.key, ErasureStatus())
    if not (status.forgets(profile.at) or is_late_copy(profile, versions)):
        row.versions = customers.profile_versions[row.key] = versions_after(profile, versions)
        changes.profiles[row.key] = row


def add_privacy_event(changes: Changes, customers: KnownCustomers, event: PrivacyEvent) -> None:
    key, status = event.customer_key, customers.statuses.get(event.customer_key, ErasureStatus())
    if not status.accepts(event):
        return
    changes.marks.append(event)
    customers.statuses[key] = status.after(event)
    if event.mark is PrivacyEventKind.ERASED:
        changes.profiles.pop(key, None)
        customers.profile_versions.pop(key, None)
