from dataclasses import replace

import pytest

from safepoint.core.customers.profiles import Profile
from safepoint.core.log.head import Head, ReviewKind
from safepoint.core.log.records import EXTERNAL_KINDS, Kind, Outcome, Status, Tier
from safepoint.core.names import RunRef, key_of
from safepoint.core.ports import (
    EVERYTHING,
    HEAD_ONLY,
    LATEST,
    STORED_TOPICS,
    Changes,
    ClaimRow,
    CustomerRows,
    InactiveFilter,
    ProfileRow,
    ReviewFilter,
    RunFilter,
    Scope,
    Stored,
    Topic,
)
from safepoint.pipeline.persister.projection import KnownCustomers, add_profile, add_record
from tests.support.records import seal

FIRST = (Topic.CHECKPOINTS, 0)


def key(run_id, tenant="t"):
    return RunRef(tenant, run_id).key


class Filler:
    """Stores records as the persister would, each a microsecond after the last."""

    def __init__(self, store):
        self.store, self.at, self.heads, self.changes = store, 0, {}, Changes()

    def add(self, run_id, kind, tenant="t", event="event", **fields):
        self.at += 1
        ref = RunRef(tenant, run_id)
        head = self.heads.setdefault(ref.key, Head())
        parent = None if kind in EXTERNAL_KINDS else head.id
        record = seal(ref, kind, event, self.at, {"salt": ""}, **{"parent": parent} | fields)
        add_record(self.changes, self.heads, ref.key, record)
        return record

    def profile(self, customer, *addresses):
        profile = Profile(v=1, tenant="t", customer=customer, at=0, address_keys=map(key_of, addresses), content={})
        add_profile(self.changes, KnownCustomers(), profile, profile.model_dump_json().encode())

    def decide(self, run_id, subject, outcome):
        self.add(run_id, Kind.ASSESSMENT, subject=subject.id, actor="reviewer")
        return self.add(run_id, Kind.DECISION, subject=subject.id, actor="reviewer", outcome=outcome)

    async def commit(self):
        changes, self.changes = self.changes, Changes(tallies=self.changes.tallies)
        changes.offsets[FIRST] = ((await self.store.offsets())[FIRST], self.at)
        assert await self.store.commit(changes)


@pytest.fixture
def fill(backend):
    return Filler(backend.store)


async def test_a_batch_is_stored_whole_and_only_from_the_stored_offsets(fill, other):
    store = other.store
    offsets = {(topic, number): 0 for topic in STORED_TOPICS for number in range(3)}
    assert await store.offsets() == offsets
    fill.add("a", Kind.FENCE)
    fill.add("a", Kind.CHECKPOINT, parent="0" * 32)
    assert not await store.commit(replace(fill.changes, offsets={FIRST: (0, 2), (Topic.PROFILES, 1): (4, 5)}))
    assert await store.heads([key("a")]) == (offsets, {})
    assert await store.load(key("a"), 0, EVERYTHING) == Stored(Head(), 0, 3, [])

    await fill.commit()
    assert not await store.commit(Changes({FIRST: (0, 9)}))
    _, heads = await store.heads([key("a")])
    heads[key("a")].depth = fill.heads[key("a")].depth = 99
    stored_offsets, heads = await store.heads([key("a"), key("unknown")])
    assert stored_offsets == offsets | {FIRST: 2}
    assert heads == {key("a"): replace(fill.heads[key("a")], depth=1)}


async def test_a_run_is_loaded_in_log_order_within_its_scope(fill):
    root, early = fill.add("a", Kind.FENCE), fill.add("a", Kind.SIGNAL)
    snapshot = fill.add("a", Kind.CHECKPOINT, snapshot=True)
    fill.add("b", Kind.FENCE)
    await fill.commit()
    late, last = fill.add("a", Kind.SIGNAL), fill.add("a", Kind.CHECKPOINT)
    await fill.commit()
    for scope, records in [
        (HEAD_ONLY, []),
        (Scope(chain=True), [snapshot, last]),
        (Scope(answers_after=1), [late]),
        (LATEST, [early, snapshot, late, last]),
        (EVERYTHING, [root, early, snapshot, late, last]),
    ]:
        stored = await fill.store.load(key("a"), 0, scope)
        assert (stored.head, stored.offset, stored.partitions) == (fill.heads[key("a")], 6, 3)
        assert [entry.record for entry in stored.entries] == records
    assert [(entry.depth, entry.answer) for entry in stored.entries] == [(1, 0), (1, 1), (2, 0), (2, 2), (3, 0)]
    assert (await fill.store.load(key("a"), 1, HEAD_ONLY)).offset == 0


