"""A long run costs what a short one does, and all that it has done still counts."""

import asyncio
import random
from decimal import Decimal

import pytest
from pydantic import BaseModel

from safepoint import (
    BadRecord,
    EffectConflict,
    EffectRejected,
    EffectUnseen,
    Evidence,
    ProposalConflict,
    SignalConflict,
    StepConflict,
    Unavailable,
)
from safepoint.adapters.memory.store import MemoryStore
from safepoint.common.new_records import new_record
from safepoint.core.log import offloading
from safepoint.core.log.codec import content_of
from safepoint.core.log.journal import Journal
from safepoint.core.log.record_types import Signalled
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from safepoint.testing import World

REF = RunRef("default", "case")


class Found(BaseModel):
    price: Decimal
    text: str


def found(number, size=2000):
    return Found(price=Decimal(number), text=f"Article {number} is about tulips. ".ljust(size, "x"))


class Search:
    def __init__(self, size=2000):
        self.size, self.calls = size, 0

    async def find(self, number, *, idempotency_key) -> Found:
        self.calls += 1
        return found(number, self.size)

    async def each(self, run, numbers):
        return [await run.effect(f"Search:{number}", self.find, number) for number in numbers]


@pytest.fixture
async def world():
    async with World() as entered:
        yield entered


@pytest.fixture
def loads(monkeypatch):
    """The entries that each read of Postgres gave."""
    load, given = MemoryStore.load, []

    async def counted(*arguments):
        stored = await load(*arguments)
        given.append(list(stored.entries))
        return stored

    monkeypatch.setattr(MemoryStore, "load", counted)
    return given


def size_of(loads):
    return sum(len(entry.record.raw) for entries in loads for entry in entries)


def hot_copy_size(run):
    return len(run._opened.stored.to_hot_copy(REF, run._opened.connection.backend.keys))


def rows(world):
    return world._servers.postgres.tables.entries[REF.key]


async def cool(world):
    """Leave the run only in Postgres and the log."""
    await world.settle()
    await world.crash("redis")


async def searched(world, count, size=2000):
    search = Search(size)
    async with world.sp.run("case") as run:
        await search.each(run, range(count))
    await cool(world)
    return search


async def append_signals(world, ids, value="hello"):
    """As `sp.signal` does once it has checked the id."""
    backend = world.sp._connected().backend
    signals = [new_record(backend, REF, Signalled(signal="turn", id=str(each), value=value)) for each in ids]
    await backend.log.append_all(Topic.CHECKPOINTS, [(REF.key.encode(), each.raw) for each in signals])


# --- Effects ---


@pytest.mark.parametrize("size", [10, 20_000])
async def test_old_results_are_in_neither_the_hot_copy_a_snapshot_nor_a_cold_opening(world, loads, size):
    await searched(world, 300, size)
    loads.clear()
    async with world.sp.run("case") as run:
        assert hot_copy_size(run) < 40_000
    assert (size_of(loads) < 50_000, len(loads), len(loads[0]) < 60) == (True, 1, True)
    assert max(len(each.record.raw) for each in rows(world) if each.record.header.snapshot) < 40_000


async def test_an_ordinary_run_has_nothing_offloaded(world):
    await searched(world, 30, 100)
    snapshots = [content_of(each.record).snapshot for each in rows(world) if each.record.header.snapshot]
    assert (len(snapshots) > 1, ["offloaded" in each.journal for each in snapshots]) == (True, [False] * len(snapshots))


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled", "gathered"])
async def test_asking_for_every_old_result_starts_nothing_and_reads_the_run_a_few_times_at_most(world, loads, order):
    search, numbers = await searched(world, 120), list(range(120))
    numbers = {"backwards": numbers[::-1], "shuffled": random.Random(0).sample(numbers, 120)}.get(order, numbers)
    async with world.sp.run("case") as run:
        loads.clear()
        if order == "gathered":
            results = [each for (each,) in await asyncio.gather(*(search.each(run, [each]) for each in numbers))]
        else:
            results = await search.each(run, numbers)
        assert (results, search.calls) == (list(map(found, numbers)), 120)
        assert (len(loads) <= 6, sum(map(len, loads)) < 4 * len(rows(world))) == (True, True)
        assert hot_copy_size(run) < 40_000


