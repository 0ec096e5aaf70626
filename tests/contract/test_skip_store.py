"""What the store keeps of skips and of recent erasures."""

from safepoint.common.new_records import erasure_record
from safepoint.core.log.head import Head
from safepoint.core.log.records import Outcome
from safepoint.core.log.skips import Skip, Skipped
from safepoint.core.names import RunRef
from safepoint.core.ports import Changes, Message, Removal, RunRow, Topic

PARTITION = Topic.CHECKPOINTS, 0


async def test_a_skip_is_stored_once_with_its_offset(backend):
    skip = Skip(skip=0, v=1, digest="0" * 32, at=1, actor="ops", reason="A test.")
    assert not await backend.store.has_skip(skip.id)
    for start in (0, 1):
        skipped = [Skipped(skip, Message(*PARTITION, 0, None, b"\xff"))]
        assert await backend.store.commit(Changes({PARTITION: (start, start + 1)}, skipped=skipped))
    assert await backend.store.has_skip(skip.id)


async def test_only_erasures_since_the_time_are_recent(backend):
    removals, customer = [], "c" * 32
    for name, outcome, receipt in (("erased", Outcome.ERASED, "r"), ("purged", Outcome.PURGED, None)):
        run = RunRow(RunRef("default", name), Head(removed=outcome, removals=1))
        removals.append(
            Removal(run.ref.key, erasure_record(backend, run, outcome, receipt=receipt), run.head, customer)
        )
    assert await backend.store.commit(Changes({PARTITION: (0, 2)}, removals=removals))
    at = removals[0].record.header.at
    assert await backend.store.erased_since(at, 10) == {removals[0].key: customer}
    assert await backend.store.erased_since(at + 1, 10) == {}
