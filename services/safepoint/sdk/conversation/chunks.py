"""Carries the chunks that a turn emits to the conversation's listeners, through Redis. They may be lost."""

import asyncio
import contextlib
import threading
from collections import deque
from typing import NamedTuple

import orjson

from safepoint.common.tasks import Protected
from safepoint.core.errors import SafepointError
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend
from safepoint.core.state.values import Json
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.follower import Follower

# One attempt's chunks, as JSON. This is as large as a reply can be, and it bounds the chunks that wait to be sent.
_ATTEMPT_BYTES_MAX = 8 * 1024 * 1024
# Batches share a connection with leases, which must not wait long behind one.
_BATCH_BYTES_MAX = 64 * 1024


class Chunk(NamedTuple):
    turn: int
    attempt: int  # The depth of the record that started it. That is higher for each later attempt in a run.
    number: int  # From 0 in each attempt.
    value: Json


class ChunkSender:
    """One attempt's chunks. After one is lost it sends no more, as listeners stop at a gap."""

    def __init__(self, connection: Connection, follower: Follower, turn: int, attempt: int) -> None:
        self._connection, self._ref, self._turn, self._attempt = connection, follower.ref, turn, attempt
        self._thread = threading.get_ident()
        self._texts: list[str] = []
        self._waiting: deque[bytes] = deque()
        self._sent = self._size = 0
        self._has_stopped = False
        self._sending: Protected[None] | None = None
        self.count = 0  # Of the chunks that are sent or on their way.

    @property
    def text(self) -> str:
        """The text of the chunks so far."""
        return "".join(self._texts)

    def add(self, chunk: Json) -> None:
        """Queue a chunk, without waiting. A synchronous function that a turn calls does so from another thread."""
        if threading.get_ident() != self._thread:
            self._connection.loop.call_soon_threadsafe(self.add, chunk)
            return
        if isinstance(chunk, str):
            self._texts.append(chunk)
        encoded = orjson.dumps(chunk)
        self._size += len(encoded)
        if not self._has_stopped and self._size <= _ATTEMPT_BYTES_MAX:
            self._waiting.append(encoded)
            self.count += 1
            self._sending = self._sending or self._connection.background.protect(self._send_all())

    async def drain(self) -> None:
        """Return once every chunk so far has been sent or given up."""
        if self._sending is not None:
            await asyncio.wait([self._sending.task])

    async def _send_all(self) -> None:
        backend = self._connection.backend
        try:
            with contextlib.suppress(SafepointError):
                await backend.require_key()
                while batch := self._next_batch():
                    tags = self._turn, self._attempt, self._sent
                    content = b'{"turn":%d,"attempt":%d,"first":%d,"values":[%b]}' % (*tags, b",".join(batch))
                    if not await backend.hot.add_chunks(
                        self._ref.key, backend.keys.encrypt(content, *_owner(self._ref))
                    ):
                        break
                    self._sent += len(batch)
        finally:
            self._sending = None
            if self._sent < self.count:
                self._has_stopped, self.count = True, self._sent
                self._waiting.clear()

    def _next_batch(self) -> list[bytes]:
        batch, size = [], 0
        while self._waiting and size < _BATCH_BYTES_MAX:
            batch.append(self._waiting.popleft())
            size += len(batch[-1])
        return batch


class ChunkReader:
    """Reads a run's chunks in the order in which Redis took them. One may come twice."""

    def __init__(self, backend: Backend, ref: RunRef) -> None:
        self._backend, self._ref = backend, ref
        self._after: str | None = None

    async def read(self) -> list[Chunk] | None:
        """Return the next page of chunks, or None if there is none. A batch that cannot be decrypted is left out."""
        if not (batches := await self._backend.hot.chunks(self._ref.key, self._after)):
            return None
        self._after, found = batches[-1][0], []
        for _, stored in batches:
            with contextlib.suppress(SafepointError):
                batch = orjson.loads(self._backend.keys.decrypt(stored, *_owner(self._ref)))
                numbered = enumerate(batch["values"], batch["first"])
                found += [Chunk(batch["turn"], batch["attempt"], *each) for each in numbered]
        return found


def _owner(ref: RunRef) -> tuple[str, ...]:
    return "chunks", ref.tenant, ref.id