async def test_one_old_result_is_one_short_read_and_keeps_its_arguments_or_its_rejection(world, loads):
    async def refuse(*, idempotency_key):
        raise EffectRejected("No. " * 1000)

    async with world.sp.run("case") as run:
        with pytest.raises(EffectRejected):
            await run.effect("refused", refuse)
    search = await searched(world, 100)
    async with world.sp.run("case") as run:
        loads.clear()
        assert await search.each(run, [50]) == [found(50)]
        assert (len(loads), len(loads[0]) < 30) == (1, True)
        with pytest.raises(EffectConflict):
            await run.effect("Search:70", search.find, 71)
        with pytest.raises(EffectRejected, match="No"):
            await run.effect("refused", lambda idempotency_key: pytest.fail("It was started again."))


async def test_new_effects_and_the_first_small_ones_read_nothing(world, loads):
    first = Search(100)
    async with world.sp.run("case") as run:
        await first.each(run, [-1])
    search = await searched(world, 100)
    async with world.sp.run("case") as run:
        loads.clear()
        assert await first.each(run, [-1]) == [found(-1, 100)]
        await search.each(run, range(100, 130))
    assert (loads, first.calls) == ([], 1)


async def test_without_postgres_old_results_come_from_the_log_or_the_call_is_unavailable(world, monkeypatch):
    search = await searched(world, 40)
    async with world.sp.run("case") as run:
        await world.stop("postgres")
        with monkeypatch.context() as patch:
            log = world.sp._connected().backend.log
            _, end = await log.bounds(Topic.CHECKPOINTS, await log.partition_of(Topic.CHECKPOINTS, REF.key.encode()))
            patch.setattr(log, "bounds", lambda *_: asyncio.sleep(0, (end - 5, end)))  # The rest has expired.
            with pytest.raises(Unavailable, match="not done again"):
                await search.each(run, [20])
            await search.each(run, [40])
        assert (await search.each(run, range(41)), search.calls) == (list(map(found, range(41))), 41)
    await world.start("postgres")


async def test_old_results_that_postgres_has_yet_to_store_come_from_the_log(world):
    await world.stop("persister")
    search = await searched(world, 40)
    async with world.sp.run("case") as run:
        assert (await search.each(run, range(40)), search.calls) == (list(map(found, range(40))), 40)


async def test_a_missing_row_is_an_error_and_no_repeat(world):
    search = await searched(world, 40)
    kept = tuple(each for each in rows(world) if each.record.header.name != "Search:20")
    world._servers.postgres.tables.entries[REF.key] = kept
    async with world.sp.run("case") as run:
        with pytest.raises(BadRecord, match="broken_chain"):
            await search.each(run, [20])
    assert search.calls == 40


async def test_results_that_no_state_took_in_leave_the_snapshots_and_still_stop_a_repeat(world):
    search = Search(20_000)

    async def cut_off(run):
        await search.each(run, range(20))
        raise TimeoutError

    async with world.sp.run("case") as run:
        with pytest.raises(TimeoutError):
            await run.step(cut_off)
        assert hot_copy_size(run) < 40_000
    await cool(world)
    async with world.sp.run("case") as run:
        search = Search(20_000)  # As it was at the first call, since a method's object is part of the call.
        assert await run.effect("renamed", search.find, 0) == found(0, 20_000)
        with pytest.raises(EffectUnseen) as unseen:
            await run.effect("reworded", search.find, 99)
    assert (unseen.value.result["text"], search.calls) == (found(1, 20_000).text, 0)


