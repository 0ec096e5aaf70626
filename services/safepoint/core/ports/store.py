"""The Store port: Postgres."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from safepoint.core.customers.privacy_events import ErasureStatus, PrivacyEvent, PrivacyEventKind
from safepoint.core.log.head import Head, ReviewKind, Subject
from safepoint.core.log.notices import ReviewNotice
from safepoint.core.log.records import EXTERNAL_KINDS, BudgetEntry, Header, Kind, Outcome, Record, Status
from safepoint.core.log.run_queues import RunQueue
from safepoint.core.log.skips import Skipped
from safepoint.core.names import RunRef
from safepoint.core.policy.budget_bounds import Trial
from safepoint.core.ports.log import Partition
from safepoint.core.reports.tally import Tally
from safepoint.core.reports.traits import ReportedRun, Trait


@dataclass(slots=True)
class Entry:
    """An accepted record and its position. Sorting by (depth, answer) gives log order."""

    depth: int  # Chain records so far, this one included.
    answer: int  # 0 on the chain; external records count from 1.
    record: Record


def entry_at(head: Head, record: Record) -> Entry:
    """Return the entry for the record that `head` has just accepted."""
    return Entry(head.depth, head.answers if record.header.kind in EXTERNAL_KINDS else 0, record)


@dataclass(frozen=True, slots=True)
class Scope:
    """Which of a run's records to load."""

    chain: bool = False  # From the last snapshot.
    whole: bool = False  # With `chain`: from the root.
    answers_after: int | None = None
    depth_after: int = 0  # With `whole`: leave out this many, which the reader has.
    since_snapshot: bool = False  # Leave out the external records that the last snapshot's journal has taken in.
    depth_through: int | None = None  # Leave out every record past this depth.

    def covers(self, head: Head, depth: int, answer: int) -> bool:
        if self.depth_through is not None and depth > self.depth_through:
            return False
        if answer:
            is_taken_in = self.since_snapshot and answer <= head.snapshot_answers
            return self.answers_after is not None and answer > self.answers_after and not is_taken_in
        return self.chain and (depth > self.depth_after if self.whole else depth >= head.snapshot_depth)


HEAD_ONLY = Scope()
LATEST = Scope(chain=True, answers_after=0, since_snapshot=True)
EVERYTHING = Scope(chain=True, whole=True, answers_after=0)


@dataclass(slots=True)
class Stored:
    """A run as of one offset of its partition, read in one snapshot."""

    head: Head
    offset: int
    partitions: int  # How many the namespace was created with.
    entries: list[Entry]
    last_at: int = 0  # When Kafka took the record before `offset`, if that is known.


@dataclass(slots=True)
class RunRow:
    ref: RunRef
    head: Head


@dataclass(slots=True)
class ReviewRow:
    ref: RunRef
    subject: Subject

    @property
    def status(self) -> str:
        return self.subject.closed_as or "open"


@dataclass(slots=True)
class ClaimRow:
    """How a claim fared, without its value. In `Changes`, None leaves what is stored as it is."""

    id: str
    ref: RunRef
    field: str
    at: int | None = None
    confidence: float | None = None
    verdict: Outcome | None = None
    sample_rate: float | None = None  # The chance with which it was sampled, if it was.
    reviewed: bool | None = None  # Approved, or overridden.
    observed: bool | None = None  # From `Safepoint.outcome`. The latest stands.

    @property
    def awaits_review(self) -> bool:
        """Whether the review is still open. Until it ends, even a mean would give the claim's confidence away."""
        return self.reviewed is None and (self.verdict == Outcome.QUEUED_FOR_REVIEW or bool(self.sample_rate))


@dataclass(frozen=True, slots=True)
class BudgetClaimRow:
    """A claim that was judged under an error budget. It outlives its run, and then names neither run nor customer."""

    id: str
    run_key: str | None
    field: str
    at: int
    entry: BudgetEntry
    reviewed: bool | None = None
    observed: bool | None = None


@dataclass(frozen=True, slots=True)
class BudgetRow:
    """A `budget` record. Its series is its `max_error`, or 0 for outcomes from a file."""

    id: str
    header: Header

    @property
    def series(self) -> float:
        max_error = (self.header.attributes or {}).get("max_error")
        return max_error if isinstance(max_error, float) else 0.0