async def test_a_load_may_leave_out_what_the_snapshot_has_taken_in_or_what_is_past_a_depth(fill):
    root, read, unread = fill.add("a", Kind.FENCE), fill.add("a", Kind.SIGNAL), fill.add("a", Kind.SIGNAL)
    snapshot = fill.add("a", Kind.CHECKPOINT, snapshot=True, snapshot_answers=1)
    late = fill.add("a", Kind.SIGNAL)
    await fill.commit()
    for scope, records in [
        (LATEST, [unread, snapshot, late]),
        (replace(LATEST, answers_after=None), [snapshot]),
        (replace(LATEST, answers_after=2), [snapshot, late]),
        (replace(EVERYTHING, depth_through=1), [root, read, unread]),
    ]:
        assert [entry.record for entry in (await fill.store.load(key("a"), 0, scope)).entries] == records


async def test_runs_are_filtered_and_paged(fill):
    fill.add("done", Kind.FENCE, customer="c")
    fill.add("queued", Kind.SUBMIT, agent="x")
    fill.add("acting", Kind.INTENT, name="order")
    fill.add("foreign", Kind.SUBMIT, tenant="u", agent="y")
    fill.add("asleep", Kind.SUBMIT, agent="x")
    await fill.commit()
    fill.add("done", Kind.END, outcome=Outcome.COMPLETED)
    fill.add("asleep", Kind.PARK, outcome=Outcome.SLEEPING, due=100)
    await fill.commit()
    page = await fill.store.runs(RunFilter(limit=2))
    for where, ids in [
        (RunFilter(), ["asleep", "foreign", "acting", "queued", "done"]),
        (RunFilter(limit=2).after(page[-1]), ["acting", "queued"]),
        (RunFilter("u"), ["foreign"]),
        (RunFilter("t", status=Status.SUBMITTED), ["queued"]),
        (RunFilter(customer="c"), ["done"]),
        (RunFilter(agent="x"), ["asleep", "queued"]),
        (RunFilter("t", open_only=True), ["asleep", "acting", "queued"]),
        (RunFilter(with_open_effects=True), ["acting"]),
    ]:
        assert [run.ref.id for run in await fill.store.runs(where)] == ids, where
    assert page[0].head == fill.heads[key("asleep")]
    for arguments, ids in [
        ((["x", "y"], 99, None, 9), ["queued", "foreign"]),
        ((["x"], 100, None, 9), ["queued", "asleep"]),
        ((["x", "y"], 100, (2, key("queued")), 1), ["foreign"]),
        (([], 100, None, 9), []),
    ]:
        assert [run.ref.id for run in await fill.store.runnable(*arguments)] == ids, arguments


async def test_reviews_are_ordered_filtered_and_counted(fill):
    def propose(run_id, name, **fields):
        return fill.add(run_id, Kind.PROPOSAL, name=name, tier=Tier.SUPERVISOR_REVIEW, **fields)

    fill.add("a", Kind.HANDOFF, name="handoff")
    late, closed = propose("a", "late", due=200), propose("a", "closed")
    propose("b", "soon", due=100)
    propose("a", "foreign", tenant="u")
    await fill.commit()
    fill.decide("a", closed, Outcome.APPROVED)
    fill.decide("a", late, Outcome.ESCALATED)
    await fill.commit()
    for where, names in [
        (ReviewFilter(), ["soon", "late", "handoff", "closed", "foreign"]),
        (ReviewFilter("t", open_at=100), ["late", "handoff"]),
        (ReviewFilter(id=closed.id), ["closed"]),
        (ReviewFilter(run_key=key("b")), ["soon"]),
        (ReviewFilter(kind=ReviewKind.HANDOFF), ["handoff"]),
        (ReviewFilter(escalated=True), ["late"]),
        (ReviewFilter(escalated=False, limit=2), ["soon", "handoff"]),
        (ReviewFilter(after=late.id, limit=2), ["handoff", "closed"]),
        (ReviewFilter(after="0" * 32), []),
    ]:
        assert [review.subject.name for review in await fill.store.reviews(where)] == names, where
    (review,) = await fill.store.reviews(ReviewFilter(id=closed.id))
    assert (review.ref, review.status) == (RunRef("t", "a"), "approved")
    none = dict.fromkeys(ReviewKind, 0)
    assert await fill.store.review_counts("t", 99, 9) == none | {"proposal": 2, "handoff": 1}
    assert await fill.store.review_counts("t", 99, 1) == none | {"proposal": 1, "handoff": 1}
    assert await fill.store.review_counts("t", 200, 9) == none | {"handoff": 1}