async def test_reports_and_forks_have_every_result(world):
    search, sp = await searched(world, 40), world.sp
    assert [each.result["text"] for each in (await sp.show("case")).effects] == [found(n).text for n in range(40)]
    middle = next(each for each in await sp.history("case") if each.name == "Search:30")
    fork = await sp.fork("case", middle, effects={"Search:3": found(99)}, live=True)
    async with sp.run(fork) as run:
        await run.checkpoint("step_completed")
        assert hot_copy_size(run) < 20_000
    async with sp.run(fork) as run:
        assert await search.each(run, range(30)) == [found(99 if n == 3 else n) for n in range(30)]
    assert search.calls == 40


async def test_a_journal_that_outgrew_its_snapshots_is_offloaded_at_the_next_boundary(world, monkeypatch):
    monkeypatch.setattr(type(world.sp._connected().backend), "record_bytes_max", lambda _: 100_000)
    with monkeypatch.context() as patch:
        patch.setattr(offloading, "ENTRY_BYTES_MAX", 2**40)  # As 0.1.0 wrote.
        search = await searched(world, 20, 20_000)
    async with world.sp.run("case") as run:
        await run.checkpoint("step_completed")
        assert hot_copy_size(run) < 20_000
    async with world.sp.run("case") as run:
        assert (await search.each(run, range(20)), search.calls) == ([found(n, 20_000) for n in range(20)], 20)


async def test_a_journal_that_fits_no_snapshot_is_not_serialised_at_each_boundary(world, monkeypatch):
    monkeypatch.setattr(type(world.sp._connected().backend), "record_bytes_max", lambda _: 100_000)
    dump, dumps = Journal.dump, []
    async with world.sp.run("case") as run:
        await run.checkpoint("step_completed")
        await append_signals(world, range(10), "x" * 20_000)
        await run.wait_for("another")
        monkeypatch.setattr(Journal, "dump", lambda journal: dumps.append(1) or dump(journal))
        for run.state["turn"] in range(20):
            await run.checkpoint("step_completed")
        assert len(dumps) == 1


@pytest.mark.parametrize("source", ["Search:20", "effect:Search:20", "SEARCH:20", "?"])
async def test_evidence_may_cite_an_old_result(world, loads, source):
    await searched(world, 40)

    async def status(source, excerpt):
        return (await run.claim(source, 1, confidence=0.99, evidence=[Evidence(source=source, excerpt=excerpt)])).status

    async with world.sp.run("case") as run:
        loads.clear()
        assert await status(source, "Article 20 is about tulips") == "committed"
        assert (len(loads), len(loads[0]) < 30) == (1, "Search" in source)
        assert await status("Search:21", "Article 22 is about tulips") == "queued_for_review"


async def test_evidence_that_cites_a_result_just_offloaded_reads_nothing(world, loads):
    async with world.sp.run("case") as run:
        await Search(20_000).each(run, range(3))
        loads.clear()
        evidence = [Evidence(source="Search:1", excerpt="Article 1 is about tulips")]
        assert ((await run.claim("a", 1, confidence=0.99, evidence=evidence)).status, loads) == ("committed", [])


# --- Signals ---


async def consume(world, count):
    async with world.sp.run("case") as run:
        for first in range(0, count, 10):
            await append_signals(world, range(first, first + 10))
            for _ in range(10):
                assert (await run.wait_for("turn")).status == "received"
            await run.checkpoint("step_completed")
    await cool(world)


async def test_a_cold_opening_and_a_sender_read_only_the_latest_signals(world, loads):
    await consume(world, 1000)
    loads.clear()
    async with world.sp.run("case") as run:
        assert hot_copy_size(run) < 20_000
    await world.sp.signal("case", "turn", "hello", signal_id="new")
    assert max(map(len, loads)) < 40


async def test_a_backlog_of_signals_leaves_the_snapshot_once_it_is_consumed(world, loads):
    async with world.sp.run("case") as run:
        await append_signals(world, range(20), "x" * 20_000)
        for _ in range(21):
            await run.wait_for("turn")
            await run.checkpoint("step_completed")
    await cool(world)
    loads.clear()
    async with world.sp.run("case"):
        assert size_of(loads) < 30_000