@dataclass(slots=True)
class ProfileRow:
    key: str
    tenant: str
    customer: str
    addresses: list[str]  # Their keys.
    key_label: str | None
    raw: bytes
    versions: dict[str, int] = field(default_factory=dict)  # The id and time of this profile and those before it.


@dataclass(slots=True)
class Removal:
    """An accepted erasure of a run. It outlives the run, so it names neither the run nor the customer."""

    key: str
    record: Record
    head: Head
    customer_key: str | None


@dataclass(frozen=True, slots=True)
class Sweep:
    """Archive objects to delete, as their run was removed or archived again. The row stays until they are gone."""

    id: str  # The id of the record that removed or archived the run.
    tenant: str
    root: str
    at: int
    erased: bool
    keep: str | None  # The object that replaces the others. None if the run was removed.
    key_label: str | None  # The key of an object that is known to exist. If None, only a stray object may.


@dataclass(slots=True)
class Changes:
    """One batch of the persister's, stored whole or not at all."""

    offsets: dict[Partition, tuple[int, int]] = field(default_factory=dict)  # From, to.
    last_at: dict[Partition, int] = field(default_factory=dict)  # When Kafka took the last record of each.
    runs: dict[str, RunRow] = field(default_factory=dict)
    # Begins as the stored tallies. Those of `runs` are stored again, and a run that has none is left to be counted.
    tallies: dict[str, Tally] = field(default_factory=dict)
    notices: list[ReviewNotice] = field(default_factory=list)  # For the notifier. They are not stored.
    entries: list[tuple[str, Entry]] = field(default_factory=list)
    rejected: list[tuple[str, Record, str]] = field(default_factory=list)
    reviews: dict[str, ReviewRow] = field(default_factory=dict)
    claims: dict[str, ClaimRow] = field(default_factory=dict)
    budgets: list[BudgetRow] = field(default_factory=list)
    budget_claims: dict[str, BudgetClaimRow] = field(default_factory=dict)
    # For any claim's id: `reviewed` and `observed`. They are stored even if its run is removed in this batch.
    claim_outcomes: dict[str, tuple[bool | None, bool | None]] = field(default_factory=dict)
    profiles: dict[str, ProfileRow] = field(default_factory=dict)
    # These two apply first: the rows above are what came after them.
    removals: list[Removal] = field(default_factory=list)
    marks: list[PrivacyEvent] = field(default_factory=list)
    key_uses: dict[tuple[str, Partition], int] = field(default_factory=dict)  # When each key last encrypted.
    # This applies last. For each run: the entry that says it is archived, and the kinds of earlier record that stay.
    archived: dict[str, tuple[Entry, Sequence[Kind]]] = field(default_factory=dict)
    sweeps: list[Sweep] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    is_routine: bool = False  # A crash of the store may take it back, whole, so its commit need not wait for the disk.

    def removed_keys(self) -> list[str]:
        """Return the keys of the runs and the customers whose content must go."""
        runs = [each.key for each in self.removals]
        return runs + [each.customer_key for each in self.marks if each.mark is PrivacyEventKind.ERASED]


@dataclass(frozen=True, slots=True)
class RunSelection:
    """The runs that have one of these keys, or belong to one of these customers."""

    keys: Sequence[str]
    customers: Sequence[str]
    customer_keys: Sequence[str]  # For the runs that are only linked to them.


@dataclass(frozen=True, slots=True)
class RunFilter:
    tenant: str | None = None  # None for every tenant.
    status: Status | None = None
    customer: str | None = None
    agent: str | None = None
    open_only: bool = False
    with_open_effects: bool = False
    origins: Sequence[str] | None = None  # Forks of the runs with these keys.
    linked_to: str | None = None  # A customer's key.
    outcome: str | None = None
    labels: Mapping[str, str] | None = None  # A run must have them all.
    since: int | None = None  # Created at this time or later.
    until: int | None = None  # Created before this time.
    among: RunSelection | None = None
    having: Trait | None = None
    tool: str | None = None  # Runs that called it. A trait that is about tools must then be true of this one.
    reply_ms_min: int | None = None  # Runs with a reply that took at least this long.
    without_label: str | None = None
    forks: bool = True
    moved: bool = True  # With the anonymous runs of live calls that moved to a customer's run.
    before: tuple[int, str] | None = None  # The creation time and key of the previous page's last run.
    limit: int = 100

    def after(self, last: RunRow) -> Self:
        """Return the filter for the next page."""
        return replace(self, before=(last.head.created_at, last.ref.key))


