"""Keeps one run's `History` up to date with the log. Senders, listeners and the run's owner in a process share it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from typing import Protocol

from safepoint.core.conversation.history import EndedTurn, History
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.engine.turns import OnCall
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Entry, Scope, Topic
from safepoint.sdk.chain.reader import Reader, append_records
from safepoint.sdk.connection import Connection

# A long history is folded in slices of this many records, so that other calls are not held up.
_RECORDS_BETWEEN_PAUSES = 200
_OWN_RECORDS_MAX = 64  # That wait to be folded. Later ones are fetched.


class AttachedCall(Protocol):
    """A live call in this process, as the run's owner sees it. The owner keeps the lease until the call has gone."""

    def on_read(self) -> None:
        """Take in what the follower has read."""

    def needs(self) -> OnCall: ...

    def hang_up(self) -> None: ...


class Follower:
    def __init__(self, connection: Connection, conversation: ConversationRef, number: int) -> None:
        self.conversation, self.number, self.ref = conversation, number, conversation.run(number)
        self.history = History()
        # Held to add a message or to open the run, so that this process does not race with itself.
        self.writing = asyncio.Lock()
        # Turns that this process has ended and confirmed, by message, until `history` has read them.
        self.ended_here: dict[str, EndedTurn] = {}
        self.call: AttachedCall | None = None
        self._connection, self._backend = connection, connection.backend
        self._reader = Reader(connection.backend, self.ref)
        self._cursor: ReadCursor | None = None
        self._reading = asyncio.Lock()
        self._reads_started = self._last_finished_read = 0
        # What a writer opens the run from: the chain since its last snapshot, and every external record.
        self._chain: list[Entry] = []
        self._external: list[Entry] = []
        self._any_message: Record | None = None
        # Records that this process has appended at consecutive offsets from `_own_from`, and need not fetch.
        self._own: list[Record] = []
        self._own_from = -1
        self._is_quiet = False  # Nothing else was written to the partition before the last append.

    @property
    def is_loaded(self) -> bool:
        return self._last_finished_read > 0

    @property
    def offset(self) -> int:
        """The next offset to read."""
        return self._cursor.offset if self._cursor else -1

    def turn_of(self, message_id: str) -> EndedTurn | None:
        message = self.history.by_id.get(message_id)
        return (message and message.turn) or self.ended_here.get(message_id)

    async def follow(self, through: int | None = None) -> None:
        """Read to the log's end, and at least past the offset `through`. Callers that wait together share a read."""
        asked_after = self._reads_started
        async with self._reading:
            is_read = self._last_finished_read > asked_after and (through is None or self.offset > through)
            if is_read and not (self._cursor and self._cursor.entries):
                return
            this_read = self._reads_started = self._reads_started + 1
            if self._cursor is None:
                self._cursor = await self._load()
            else:
                self._fold_own(self._cursor)
                await self._reader.follow(self._cursor, through, whole=True)
            await self._apply(self._cursor)
            self._last_finished_read = this_read

    async def append(self, *records: Record, catch_up: bool = False) -> int:
        """Append records, and read until they are folded. Return the last one's offset.

        `catch_up` does what reading it can while Kafka takes the records. If nothing else was written meanwhile,
        that is the only read, and costs no time.
        """
        reading = self._connection.background.protect(self._catch_up()) if catch_up else None
        was_read_to = self._end_of_own()
        offset = await self.send(records)
        self._is_quiet = offset + 1 == was_read_to + len(records)
        if reading is not None:
            await reading.result()
        async with self._reading:
            if cursor := self._cursor:
                self._fold_own(cursor)
                if cursor.offset == offset and len(records) == 1:
                    cursor.fold_next(records)
                await self._apply(cursor)
        if self.offset <= offset:
            await self.follow(offset)
        return offset

    async def send(self, records: Sequence[Record]) -> int:
        """Append records, and return the last one's offset. If they follow all that is known, they are not fetched."""
        start = self._end_of_own()
        offset = await append_records(self._backend, self.ref, records)
        if start >= 0 and offset + 1 == start + len(records) and len(self._own) < _OWN_RECORDS_MAX:
            if not self._own or start != self._own_from + len(self._own):
                self._own, self._own_from = [], start
            self._own += records
        return offset

    def _end_of_own(self) -> int:
        """Return the offset after the last record that this process has read, or has appended right after those."""
        return max(self.offset, self._own_from + len(self._own))

    def _fold_own(self, cursor: ReadCursor) -> None:
        if cursor.offset >= self._own_from:
            cursor.fold_next(self._own[cursor.offset - self._own_from :])
        self._own, self._own_from = [], -1

    async def _catch_up(self) -> None:
        if not self._is_quiet or self._cursor is None:
            return await self.follow()
        await asyncio.sleep(0)  # So that the append goes out first.
        async with self._reading:
            self._fold_own(self._cursor)
            return await self._apply(self._cursor)

    async def prepare_next_run(self) -> None:
        """Tell Redis an offset that no record of the conversation's next run precedes, for when Postgres is down.

        That run begins only after this one's end. So the offset is read first, and counts if this run is then open.
        """
        log, successor = self._backend.log, self.conversation.run(self.number + 1)

        async def end_of(ref: RunRef) -> int:
            partition = await log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
            return (await log.ends(Topic.CHECKPOINTS, [partition]))[partition]

        with contextlib.suppress(Unavailable):
            offset = await end_of(successor)
            await self.follow(await end_of(self.ref) - 1)
            if not self.history.is_over:
                await self._backend.hot.set_position(successor.key, offset)

    async def _load(self) -> ReadCursor:
        cursor = await self._reader.stored(EVERYTHING)
        if isinstance(cursor, ReadCursor):
            await self._reader.tail(cursor)
            return cursor
        # Without Postgres, this offset spares a scan of the whole partition, and shows whether the run exists at all.
        with contextlib.suppress(Unavailable):
            if (first := await self._backend.hot.position(self.ref.key)) is not None:
                await self._reader.tail(cursor := ReadCursor(Head(), first))
                return cursor
        return await self._reader.read(EVERYTHING)

    async def _apply(self, cursor: ReadCursor) -> None:
        if cursor.head.after is not None:  # The run was removed. A conversation never uses its id again.
            self.history, self._chain, self._external, self._any_message = History(), [], [], None
            self.history.head = cursor.head.copy()
            self.ended_here.clear()
            return cursor.clear()
        applied = 0
        try:
            for entry in cursor.entries:
                self.history.apply(entry.record)
                self._keep(entry)
                if (applied := applied + 1) % _RECORDS_BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)
        finally:
            cursor.entries, cursor.rejected = cursor.entries[applied:], []
        if self.history.head.records != cursor.head.records:
            raise BadRecord(
                f"broken_chain: Postgres lacks a record of run {self.ref.id!r}. See docs/operations/recovery.md."
            )
        return None

    def _keep(self, entry: Entry) -> None:
        header = entry.record.header
        if header.kind is Kind.MESSAGE:  # A writer only counts messages, so one empty record stands for them all.
            self._any_message = self._any_message or Record(entry.record.id, header, b"")
            entry = Entry(entry.depth, entry.answer, self._any_message)
        elif header.kind is Kind.TURN and header.subject:
            self.ended_here.pop(header.subject, None)
        if header.snapshot:
            self._chain = []
        (self._external if entry.answer else self._chain).append(entry)

    def copy_to(self, cursor: ReadCursor, *, with_chain: bool = False) -> None:
        """Give a writer's cursor what has been read here and is new to it, without reading the log."""
        head = self.history.head
        if cursor.offset == self.offset and cursor.head == head:
            return
        # While records wait to be applied, the offset is ahead of the history.
        if self._cursor and not self._cursor.entries and self.offset >= cursor.offset:
            chain = [each for each in self._chain if each.depth > cursor.head.depth] if with_chain else []
            cursor.entries = [*cursor.entries, *chain, *self._external[cursor.head.answers :]]
            cursor.head, cursor.offset = head.copy(), self.offset


class SharedReader(Reader):
    """Lets the run's opening and its writer read through the follower, so that each record is fetched once."""

    def __init__(self, connection: Connection, follower: Follower) -> None:
        super().__init__(connection.backend, follower.ref)
        self._follower = follower

    async def read(self, scope: Scope) -> ReadCursor:
        await self.tail(cursor := ReadCursor(Head(), -1))
        return cursor

    def append(self, records: Sequence[Record]) -> Awaitable[int]:
        return self._follower.send(records)

    async def append_and_fold(self, cursor: ReadCursor, records: Sequence[Record]) -> None:
        offset = await self._follower.append(*records)
        self._follower.copy_to(cursor, with_chain=True)
        if cursor.offset <= offset:
            await self.tail(cursor, offset)

    async def tail(self, cursor: ReadCursor, through: int | None = None, scope: Scope | None = None) -> list[str]:
        await self.follow(cursor, through, whole=True)
        return []

    async def follow(self, cursor: ReadCursor, through: int | None, *, whole: bool = False) -> None:
        await self._follower.follow(through)
        if self._follower.offset < cursor.offset:  # A new leader may not yet know all that the last owner had read.
            await self._follower.follow(cursor.offset - 1)
        self._follower.copy_to(cursor, with_chain=whole)
