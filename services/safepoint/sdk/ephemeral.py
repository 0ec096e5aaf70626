"""Ephemeral checkpoints: queued in memory by the call, sent in the background, shed and counted when full."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from safepoint import metrics
from safepoint.common.new_records import new_salt
from safepoint.common.tasks import Background
from safepoint.core.errors import SafepointError, StateTooLarge
from safepoint.core.limits import EPHEMERAL_QUEUE_BYTES_MAX, EPHEMERAL_QUEUE_MAX
from safepoint.core.log.codec import seal_body
from safepoint.core.log.keys import NO_KEYS
from safepoint.core.log.record_types import Ephemeral
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, Topic

_logger = logging.getLogger("safepoint")

_LINGER_SECONDS = 0.02
_RETRY_SECONDS = 0.25
# Sealing blocks the event loop, so a batch is kept to a few milliseconds.
_BATCH_MAX = 200


class EphemeralQueue:
    def __init__(self, backend: Backend) -> None:
        self.shed = 0
        self._backend = backend
        self._queue: deque[tuple[RunRef, Ephemeral, int, int, str | None]] = deque()
        self._on_sent: deque[tuple[int, Callable[[], None]]] = deque()  # By the count of checkpoints sent.
        self._sent = 0
        self._queued_bytes = 0
        self._in_flight = 0
        self._background = Background()
        self._sending = False

    def add(self, ref: RunRef, checkpoint: Ephemeral, size: int = 0, under: str | None = None) -> bool:
        """Queue a checkpoint. Return True if the caller should yield to the event loop, so that a burst can drain."""
        if len(self._queue) >= EPHEMERAL_QUEUE_MAX or self._queued_bytes + size > EPHEMERAL_QUEUE_BYTES_MAX:
            self._shed(1)
            return True
        self._queue.append((ref, checkpoint, self._backend.now(), size, under))
        self._queued_bytes += size
        if not self._sending:
            self._sending = True
            self._background.start(self._send())
        return len(self._queue) > EPHEMERAL_QUEUE_MAX // 2

    def announce(self, ref: RunRef, checkpoint: Ephemeral, on_sent: Callable[[], None]) -> bool:
        """Queue a checkpoint, and call back once Kafka has it. Return False if it was shed."""
        shed = self.shed
        self.add(ref, checkpoint)
        if self.shed == shed:
            self._on_sent.append((self._sent + self._in_flight + len(self._queue), on_sent))
        return self.shed == shed

    async def _send(self) -> None:
        try:
            await asyncio.sleep(_LINGER_SECONDS)
            while self._queue:
                batch = [self._seal_next() for _ in range(min(len(self._queue), _BATCH_MAX))]
                self._in_flight = len(batch)
                sent = await self._send_what_fits(batch)
                self._in_flight = 0
                metrics.EPHEMERAL_SENT.inc(sent)
                if sent < len(batch):
                    self._shed(len(batch) - sent)
                self._count_sent(len(batch))
                if 0 < len(self._queue) < _BATCH_MAX:
                    await asyncio.sleep(_LINGER_SECONDS)
        finally:
            self._sending = False

    async def _send_what_fits(self, batch: list[tuple[bytes, bytes]]) -> int:
        """Send the checkpoints that are within the topic's limit, however long that takes. Return how many."""
        while True:
            try:
                await self._backend.log.append_all(Topic.STEPS, batch)
                return len(batch)
            except StateTooLarge as error:
                batch = [each for each in batch if len(each[1]) <= error.limit]
            except SafepointError:
                await asyncio.sleep(_RETRY_SECONDS)

    def _count_sent(self, count: int) -> None:
        self._sent += count
        while self._on_sent and self._on_sent[0][0] <= self._sent:
            self._on_sent.popleft()[1]()

    def _seal_next(self) -> tuple[bytes, bytes]:
        ref, checkpoint, at, size, under = self._queue.popleft()
        self._queued_bytes -= size
        return ref.key.encode(), seal_body(ref, checkpoint, at, {"salt": new_salt()}, NO_KEYS, {"under": under}).raw

    def _shed(self, count: int) -> None:
        metrics.EPHEMERAL_SHED.inc(count)
        before, self.shed = self.shed, self.shed + count
        if before.bit_length() != self.shed.bit_length():  # Ever more rarely.
            _logger.warning("Kafka is not taking ephemeral checkpoints fast enough: %d shed so far.", self.shed)

    async def close(self) -> None:
        await self._background.close(grace_seconds=self._backend.timeout_seconds)
        if unsent := len(self._queue) + self._in_flight:
            self._shed(unsent)