@dataclass(frozen=True, slots=True)
class InactiveFilter:
    """Runs that ended by a time or, for the status of an open run, have had no record since."""

    tenant: str
    status: Status
    archived: bool
    since: int
    limit: int
    after: tuple[int, str] = (-1, "0" * 32)  # The sort key of the previous page's last run.

    @property
    def is_for_open_runs(self) -> bool:
        return self.status not in (Status.COMPLETED, Status.FAILED, Status.CANCELED)

    @staticmethod
    def sort_key(run: RunRow) -> tuple[int, str]:
        """Return the run's sort key, which is its end time or, while it is open, its start time."""
        return run.head.created_at if run.head.ended_at is None else run.head.ended_at, run.ref.key


@dataclass(frozen=True, slots=True)
class SweepFilter:
    """Selects the sweeps that have a known object or, with `made_by`, every sweep made by that time."""

    made_by: int | None = None
    erased_in: str | None = None  # A tenant.
    after: str = "0" * 32
    limit: int = 200


@dataclass(frozen=True, slots=True)
class ReviewFilter:
    tenant: str | None = None
    id: str | None = None
    run_key: str | None = None
    kind: ReviewKind | None = None
    escalated: bool | None = None
    open_at: int | None = None  # Only those that are open, and not yet expired at this time.
    after: str | None = None  # The id of the previous page's last review.
    limit: int = 100


@dataclass(slots=True)
class AddressOwners:
    customers: dict[str, list[str]]  # For each address key that is known.
    # One for each key that encrypts any. An address that was hashed with a key that the reader lacks looks unknown.
    profile_of_each_key: list[bytes]


@dataclass(slots=True)
class CustomerRows:
    """What is stored about a customer."""

    profile: bytes | None
    # The open runs that may be the session, best first, each with its claims and the verdicts and decisions on them.
    sessions: list[tuple[RunRow, list[Entry]]]
    # The latest runs that have ended, and any earlier ones that may have the last resolution, newest first. Each that
    # completed comes with its end record.
    ended: list[tuple[RunRow, Record | None]]


