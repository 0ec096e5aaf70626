import os
from collections import Counter
from dataclasses import replace

import pytest

from safepoint.common.new_records import new_record
from safepoint.core.customers.profiles import Profile, profile_row, seal_profile
from safepoint.core.log.codec import parse
from safepoint.core.log.head import Head, Stage, Subject
from safepoint.core.log.keys import Keyring
from safepoint.core.log.record_types import Opened
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import Changes, Entry, RunRow, Topic
from safepoint.core.ports.contexts import ContactLink, ContextChange, Tally
from tests.support.waiting import until

PROFILES, CHECKPOINTS = (Topic.PROFILES, 1), (Topic.CHECKPOINTS, 2)


@pytest.fixture
def mine(backend):
    return backend.hot.contexts


@pytest.fixture
def theirs(other):
    return other.hot.contexts


async def stage(contexts, key, value=b"context", seconds=60):
    (ticket,) = await contexts.tickets([key])
    return await contexts.stage([(ticket, value)], seconds)


async def test_a_change_drops_the_context_and_voids_earlier_tickets_once(mine, theirs):
    assert (await mine.tickets([]), await mine.stage([], 60), await mine.invalidate([])) == ([], 0, None)
    keys = [f"c{number}" for number in range(250)]
    early, also_early = await mine.tickets(keys), await theirs.tickets(keys)
    assert await mine.stage([(ticket, ticket.key.encode()) for ticket in early], 60) == 250
    await theirs.invalidate(
        [
            ContextChange("c7", PROFILES, 0),
            ContextChange("c249", CHECKPOINTS, 2**40),
            ContextChange("c249", PROFILES, 3),
        ]
    )
    assert [await theirs.staged(key) for key in ("c7", "c8", "c249")] == [None, b"c8", None]
    assert await theirs.stage([(ticket, b"late") for ticket in also_early], 60) == 248
    assert await mine.staged("c7") is None

    (ticket,) = await mine.tickets(["c249"])
    assert ticket.changes == await theirs.changes("c249") == {PROFILES: 3, CHECKPOINTS: 2**40}
    assert await mine.stage([(ticket, b"new")], 60) == 1
    await theirs.invalidate([ContextChange("c249", PROFILES, 3), ContextChange("c249", CHECKPOINTS, 5)])
    assert await mine.staged("c249") == b"new", "these changes were known when it was staged"
    assert await mine.changes("unchanged") == {}


async def test_erasure_takes_one_customers_context_and_links_and_bars_new_ones(mine, theirs):
    erased = [
        ContactLink("call", "pbx", "voice", "a1", key="gone", value=b"1"),
        ContactLink("call", "pbx", "voice", named=True, key="gone", value=b"2"),
        ContactLink("chat", "web", "chat", "a1", key="gone", value=b"3"),
    ]
    kept = [ContactLink("call", "desk", "email", "b2", key="kept", value=b"4"), ContactLink("call", "sdk", "voice")]
    await mine.link([*erased, *kept, *kept])
    assert Counter(await theirs.linked("call")) == Counter([*erased[:2], *kept])
    await stage(mine, "gone")
    (in_flight,) = await mine.tickets(["gone"])

    await theirs.erase("gone")
    assert (await mine.stage([(in_flight, b"back")], 60), await mine.staged("gone")) == (0, None)
    to_nobody = [replace(link, key="", value=b"") for link in erased]
    for _ in range(2):
        assert Counter(await mine.linked("call") + await mine.linked("chat")) == Counter([*to_nobody, *kept])
        await mine.link(erased)
    assert [ticket and ticket.key for ticket in await mine.tickets(["gone", "kept"])] == [None, "kept"]


async def test_the_store_gives_one_profile_for_each_key(backend):
    rings = [Keyring({name: name.encode() * 32} if name else {}, os.urandom) for name in ("b", "a", "", "b", "c")]
    raws = [seal_profile(ring, "t", str(number), 0, [], {}) for number, ring in enumerate(rings)]
    rows = [profile_row(parse(Profile, raw), raw) for raw in raws]
    changes = Changes(offsets={PROFILES: (0, len(rows))}, profiles={row.key: row for row in rows})
    assert (await backend.store.customers_at([])).profile_of_each_key == []
    assert await backend.store.commit(changes)
    found = await backend.store.customers_at([])
    assert sorted(parse(Profile, raw).content[0] for raw in found.profile_of_each_key) == ["a", "b", "c"]
    assert found.customers == {}


async def test_the_tally_counts_reads_and_what_expired_or_was_replaced_unread(mine, theirs):
    for key in ("read", "replaced", "replaced"):
        await stage(mine, key)
    await stage(mine, "expired", seconds=0.01)
    theirs.count_read("read", hit=True)
    theirs.count_read("read", hit=True)
    theirs.count_read("absent", hit=False)
    total = Tally()

    async def counted():
        more = await mine.take_tally()
        total.hits, total.misses = total.hits + more.hits, total.misses + more.misses
        total.wasted += more.wasted
        return total == Tally(hits=2, misses=1, wasted=2)

    await until(counted)
    await stage(mine, "read")
    assert (await mine.staged("expired"), await theirs.take_tally()) == (None, Tally())


async def test_the_store_keeps_newer_runs_from_hiding_a_doubt_or_a_review(backend):
    def run(number, name, kind=None, stage=Stage.IN_REVIEW, sampled=False):
        head = Head(customer="c", updated_at=number)
        if kind:
            head.subjects[name] = Subject(name, kind, name, stage, number, sampled=sampled)
        return RunRow(RunRef("t", name), head)

    runs = [run(1, "doubt", Kind.INTENT, Stage.IN_DOUBT), run(2, "older review", Kind.HANDOFF)]
    runs += [run(3, "review", Kind.CLAIM), run(4, "sample", Kind.CLAIM, sampled=True), run(5, "idle"), run(6, "latest")]
    changes = Changes(offsets={CHECKPOINTS: (0, 6)}, runs={row.ref.key: row for row in runs})
    changes.entries = [(row.ref.key, Entry(1, 0, new_record(backend, row.ref, Opened(event="opened")))) for row in runs]
    assert await backend.store.commit(changes)
    (found,) = await backend.store.customers([("t", "c")])
    assert [row.ref.id for row, _ in found.sessions] == ["doubt", "latest", "idle", "review"]