async def test_what_is_known_of_a_claim_adds_up_across_batches(fill):
    reviewed, observed, _ = claims = [fill.add("a", Kind.CLAIM, name=name, confidence=0.5) for name in "xyz"]
    fill.add("b", Kind.CLAIM, name="unjudged", confidence=0.5)
    await fill.commit()
    for claim in claims:
        fill.add("a", Kind.VERDICT, subject=claim.id, outcome=Outcome.COMMITTED, sample_rate=0.25)
    fill.add("a", Kind.OUTCOME, subject=observed.id, outcome=Outcome.CORRECT)
    await fill.commit()
    fill.decide("a", reviewed, Outcome.APPROVED)
    fill.add("a", Kind.OUTCOME, subject=observed.id, outcome=Outcome.INCORRECT)
    await fill.commit()
    known = [
        ClaimRow(observed.id, RunRef("t", "a"), "y", 2, 0.5, Outcome.COMMITTED, 0.25, observed=False),
        ClaimRow(reviewed.id, RunRef("t", "a"), "x", 1, 0.5, Outcome.COMMITTED, 0.25, reviewed=True),
    ]
    assert (await fill.store.claims("t", 9), await fill.store.claims("t", 1)) == (known, known[:1])
    assert await fill.store.claim_counts("t") == {(name, Outcome.COMMITTED): 1 for name in "xyz"}
    assert (await fill.store.claims("u", 9), await fill.store.claim_counts("u")) == ([], {})


async def test_a_customer_has_a_profile_a_session_and_recent_runs(fill):
    fill.profile("c", "shared", "old", "own")
    fill.profile("d", "shared", "shared")
    await fill.commit()
    fill.profile("c", "shared", "own")
    ends = [fill.add(f"done {number}", Kind.END, customer="c", outcome=Outcome.COMPLETED) for number in range(4)]
    fill.add("failed", Kind.END, customer="c", outcome=Outcome.FAILED)
    fill.add("latest", Kind.FENCE, customer="c")
    fill.add("older", Kind.FENCE, customer="c")
    claim = fill.add("latest", Kind.CLAIM, name="x")
    verdict = fill.add("latest", Kind.VERDICT, subject=claim.id, outcome=Outcome.COMMITTED)
    fill.add("fork", Kind.FORK, customer="c")
    await fill.commit()

    shared, old, own = map(key_of, ("shared", "old", "own"))
    owners = (await fill.store.customers_at([shared, old, own])).customers
    assert {address: sorted(each) for address, each in owners.items()} == {shared: ["c", "d"], own: ["c"]}
    stranger, found = await fill.store.customers([("u", "c"), ("t", "c")])
    assert stranger == CustomerRows(None, [], [])
    keys = [key_of("customer", tenant, "c") for tenant in "ut"]
    assert await fill.store.profiles(keys) == {keys[1]: found.profile}
    assert len(Profile.model_validate_json(found.profile).address_keys) == 2
    ended = [(run.ref.id, end) for run, end in found.ended]
    assert ended == [("failed", None), ("done 3", ends[3]), ("done 2", ends[2])]
    sessions = [(run.ref.id, [entry.record for entry in entries]) for run, entries in found.sessions]
    assert sessions == [("latest", [claim, verdict]), ("older", [])]


