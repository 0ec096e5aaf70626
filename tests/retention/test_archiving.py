"""Servers in memory and a real folder, where every order of events can be staged."""

import asyncio
from dataclasses import replace

import cramjam
import pytest

from safepoint import BadRecord, ConfigError, RunFinished, Unavailable
from safepoint.adapters.archive import ObjectArchive
from safepoint.common.new_records import new_record
from safepoint.core.log.record_types import Signalled
from safepoint.core.log.records import Kind
from safepoint.core.names import RunRef
from tests.privacy.common import CARD, key
from tests.retention.common import DAY, all_about, fail, finish, objects, policy


def kinds_stored(world, run_id):
    return [each.record.header.kind for each in world._servers.postgres.tables.entries[RunRef("default", run_id).key]]


def intercept(client, method, before=None, after=None):
    """Runs something around this client's calls to the archive about a run's objects."""
    backend = client._connected().backend
    backend.archive = ObjectArchive(backend.archive._url, "memory")
    real = getattr(backend.archive, method)

    async def call(name, *arguments):
        about_a_run = "/" in name
        if before and about_a_run:
            await before()
        result = await real(name, *arguments)
        if after and about_a_run:
            await after()
        return result

    setattr(backend.archive, method, call)


async def kill():
    raise Unavailable("killed")


async def test_an_archived_run_reads_as_before_and_then_is_purged(world, operator, folder):
    sp, job = world.sp, await operator(completed={"archive_after_days": 1, "purge_after_days": 10})
    await finish(sp, "done")
    before = await all_about(sp, "done")
    assert (await job.apply_retention()).archived == 0
    await world.advance(2 * DAY)
    assert ((await job.apply_retention(dry_run=True)).archived, objects(folder)) == (1, [])
    assert [(await job.apply_retention()).archived for _ in range(2)] == [1, 0]

    assert (kinds_stored(world, "done"), len(objects(folder))) == ([Kind.END, Kind.ARCHIVE], 1)
    assert await all_about(sp, "done") == before
    assert await sp.state(await sp.fork("done", before[0][0])) == {"card": CARD}
    with pytest.raises(RunFinished) as finished:
        await finish(sp, "done")
    assert finished.value.result == await sp.result("done") == {"card": CARD}
    async with sp.run(customer="mira") as run:
        assert [each.summary for each in (await run.context()).recent] == ["replaced in done"]
    await sp.outcome("done", "card", correct=True)
    assert await all_about(sp, "done") == before

    await world.advance(9 * DAY)
    assert ((await job.apply_retention()).purged, objects(folder)) == (1, [])
    await world.advance(DAY)
    await job.apply_retention()
    assert world._servers.postgres.tables.sweeps == {}


async def test_a_failed_run_is_retried_from_the_archive_and_archived_again(world, operator, folder):
    sp, job = world.sp, await operator(archive_after_days=0, open={"archive_after_days": "never"})
    await fail(sp, "case")
    await job.apply_retention()
    await world.settle()
    snapshot = world._servers.postgres.tables.snapshot()
    await sp.retry("case")
    await world.settle()
    async with sp.run(customer="mira") as run:
        assert (await run.context()).session.facts == {"card": CARD}
    assert (await job.apply_retention()).archived == 0
    await finish(sp, "case")
    before = await all_about(sp, "case")
    assert (await job.apply_retention()).archived == 1
    assert (len(objects(folder)), await all_about(sp, "case")) == (1, before)

    # This snapshot points to the first object, which is gone.
    await world.stop("persister")
    world._servers.postgres.tables = snapshot
    assert await all_about(sp, "case") == before
    await world.start("persister")
    await world.advance(2)
    assert (kinds_stored(world, "case"), await all_about(sp, "case")) == ([Kind.END, Kind.END, Kind.ARCHIVE], before)


