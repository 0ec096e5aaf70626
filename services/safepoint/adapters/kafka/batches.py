"""Takes the messages out of a fetch's reply, a bounded number of bytes at a time."""

import struct
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from aiokafka import errors
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from safepoint.adapters.kafka.inflating import (
    BATCH_BYTES_MAX,
    BATCH_PARTS_MAX,
    CODEC_AT,
    LEGACY_CODEC_AT,
    has_too_many_parts,
    inflated,
    legacy_size,
)
from safepoint.core.log.unreadable import Unreadable
from safepoint.core.ports import Message, Partition

READ_COMMITTED = 1

_PREFIX_BYTES = 12  # A batch's offset and length.
_layout_at = struct.Struct(f">8xi4xb{CODEC_AT - 17}xB").unpack_from  # Its length, format and codec.
_CODEC_MASK = DefaultRecordBatch.CODEC_MASK
_LEGACY_TIME = struct.Struct(f">{LEGACY_CODEC_AT + 1}xq")
_HEADER_OBJECT_BYTES = 100


@dataclass(slots=True)
class Allowance:
    """How many bytes may be taken out of replies, after decompression. The batch that passes it is the last."""

    bytes_max: int
    taken: int = 0


class _Aborted(list[tuple[int, int]]):
    """Each aborted transaction's producer, and its first offset."""

    def is_data(self, batch: Any) -> bool:
        """Return whether the next batch of a transaction is neither its marker nor aborted."""
        own = [each for each in self if each[0] == batch.producer_id and each[1] <= batch.base_offset]
        if batch.is_control_batch and own:
            self[:] = [each for each in self if each not in own]
        return not (batch.is_control_batch or own)


def aborted_in(reply: Any) -> list[tuple[int, int]]:
    """Return the aborted transactions of one partition's reply. Their place in it depends on the version."""
    return next((field for field in reply if isinstance(field, list)), [])


def batches_of(reply: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each batch of one partition's reply, and whether it is data. Read only their headers: see `Fetched`."""
    batches, aborted = MemoryRecords(reply[-1]), _Aborted(aborted_in(reply))
    while batches.has_next():
        batch = batches.next_batch()
        yield batch, not batch.is_transactional or aborted.is_data(batch)


class Fetched:
    """One partition's part of a reply. What is left when the allowance is used up must be fetched again."""

    def __init__(self, partition: Partition, offset: int, data: bytes, aborted: Iterable[tuple[int, int]]) -> None:
        self.next_fetch_offset = offset
        self.skipped: list[range] = []
        self._partition, self._data = partition, data
        self._aborted = _Aborted(aborted)

    def messages(
        self, allowance: Allowance, keys: Container[bytes | None] | None = None, *, check_crcs: bool = False
    ) -> Iterator[Message]:
        (topic, number), data, end = self._partition, self._data, 0
        batches = MemoryRecords(data)
        while batches.has_next() and allowance.taken < allowance.bytes_max:
            batch, start = batches.next_batch(), end
            size, format_version, attributes = _layout_at(data, start)
            end = start + _PREFIX_BYTES + size
            if check_crcs and not batch.validate_crc():
                if allowance.taken:  # An error would lose the messages that have been taken.
                    return
                raise errors.CorruptRecordException(f"Invalid CRC in {topic}, partition {number}")
            records, next_offset = batch, batch.next_offset
            if batch.is_transactional and not self._aborted.is_data(batch):
                self.skipped.append(range(batch.base_offset, next_offset))
                records = ()
            elif next_offset <= self.next_fetch_offset:
                continue
            elif opened := _opened(batch, whole := memoryview(data)[start:end], format_version, attributes):
                records, size = opened
            else:
                allowance.taken += BATCH_BYTES_MAX
                yield from self._in_place_of(batch, whole, format_version, keys)
                continue
            for record in records:
                if (offset := record.offset) >= self.next_fetch_offset:
                    allowance.taken, size = allowance.taken + size, 0
                    self.next_fetch_offset = offset + 1
                    if keys is None or record.key in keys:
                        at, headers = (record.timestamp or 0) * 1000, record.headers
                        allowance.taken += _HEADER_OBJECT_BYTES * len(headers)
                        yield Message(topic, number, offset, record.key, record.value, headers, at)
            self.next_fetch_offset = next_offset

    def _in_place_of(
        self, batch: Any, whole: memoryview, format_version: int, keys: Container[bytes | None] | None
    ) -> Iterator[Message]:
        """Yield one message for a whole batch that cannot be read, which may have millions of offsets."""
        last = batch.next_offset - 1
        if format_version >= 2:
            first, milliseconds = batch.base_offset, batch.max_timestamp
        else:  # Its header has only its last offset, and in format 0 no time.
            first, milliseconds = self.next_fetch_offset, _LEGACY_TIME.unpack_from(whole)[0] if format_version else 0
        if max(first, self.next_fetch_offset) < last:
            self.skipped.append(range(first, last))
        self.next_fetch_offset = last + 1
        if keys is None:
            cause = (
                f"batch_too_large: the batch of offsets {first} to {last} is over {BATCH_BYTES_MAX >> 20} MiB once "
                f"decompressed, has over {BATCH_PARTS_MAX:,} records and headers, or is damaged. "
                "Its sender must send smaller batches"
            )
            yield Unreadable(*self._partition, last, None, None, (), milliseconds * 1000, cause)


def _opened(batch: Any, whole: memoryview, format_version: int, attributes: int) -> tuple[Any, int] | None:
    """Return a batch's records and their size, or None if they are over a bound."""
    if format_version < 2:
        size = legacy_size(whole, format_version) if whole[LEGACY_CODEC_AT] & _CODEC_MASK else len(whole)
        return None if size is None else (batch, size)
    if not attributes & _CODEC_MASK:
        return None if has_too_many_parts(whole) else (batch, len(whole))
    plain = inflated(whole)
    return None if plain is None or has_too_many_parts(plain) else (DefaultRecordBatch(plain), len(plain))