async def test_a_repeated_signal_id_is_dropped_however_old(world):
    await consume(world, 300)
    await world.sp.signal("case", "turn", "hello", signal_id="0")
    with pytest.raises(SignalConflict):
        await world.sp.signal("case", "turn", "another", signal_id="1")
    await append_signals(world, range(300), "a late copy")
    await world.sp.signal("case", "turn", "new", signal_id="300")
    async with world.sp.run("case") as run:
        assert [(await run.wait_for("turn")).value for _ in range(2)] == ["new", None]


async def test_a_signal_that_a_snapshots_writer_had_not_read_is_delivered(world):
    await consume(world, 20)
    async with world.sp.run("case") as run:
        await world.sp.signal("case", "turn", "unread")
        run.state["notes"] = "x" * 20_000
        await run.checkpoint("step_completed")
    await cool(world)
    async with world.sp.run("case") as run:
        assert (await run.wait_for("turn")).value == "unread"


# --- The rest of the journal ---


async def test_old_steps_and_sleeps_stay_done_without_a_read(world, loads):
    done = []

    def note(_, number=None):
        done.append(number)

    async def work(run):
        for number in range(150):
            await run.step(note, number, name=f"with arguments {number}")
            await run.step(note, name=f"without {number}")
            assert (await run.sleep(0, name=f"sleep {number}")).status == "elapsed"
            if number % 50 == 0:
                await world.advance(1)

    async with world.sp.run("case") as run:
        await work(run)
    await cool(world)
    async with world.sp.run("case") as run:
        loads.clear()
        depth, journal = run._opened.stored.depth, run._opened.journal
        await work(run)
        assert (len(done), loads, run._opened.stored.depth) == (300, [], depth)
        assert len(journal.steps) + len(journal.timers) < 150
    async with world.sp.run("case") as run:
        with pytest.raises(StepConflict):
            await run.step(note, "another", name="with arguments 7")
    assert len((await world.sp.show("case")).steps) == 300


async def test_old_proposals_and_handoffs_keep_their_answers(world):
    sp, action = world.sp, "x" * 3000

    async def ask(run, number):
        decision = await run.propose(f"refund {number}", "owed", action=action)
        return decision, await run.handoff("billing", "Angry.", name=f"handoff {number}")

    for number in range(8):
        async with sp.run("case") as run:
            decision, handoff = await ask(run, number)
            await sp.reviews.assess(decision.id, "Owed.", reviewer="ana")
            await sp.reviews.decide(decision.id, "approve", reviewer="ana")
            await sp.reviews.hand_back(handoff.id, f"{number} {action}", reviewer="ana")
            await ask(run, number)
    await cool(world)
    async with sp.run("case") as run:
        assert len(run._opened.journal.proposals) + len(run._opened.journal.handoffs) < 10
        for number in range(8):
            decision, handoff = await ask(run, number)
            assert (decision.status, decision.action, handoff.value) == ("approved", action, f"{number} {action}")
        with pytest.raises(ProposalConflict):
            await run.propose("refund 0", "owed", action="another")
    assert await sp.reviews.list() == []


async def test_superseded_claims_leave_the_journal_and_a_hosted_agent_does_not_make_them_again(world):
    sp, evidence, wakes = world.sp, [Evidence(source="input", excerpt="tulips")], []

    @sp.agent("florist")
    async def florist(run, _):
        wakes.append(len(run._opened.journal.claims))
        for number in range(30):
            verdict = await run.claim("order", f"{number} {'x' * 2000}", confidence=0.99, evidence=evidence)
            assert verdict.status == "committed"
        await run.wait_for("go")
        return run.facts["order"][:2]

    await world.attach(sp)
    await sp.start("florist", "case", "tulips")
    await world.advance(60)
    await sp.signal("case", "go")
    await world.advance(60)
    assert (await sp.result("case", wait=0), 0 < wakes[-1] < 15) == ("29", True)
    assert sum(each.record.header.kind is Kind.CLAIM for each in rows(world)) == 30