async def test_a_worker_without_the_archive_leaves_a_retried_run_for_one_that_has_it(world, operator):
    sp, archive, stock = world.sp, world._servers.archive, []

    @sp.agent("orderer")
    async def orderer(run, card):
        return card if stock else await run.fail("no stock")

    await sp.start("orderer", "case", CARD)
    await world.settle()
    assert (await (await operator(archive_after_days=0)).apply_retention()).archived == 1
    stock.append("card")
    world._servers.archive = None
    await world.crash("worker")
    await sp.retry("case")
    for _ in range(10):
        await world.advance(600)
    assert not (await sp.show("case")).result
    world._servers.archive = archive
    await world.crash("worker")
    await world.advance(600)
    assert await sp.result("case", wait=5) == CARD


async def test_a_missing_or_damaged_archive_is_an_error_and_never_an_empty_run(world, operator, folder):
    sp = world.sp
    await finish(sp, "done")
    await (await operator(archive_after_days=0)).apply_retention()
    (path,) = objects(folder)
    plain = bytes(cramjam.zstd.decompress(path.read_bytes()))
    for damaged in (plain.replace(b"4929", b"4930"), plain[: plain.rindex(b"\x1e")], b""):
        path.write_bytes(bytes(cramjam.zstd.compress(damaged)))
        with pytest.raises(BadRecord, match="damaged_archive"):
            await sp.verify("done")
    path.unlink()
    with pytest.raises(BadRecord, match="missing_archive"):
        await finish(sp, "done")
    sp._connected().backend.archive = None
    with pytest.raises(ConfigError, match="Set SAFEPOINT_ARCHIVE_URL"):
        await sp.state("done")
    assert await sp.status("done") == "completed"


async def test_rows_stay_unless_the_object_reads_back_and_the_chain_is_sound(world, operator, folder):
    sp, job, tables = world.sp, await operator(archive_after_days=0), world._servers.postgres.tables
    for run_id in ("sound", "tampered"):
        await finish(sp, run_id)
    await world.settle()
    ref = RunRef("default", "tampered")
    forged = new_record(sp._connected().backend, ref, Signalled(signal="upload", id="a", value=1))
    tables.entries[ref.key] = tuple(
        replace(each, record=forged) if each.answer else each for each in tables.entries[ref.key]
    )

    async def truncate():
        for path in objects(folder):
            path.write_bytes(path.read_bytes()[:-9])

    intercept(job, "put", after=truncate)
    done = await job.apply_retention()
    assert (done.archived, done.counts[0].unreadable) == (0, 2)
    assert Kind.CHECKPOINT in kinds_stored(world, "sound")
    done = await (await operator(archive_after_days=0)).apply_retention()
    assert done.archived == 1
    assert ["'tampered'" in each and "not the one that the run got" in each for each in done.problems] == [True]


async def test_a_run_that_changes_while_it_is_written_keeps_its_rows(world, operator, folder):
    sp, job = world.sp, await operator(archive_after_days=0)
    await fail(sp, "case")
    intercept(job, "put", after=lambda: sp.signal("case", "upload", 1))
    assert (await job.apply_retention()).archived == 0
    jobs = [await operator(archive_after_days=0) for _ in range(2)]
    assert sum(each.archived for each in await asyncio.gather(*(job.apply_retention() for job in jobs))) == 1
    assert [each.event for each in await sp.history("case", everything=True)][-2:] == [
        "signal_received",
        "run_archived",
    ]
    await world.advance(DAY)
    await job.apply_retention()
    assert len(objects(folder)) == 1


@pytest.mark.parametrize("killed", [False, True])
async def test_an_object_that_lands_after_an_erasure_goes_too(world, operator, folder, killed):
    job = await operator(archive_after_days=0)
    await finish(world.sp, "done")
    intercept(job, "put", before=lambda: world.sp.erase("mira"), after=kill if killed else None)
    if killed:
        with pytest.raises(Unavailable):
            await job.apply_retention()
        (stray,) = objects(folder)
        stray.with_name(f"{stray.name}#1").write_text("what a write that was killed leaves")
        await world.advance(3601)
        job = await operator()
    await job.apply_retention()
    assert objects(folder) == []


