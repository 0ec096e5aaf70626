"""Decompresses a batch within a bound. Kafka limits only its compressed size, which may be 30,000 times less."""

import mmap
import struct
import threading
from typing import Any

import cramjam
from aiokafka.record.default_records import DefaultRecordBatch

# Well above the largest batch that safepoint writes. Every reader must have the same, to agree on what counts.
BATCH_BYTES_MAX = 32 * 1024 * 1024

CODEC_AT = 22  # The low byte of a batch's attributes.
_HEADER_BYTES = 61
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
