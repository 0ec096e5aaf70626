"""Decompresses a batch within a bound. Kafka limits only its compressed size, which may be 30,000 times less."""

import mmap
import struct
import threading
from typing import Any

import cramjam
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.util import decode_varint_py as decode_varint  # The compiled one checks no bounds.

# Well above the largest batch that safepoint writes. Every reader must have the same, to agree on what counts.
BATCH_BYTES_MAX = 32 * 1024 * 1024
# Records and headers together. A header may be two bytes in a batch, and is a hundred as objects.
BATCH_PARTS_MAX = 250_000

LEGACY_CODEC_AT = 17  # In formats 0 and 1.
CODEC_AT = 22  # The low byte of a batch's attributes.
_HEADER_BYTES = 61
_PART_BYTES_MIN = 2
_USUAL_BYTES = 2 * 1024 * 1024
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\x00", 16


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, _USUAL_BYTES, mmap.MAP_PRIVATE)


_scratch = _Scratch()


def _snappy_into(compressed: memoryview, output: memoryview) -> int:
    """Decompress one raw block, or the series of blocks that Java's client writes."""
    if compressed[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return cramjam.snappy.decompress_raw_into(compressed, output)
    at, size = _XERIAL_HEADER_BYTES, 0
    while at < len(compressed):
        end = at + 4 + struct.unpack_from(">I", compressed, at)[0]
        size += cramjam.snappy.decompress_raw_into(compressed[at + 4 : end], output[size:])
        at = end
    return size


_DECOMPRESS_INTO: dict[int, Any] = {
    DefaultRecordBatch.CODEC_GZIP: cramjam.gzip.decompress_into,
    DefaultRecordBatch.CODEC_SNAPPY: _snappy_into,
    DefaultRecordBatch.CODEC_LZ4: cramjam.lz4.decompress_into,
    DefaultRecordBatch.CODEC_ZSTD: cramjam.zstd.decompress_into,
}


def inflated(batch: memoryview) -> bytes | None:
    """Return the same batch without compression, or None if it is over the bound or cannot be decompressed."""
    # Only the pages of a mapping that are written to take memory.
    return _inflated_in(batch, _scratch.memory) or _inflated_in(batch, mmap.mmap(-1, BATCH_BYTES_MAX, mmap.MAP_PRIVATE))


def _inflated_in(batch: memoryview, memory: mmap.mmap) -> bytes | None:
    codec = batch[CODEC_AT] & DefaultRecordBatch.CODEC_MASK
    try:
        size = _DECOMPRESS_INTO[codec](batch[_HEADER_BYTES:], memoryview(memory)[_HEADER_BYTES:])
    except (cramjam.DecompressionError, struct.error, KeyError):
        return None
    memory[:_HEADER_BYTES] = batch[:_HEADER_BYTES]
    memory[CODEC_AT] ^= codec
    return memory[: _HEADER_BYTES + size]


def legacy_size(batch: memoryview, format_version: int) -> int | None:
    """Return a compressed batch's size once decompressed, or None if it is over the bound or cannot be decompressed."""
    codec, key_at = batch[LEGACY_CODEC_AT] & DefaultRecordBatch.CODEC_MASK, LEGACY_CODEC_AT + 1 + 8 * format_version
    # aiokafka reads neither zstd in these formats, nor format 0's faulty variant of LZ4.
    if codec == DefaultRecordBatch.CODEC_ZSTD or (codec == DefaultRecordBatch.CODEC_LZ4 and not format_version):
        return None
    try:
        value = batch[key_at + 8 + max(0, struct.unpack_from(">i", batch, key_at)[0]) :]
        return int(_DECOMPRESS_INTO[codec](value, memoryview(mmap.mmap(-1, BATCH_BYTES_MAX, mmap.MAP_PRIVATE))))
    except (cramjam.DecompressionError, struct.error, KeyError):
        return None


def has_too_many_parts(plain: bytes | memoryview) -> bool:
    """Count the records and headers of a batch without compression, and make no objects of them."""
    if len(plain) <= _PART_BYTES_MIN * BATCH_PARTS_MAX:
        return False
    data: Any = plain
    at, parts = _HEADER_BYTES, 0
    try:
        while at < len(data) and parts <= BATCH_PARTS_MAX:
            size, start = decode_varint(data, at)
            at = decode_varint(data, decode_varint(data, start + 1)[1])[1]  # Past its attributes, time and offset.
            for _ in ("key", "value"):
                length, at = decode_varint(data, at)
                at += max(0, length)
            parts += 1 + max(0, decode_varint(data, at)[0])
            at = start + max(0, size)
    except (IndexError, ValueError):
        return True
    return parts > BATCH_PARTS_MAX