async def test_a_customers_ended_runs_reach_back_to_the_last_that_its_code_finished(fill):
    for run_id, cause in (("too old", "idle"), ("finished", None), ("idle 1", "idle")):
        fill.add(run_id, Kind.END, customer="c", outcome=Outcome.COMPLETED, name=cause)
    fill.add("failed", Kind.END, customer="c", outcome=Outcome.FAILED)
    fill.add("canceled", Kind.FENCE, customer="c")
    fill.add("canceled", Kind.CANCEL)
    for run_id in ("idle 2", "idle 3"):
        fill.add(run_id, Kind.END, customer="c", outcome=Outcome.COMPLETED, name="idle")
    await fill.commit()
    (found,) = await fill.store.customers([("t", "c")])
    ended = [(run.ref.id, end is not None) for run, end in found.ended]
    assert ended == [("idle 3", True), ("idle 2", True), ("canceled", False), ("idle 1", True), ("finished", True)]


async def test_retention_finds_idle_runs_their_deadlines_and_every_tenant(fill):
    for run_id in ("first", "active", "second"):
        fill.add(run_id, Kind.FENCE)
    timer = fill.add("first", Kind.TIMER, due=99)
    fill.add("ended", Kind.END, outcome=Outcome.COMPLETED)
    fill.add("active", Kind.CHECKPOINT)
    fill.add("elsewhere", Kind.FENCE, tenant="u")
    root = fill.add("purged", Kind.FENCE, tenant="v")
    fill.add("purged", Kind.ERASE, tenant="v", subject=root.id, outcome=Outcome.ERASED)
    await fill.commit()
    store, where = fill.store, InactiveFilter("t", Status.WORKING, archived=False, since=5, limit=1)
    (first,) = await store.inactive_runs(where)
    rest = await store.inactive_runs(replace(where, after=where.sort_key(first), limit=9))
    ended = await store.inactive_runs(replace(where, status=Status.COMPLETED))
    assert [run.ref.id for run in (first, *rest, *ended)] == ["first", "second", "ended"]
    found = await store.headers([key("first"), key("second")], [Kind.TIMER])
    assert found == {key("first"): [timer.header], key("second"): []}
    assert (await store.tenants(), [await store.has_removals(each) for each in "uv"]) == (["t", "u"], [False, True])


async def test_runs_are_found_by_their_linked_customers(fill):
    one, other = key_of("one"), key_of("other")
    fill.add("shared", Kind.FENCE, linked_customers=[one])
    fill.add("own", Kind.FENCE, customer="c")
    fill.add("fork", Kind.FORK)
    for run_id in ("anonymous", "anonymous too", "linked later"):
        fill.add(run_id, Kind.FENCE)
    await fill.commit()
    fill.add("shared", Kind.CHECKPOINT, linked_customers=[other])
    fill.add("linked later", Kind.CHECKPOINT, linked_customers=[other])
    await fill.commit()
    for linked_to, found in ((one, ["shared"]), (other, ["linked later", "shared"])):
        assert [run.ref.id for run in await fill.store.runs(RunFilter("t", linked_to=linked_to))] == found
    assert [await fill.store.anonymous_count("t", count_max) for count_max in (1, 9)] == [1, 2]


async def test_a_profiles_versions_keep_their_order(fill):
    customer, versions = key_of("c"), {"f" * 32: 2, "0" * 32: 1}
    fill.changes.profiles[customer] = ProfileRow(customer, "t", "c", [], None, b"{}", versions)
    await fill.commit()
    found = await fill.store.profile_versions([customer, key_of("unknown")])
    assert [(each, list(stored.items())) for each, stored in found.items()] == [(customer, list(versions.items()))]


async def test_a_removal_is_seen_by_other_processes_until_it_ends(backend, other):
    with pytest.raises(OSError, match="its own"):
        async with backend.store.removing("t"):
            first = await other.store.removals_under_way("t")
            async with other.store.removing("t"):
                assert first < await other.store.removals_under_way("t")
            assert (len(first), await other.store.removals_under_way("another")) == (1, set())
            raise OSError("its own")
    assert await other.store.removals_under_way("t") == set()
    async with backend.store.removing("t"):
        assert first.isdisjoint(await other.store.removals_under_way("t"))