@pytest.mark.parametrize("removal", ["erase", "delete", "purge"])
@pytest.mark.parametrize("killed", [False, True])
async def test_every_removal_reaches_the_archive_even_after_a_kill(world, operator, folder, removal, killed):
    await finish(world.sp, "done")
    await finish(world.sp, "kept", customer="noor", tenant="other")
    await (await operator(archive_after_days=0)).apply_retention()
    dying, living = [await operator(tenants={"default": {"purge_after_days": 0}}) for _ in range(2)]

    def remove(sp):
        return (
            sp.erase("mira")
            if removal == "erase"
            else sp.delete("done")
            if removal == "delete"
            else sp.apply_retention()
        )

    if killed:
        intercept(dying, "clear", before=kill)
        with pytest.raises(Unavailable):
            await remove(dying)
        assert len(objects(folder)) == 2
    done = await remove(living)
    assert len(objects(folder)) == 1
    assert await living.verify("kept", tenant="other")
    if removal == "erase" and not killed:
        assert (done.runs, done.archived) == (1, 1)


async def test_a_deleted_id_that_is_used_again_keeps_its_own_archive(world, operator, folder):
    sp, job = world.sp, await operator(archive_after_days=0)
    for _ in range(2):
        await sp.delete("thread", free_id=True)
        await finish(sp, "thread")
        await job.apply_retention()
    await world.advance(DAY)
    await job.apply_retention()
    assert (len(objects(folder)), (await sp.state("thread"))["card"]) == (1, CARD)


@pytest.mark.parametrize("url", [None, "{}/not-mounted", "{}"], ids=["unset", "absent", "another"])
async def test_without_the_right_archive_nothing_is_removed(world, operator, folder, url):
    await finish(world.sp, "done")
    await (await operator(archive_after_days=0)).apply_retention()
    await fail(world.sp, "recent")
    lost = await operator(purge_after_days=0)
    lost._connected().backend.archive = url and ObjectArchive(url.format(folder.parent), "memory")
    for removal in (lost.erase("mira"), lost.delete("done"), lost.apply_retention()):
        with pytest.raises(ConfigError, match="SAFEPOINT_ARCHIVE_URL"):
            await removal
    assert len(await world.sp.runs()) == 2


@pytest.mark.parametrize("url", ["memory:///", "https://127.0.0.1/x", "relative/folder", "file://host/path"])
def test_a_url_that_could_lose_runs_is_refused(url):
    with pytest.raises(ConfigError, match="SAFEPOINT_ARCHIVE_URL must be"):
        ObjectArchive(url, "memory")


@pytest.mark.parametrize("keys", [None, f"off,{key('a')}"], ids=["none", "off"])
async def test_an_encrypted_run_is_never_archived_in_the_clear(world, folder, keys):
    async with (await world.client(encryption_keys=key("a"))).run("case") as run:
        await run.finish(CARD)
    job = await world.client(policy=policy(archive_after_days=0), encryption_keys=keys)
    assert ((await job.apply_retention()).counts[0].unreadable, objects(folder)) == (1, [])


async def test_a_long_run_resumes_from_the_archive_with_its_old_results_and_signals(world, operator):
    sp, job = world.sp, await operator(open={"archive_after_days": 1})
    async with sp.run("case") as run:
        for number in range(6):
            await sp.signal("case", "turn", number)
            await run.wait_for("turn")
            await run.effect(str(number), lambda n, idempotency_key: str(n) * 20_000, number)
        await sp.signal("case", "turn", "unread")
    await world.advance(2 * DAY)
    assert (await job.apply_retention()).archived == 1
    async with sp.run("case") as run:
        assert (run._opened.journal.effects, (await run.wait_for("turn")).value) == ({}, "unread")
        for number in range(6):
            assert await run.effect(str(number), lambda n, idempotency_key: "again", number) == str(number) * 20_000