class Store(Protocol):
    async def load(self, key: str, partition: int, scope: Scope) -> Stored: ...

    async def offsets(self) -> dict[Partition, int]: ...

    async def last_appended(self) -> dict[Partition, tuple[int, int]]:
        """Return each offset with its `Stored.last_at`, if the log could be replaced by another of the same name."""

    async def heads(self, keys: Sequence[str]) -> tuple[dict[Partition, int], dict[str, Head]]:
        """Return the offsets and these runs' heads, from one snapshot."""

    async def heads_and_tallies(
        self, keys: Sequence[str]
    ) -> tuple[dict[Partition, int], dict[str, Head], dict[str, Tally]]:
        """As `heads`, with the tallies of the runs that have one."""

    async def commit(self, changes: Changes) -> bool:
        """Store the changes. Return False, with nothing stored, if any offset has moved from where they start."""

    async def runs(self, where: RunFilter) -> list[RunRow]:
        """Return a page of runs, newest first."""

    async def reported_runs(self, where: RunFilter, by: str | None) -> list[ReportedRun]:
        """Return a page of runs other than forks, newest first. Of the filters: tenant, period, agent and labels."""

    async def runs_to_count(self, limit: int) -> dict[str, bytes]:
        """Return the keys of some runs that wait for a tally, each with a version that its next record changes."""

    async def save_tallies(self, tallies: Sequence[tuple[str, bytes, Tally | None]]) -> None:
        """Store each run's tally, if the run still has that version. None says that it cannot be counted."""

    async def restore_head(self, key: str, version: bytes, head: Head) -> None:
        """Give the run the labels, usage, linked customers, resumer and outcome in `head`, if it has that version."""

    async def run_agents(self, tenant: str, limit: int) -> list[str]:
        """Return the first names of the agents and conversations that have a run."""

    async def run_outcomes(self, tenant: str, limit: int) -> list[str]:
        """Return the first outcomes, by name, that a run has."""

    async def run_labels(self, tenant: str, limit: int) -> dict[str, list[str]]:
        """Return the first `limit` names of the runs' labels, each with its first `limit` values."""

    async def runnable(
        self, agents: Sequence[str], now: int, after: tuple[int, str] | None, limit: int, queue: RunQueue | None = None
    ) -> list[RunRow]:
        """Return the runs that are due for a worker, by `runnable_at` and key. `after` is that pair of the last run.

        With a `queue`, the cost does not grow with the number of runs in the others.
        """

    async def reviews(self, where: ReviewFilter) -> list[ReviewRow]:
        """Return reviews by deadline (those without one last), then oldest first, then by id."""

    async def review_counts(self, tenant: str, now: int, count_max: int) -> dict[ReviewKind, int]:
        """Count the open reviews of every kind, up to `count_max`, so that a long queue costs no more."""

    async def claims(self, tenant: str, limit: int) -> list[ClaimRow]:
        """Return the claims that were reviewed or observed, newest first. Forks' claims are never stored."""

    async def claim_counts(self, tenant: str) -> dict[tuple[str, Outcome], int]:
        """Count the claims by field and verdict, whether or not their outcome is known."""

    async def budgets(self, tenant: str, field: str | None = None, key: str | None = None) -> list[BudgetRow]:
        """Return the record that stands in each series of each budget: of the highest number, the earliest."""

    async def budget_history(self, tenant: str, key: str, series: float, limit: int) -> list[BudgetRow]:
        """Return the record that stands at each of a series' latest numbers, newest first."""

    async def trials(self, key: str, since: int, limit: int) -> list[Trial]:
        """Return a budget's first held and sampled claims from a time on, oldest first.

        A held claim that was superseded has the outcome of its repeat. If another value superseded it, it is wrong.
        """

    async def trials_answered(self, key: str, since: int, limit: int) -> int:
        """Count those of `trials` that have an outcome of their own."""

    async def committed_trials(self, key: str, since: int, limit: int) -> list[Trial]:
        """Return a budget's latest committed claims that were sampled or reported wrong, oldest first."""

    async def customers_at(self, addresses: Sequence[str]) -> AddressOwners: ...

    async def customers(self, customers: Sequence[tuple[str, str]]) -> list[CustomerRows]:
        """Return the rows of each tenant and customer, in order. Forks are left out."""

    async def profiles(self, customer_keys: Sequence[str]) -> dict[str, bytes]:
        """Return the profile of each of these customers who has one."""

    async def erasure_statuses(self, customer_keys: Sequence[str]) -> dict[str, ErasureStatus]:
        """Return the status of each of these customers who was ever erased or put on hold."""

    async def profile_versions(self, customer_keys: Sequence[str]) -> dict[str, dict[str, int]]:
        """Return `ProfileRow.versions` for each of these customers who has any."""

    async def tenants(self) -> list[str]:
        """Return the tenants that have a run."""

    async def has_removals(self, tenant: str) -> bool:
        """Whether a run of the tenant was ever removed."""

    async def inactive_runs(self, where: InactiveFilter) -> list[RunRow]:
        """Return a page of inactive runs, oldest first."""

    async def headers(self, keys: Sequence[str], kinds: Sequence[Kind]) -> dict[str, list[Header]]:
        """Return, for each run, the headers of its records of these kinds, in log order."""

    async def anonymous_count(self, tenant: str, count_max: int) -> int:
        """Count the runs, other than forks, that name no customer, up to `count_max`."""

    async def erased_since(self, at: int, limit: int) -> dict[str, str | None]:
        """Return the keys of the latest runs that were erased, each with its customer's."""

    async def has_skip(self, skip_id: str) -> bool: ...

    def removing(self, tenant: str) -> AbstractAsyncContextManager[None]:
        """Count as a removal under way until the block ends, or its process dies. Do not nest these.

        A removal reads the customers' legal holds and writes its records in one block. So a new hold is either read by
        that removal, or finds the removal under way and can wait for it.
        """

    async def removals_under_way(self, tenant: str) -> set[str]:
        """Return an id for each `removing` block of the tenant that is open now, in any process."""

    async def has_archives(self) -> bool:
        """Whether any object is known to be in the archive."""

    async def sweeps(self, where: SweepFilter) -> list[Sweep]:
        """Return a page of sweeps, ordered by id."""

    async def finish_sweeps(self, ids: Sequence[str], forget_through: int) -> None:
        """Record that the sweeps' known objects are gone, and delete the sweeps made by `forget_through`."""

    async def close(self) -> None: ...
