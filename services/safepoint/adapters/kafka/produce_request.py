"""The Produce request and its response, in Kafka's wire format.

aiokafka's general encoder makes a hundred calls for each request, which was a seventh of a boundary's processor time.
"""

import struct
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

_ALL_IN_SYNC_REPLICAS = -1
_NO_TRANSACTION = -1
_START = struct.Struct(">hhii")  # The transaction's id, the acks, the timeout in ms, and the number of topics.
_BATCH = struct.Struct(">ii")  # Its partition and its size.
_RESULT = struct.Struct(">ihq16x")  # A partition, its error code, its first offset, and two fields that are not read.
_SHORT, _INT = struct.Struct(">h"), struct.Struct(">i")


class ProduceResponse(NamedTuple):
    results: dict[tuple[str, int], tuple[int, int]]  # By topic and partition: the error code, and the first offset.
    throttle_time_ms: int


class ProduceRequest:
    """One batch for each of some partitions, with `acks=all`."""

    API_KEY: ClassVar = 0
    API_VERSION: ClassVar = 7  # The first with zstd, from Kafka 2.1.

    def __init__(self, timeout_ms: int, batches: Mapping[str, Mapping[int, bytes | bytearray]]) -> None:
        parts: list[bytes | bytearray] = [_START.pack(_NO_TRANSACTION, _ALL_IN_SYNC_REPLICAS, timeout_ms, len(batches))]
        for topic, partitions in batches.items():
            name = topic.encode()
            parts += _SHORT.pack(len(name)), name, _INT.pack(len(partitions))
            for partition, batch in partitions.items():
                parts += _BATCH.pack(partition, len(batch)), batch
        self.body = b"".join(parts)

    @staticmethod
    def read_response(frame: bytes, at: int) -> ProduceResponse:
        """Read the response whose body starts at `at`."""
        results, (topics,), at = {}, _INT.unpack_from(frame, at), at + _INT.size
        for _ in range(topics):
            start = at + _SHORT.size
            end = start + _SHORT.unpack_from(frame, at)[0]
            topic, (partitions,), at = frame[start:end].decode(), _INT.unpack_from(frame, end), end + _INT.size
            for _ in range(partitions):
                partition, code, offset = _RESULT.unpack_from(frame, at)
                results[topic, partition], at = (code, offset), at + _RESULT.size
        return ProduceResponse(results, _INT.unpack_from(frame, at)[0])
