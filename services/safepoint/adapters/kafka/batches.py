"""Takes the record batches out of a fetch's reply, and tells data from what transactions leave behind."""

from collections.abc import Iterator
from typing import Any

from aiokafka.record.memory_records import MemoryRecords

READ_COMMITTED = 1


def batches_of(reply: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each batch of one partition's reply, and whether it is data: not a marker, and not aborted."""
    batches = MemoryRecords(reply[-1])
    aborted: list[tuple[int, int]] | None = None  # Each aborted transaction's producer, and its first offset.
    while batches.has_next():
        batch = batches.next_batch()
        if not batch.is_transactional:
            yield batch, True
            continue
        if aborted is None:  # Its place in the reply depends on the version.
            aborted = next((list(field) for field in reply if isinstance(field, list)), [])
        own = [each for each in aborted if each[0] == batch.producer_id and each[1] <= batch.base_offset]
        if batch.is_control_batch and own:
            aborted = [each for each in aborted if each not in own]
        yield batch, not (batch.is_control_batch or own)
