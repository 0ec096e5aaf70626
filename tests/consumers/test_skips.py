"""The persister, its readers and a refill from the log agree about a skipped record."""

import contextlib

import pytest

from safepoint import BadRecord, InvalidArgument, RunErased, SafepointError
from safepoint.adapters.memory.store import MemoryPostgres
from safepoint.admin.recovery import roll_forward
from safepoint.admin.recovery.scanning import record_pages
from safepoint.admin.skipping import Skipping
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.errors import Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, Topic
from safepoint.pipeline.persister.handler import Persister
from safepoint.sdk.chain.reader import Reader
from tests.privacy.common import messages
from tests.support.poison import append_later_record

REF = RunRef("default", "case")


async def skip_unseen(world, partition, offset):
    """Write a skip while the persister is stopped."""
    with pytest.raises(Unavailable, match="is in the log"):
        await Skipping(world.sp._connected(), partition, offset).carry_out("ops", "A test.", wait=0.01)


async def stop_persister(world):
    """Returns the run's partition, and the offset of its next record."""
    await world.settle()
    await world.stop("persister")
    backend = world.sp._connected().backend
    partition = Topic.CHECKPOINTS, await backend.log.partition_of(Topic.CHECKPOINTS, REF.key.encode())
    return partition, (await backend.store.offsets())[partition]


async def agreed_head(world):
    """Return the run's head, once a reader of the log, the persister and a refilled store have given the same."""
    backend = world.sp._connected().backend
    heads = [(await Reader(backend, REF).read(HEAD_ONLY)).head]
    await world.stop("postgres")
    heads.append((await Reader(backend, REF).read(HEAD_ONLY)).head)
    await world.start("postgres")
    for _ in range(2):
        async with contextlib.aclosing(Refill(backend)) as persister:
            for message in messages(world, Topic.CHECKPOINTS):
                await persister.handle([message])
        heads.append((await backend.store.heads([REF.key]))[1][REF.key])
        assert [each.actor for each in world._servers.postgres.tables.skips.values()] == ["ops"]
        world._servers.postgres.tables = MemoryPostgres(await backend.log.partitions(Topic.CHECKPOINTS)).tables
    tables, partition = world._servers.postgres.tables, (Topic.CHECKPOINTS, message.partition)
    tables.offsets[partition] = ~0  # As in a frozen copy.
    await roll_forward._advance(backend, roll_forward._Position(partition, 0, 0, message.offset + 1), until=message.at)
    assert all(each == tables.head(REF.key) for each in heads)
    assert len(tables.skips) == 1
    assert all(each.consumer == "tracer" and each.cause[:7] == "unknown" for each in await read_dead_letters(backend))
    return heads[0]


class Refill(Persister):
    aclose = Persister.close


async def test_a_later_record_that_cannot_have_counted_is_skipped_and_its_run_goes_on(world):
    async with world.sp.run("case") as run:
        run.state["turns"] = 1
    await stop_persister(world)
    place = await append_later_record(world.sp._connected().backend.log, "case", parent="1" * 32)
    with pytest.raises(BadRecord, match="Upgrade"):
        await world.sp.state("case")
    await skip_unseen(world, *place)
    async with world.sp.run("case") as run:
        run.state["turns"] += 1
        await run.checkpoint("step_completed")
    assert await world.sp.state("case") == {"turns": 2}
    assert (await agreed_head(world)).ended is None


@pytest.mark.parametrize("on_the_chain", [True, False])
async def test_a_later_record_that_may_have_counted_cancels_its_run(world, on_the_chain):
    async with world.sp.run("case") as run:
        run.state["turns"] = 1
    (last,) = await world.sp.history("case")
    await stop_persister(world)
    fields = {"parent": last.id} if on_the_chain else {"v": 1, "kind": "lock"}
    await skip_unseen(world, *await append_later_record(world.sp._connected().backend.log, "case", **fields))
    head = await agreed_head(world)
    assert (head.ended, head.id) == ("canceled", last.id)


async def test_a_record_that_readers_understand_stays_skipped_and_its_writer_starts_no_effect(world):
    paid = []
    async with world.sp.run("case") as run:
        run.state["turns"] = 1
        await run.checkpoint("step_completed")
        partition, offset = await stop_persister(world)
        depth = (await Reader(world.sp._connected().backend, REF).read(HEAD_ONLY)).head.depth
        for _ in range(2):
            run.state["turns"] += 1
            await run.checkpoint("step_completed")
        await skip_unseen(world, partition, offset)

        async def pay(idempotency_key):
            paid.append(1)

        with pytest.raises(SafepointError, match="canceled"):
            await run.effect("pay", pay)
    assert (paid, await world.sp.state("case")) == ([], {"turns": 1})
    log = world.sp._connected().backend.log
    assert [page async for page in record_pages(log, partition, offset, offset + 1)] == [[]]
    head = await agreed_head(world)
    assert (head.ended, head.depth) == ("canceled", depth)


async def test_a_run_whose_first_record_is_skipped_does_not_look_unused(world):
    await stop_persister(world)
    await skip_unseen(world, *await append_later_record(world.sp._connected().backend.log, "case"))
    with pytest.raises(RunErased):
        await world.sp.run("case").__aenter__()
    assert (await agreed_head(world)).removed == "lost"


async def test_only_the_next_record_can_be_skipped_and_only_with_a_reason(world):
    await stop_persister(world)
    log = world.sp._connected().backend.log
    partition, first = await append_later_record(log, "case")
    _, second = await append_later_record(log, "case")
    for offset, reason, refusal in ((second, "A test.", "not the next record"), (first, " ", "Give a reason")):
        with pytest.raises(InvalidArgument, match=refusal):
            await Skipping(world.sp._connected(), partition, offset).carry_out("ops", reason, wait=1)
    assert len(messages(world, Topic.CHECKPOINTS)) == 2


async def test_a_long_search_for_skips_takes_turns_and_stores_nothing_before_its_end(world):
    partition, _ = await stop_persister(world)
    async with world.sp.run("case") as run:
        for _ in range(3):
            await run.checkpoint("step_completed")
    world._servers.kafka._page_messages = 1
    batch = messages(world, Topic.CHECKPOINTS)
    async with contextlib.aclosing(Refill(world.sp._connected().backend, search_turn_seconds=-1)) as persister:
        stored = [(await persister.handle(batch))[partition] for _ in batch]
    assert stored == [0] * (len(batch) - 1) + [len(batch)]
