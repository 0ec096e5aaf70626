"""Postgres's tables in memory. No stored value changes in place, so a shallow copy is a snapshot."""

import copy
from dataclasses import dataclass, field, fields, replace
from typing import Self

import orjson

from safepoint.core.customers.privacy_events import PrivacyEvent, PrivacyEventKind
from safepoint.core.log.codec import parse_head
from safepoint.core.log.head import Head
from safepoint.core.log.records import Record
from safepoint.core.log.skips import Skip
from safepoint.core.ports import (
    BudgetClaimRow,
    BudgetRow,
    Changes,
    ClaimRow,
    Entry,
    Partition,
    ProfileRow,
    ReviewRow,
    RunRow,
    Sweep,
)
from safepoint.core.reports.tally import Tally


@dataclass(slots=True)
class Tables:
    offsets: dict[Partition, int]
    runs: dict[str, RunRow] = field(default_factory=dict)
    tallies: dict[str, str | None] = field(default_factory=dict)  # As JSON. A run with no entry waits to be counted.
    entries: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    rejected: dict[tuple[str, str], tuple[Record, str]] = field(default_factory=dict)
    reviews: dict[str, ReviewRow] = field(default_factory=dict)
    claims: dict[str, ClaimRow] = field(default_factory=dict)
    budgets: dict[str, BudgetRow] = field(default_factory=dict)
    budget_claims: dict[str, BudgetClaimRow] = field(default_factory=dict)
    profiles: dict[str, ProfileRow] = field(default_factory=dict)
    removed: dict[str, Head] = field(default_factory=dict)
    tenants_with_removals: set[str] = field(default_factory=set)
    marks: dict[str, PrivacyEvent] = field(default_factory=dict)
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    erasures: dict[str, tuple[int, str | None]] = field(default_factory=dict)  # Each run's time and customer.
    skips: dict[str, Skip] = field(default_factory=dict)  # Without their records, which nothing reads.

    def snapshot(self) -> Self:
        return replace(self, **{table.name: getattr(self, table.name).copy() for table in fields(self)})

    def head(self, key: str) -> Head | None:
        return copied_run(self.runs[key]).head if key in self.runs else copy.deepcopy(self.removed.get(key))

    def tally(self, key: str) -> Tally | None:
        return Tally.from_json(stored) if (stored := self.tallies.get(key)) else None

    def commit(self, changes: Changes) -> bool:
        if any(self.offsets.get(partition) != start for partition, (start, _) in changes.offsets.items()):
            return False
        self.offsets |= {partition: end for partition, (_, end) in changes.offsets.items()}
        for removal in changes.removals:
            if removal.record.header.event == "run_erased":
                self.erasures[removal.key] = removal.record.header.at, removal.customer_key
            self._remove(removal.key, removal.head)
            self.tenants_with_removals.add(removal.record.header.tenant)
        self.skips |= {each.skip.id: each.skip for each in changes.skipped}
        for mark in changes.marks:
            self.marks[mark.id] = max(mark, self.marks.get(mark.id, mark), key=lambda each: each.at)
            if mark.mark is PrivacyEventKind.ERASED:
                self.profiles.pop(mark.customer_key, None)
        self.runs |= {key: copied_run(run) for key, run in changes.runs.items()}
        for key in changes.runs:
            if tally := changes.tallies.get(key):
                self.tallies[key] = tally.to_json()
            else:
                self.tallies.pop(key, None)
        for key, entry in changes.entries:
            self.entries[key] = (*self.entries.get(key, ()), entry)
        for key, (last, kept) in changes.archived.items():
            self.entries[key] = tuple(
                each
                for each in self.entries[key]
                if (each.depth, each.answer) >= (last.depth, last.answer) or each.record.header.kind in kept
            )
        self.sweeps |= {each.id: each for each in changes.sweeps}
        for key, record, cause in changes.rejected:
            if all(entry.record.id != record.id for entry in self.entries.get(key, ())):
                self.rejected.setdefault((key, record.id), (record, cause))
        self.reviews |= {key: copied_review(review) for key, review in changes.reviews.items()}
        for key, claim in changes.claims.items():
            updates = {name: getattr(claim, name) for name in ("verdict", "sample_rate", "reviewed", "observed")}
            self.claims[key] = replace(
                self.claims.get(key, claim), **{k: v for k, v in updates.items() if v is not None}
            )
        self.profiles |= changes.profiles
        self._save_budgets(changes)
        return True

    def _save_budgets(self, changes: Changes) -> None:
        self.budgets |= {each.id: each for each in changes.budgets}
        self.budget_claims |= {key: row for key, row in changes.budget_claims.items() if key not in self.budget_claims}
        for key, (reviewed, observed) in changes.claim_outcomes.items():
            if row := self.budget_claims.get(key):
                self.budget_claims[key] = replace(
                    row,
                    reviewed=row.reviewed if reviewed is None else reviewed,
                    observed=row.observed if observed is None else observed,
                )

    def _remove(self, key: str, head: Head) -> None:
        self.removed[key] = head
        self.runs.pop(key, None)
        self.tallies.pop(key, None)
        self.entries.pop(key, None)
        self.rejected = {place: each for place, each in self.rejected.items() if place[0] != key}
        self.reviews = {name: each for name, each in self.reviews.items() if each.ref.key != key}
        self.claims = {name: each for name, each in self.claims.items() if each.ref.key != key}
        self.budget_claims |= {
            name: replace(each, run_key=None) for name, each in self.budget_claims.items() if each.run_key == key
        }


def copied_run(run: RunRow) -> RunRow:
    """Copy a run, as callers fold records into the heads that they are given."""
    return RunRow(run.ref, parse_head(orjson.dumps(run.head)))


def copied_review(review: ReviewRow) -> ReviewRow:
    return ReviewRow(review.ref, copy.deepcopy(review.subject))
