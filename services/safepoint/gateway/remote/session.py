"""Where an opening stands in the log. A copy remembers it between requests only to save reading the run again."""

from dataclasses import dataclass, field
from typing import Self

from cachetools import TTLCache

from safepoint.core.errors import LeaseLost
from safepoint.core.log.codec import content_of
from safepoint.core.log.records import EXTERNAL_KINDS, Header, Kind, Remote
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, LATEST, Backend, Topic
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import thaw
from safepoint.gateway.remote.recall import Recall
from safepoint.gateway.remote.ticket import Ticket
from safepoint.sdk.chain.reader import ReadCursor, Reader
from safepoint.sdk.chain.refusals import erased
from safepoint.sdk.chain.writer_state import WriterState

RELEASED = "run_released"

_REMEMBERED_BYTES_MAX = 64 * 1024 * 1024
_REMEMBERED_SECONDS = 600
_OVERHEAD_BYTES = 8 * 1024
# Up to this many records of the partition, reading on is cheaper than loading the run from Postgres.
_NEAR_RECORDS = 500


def lease_lost(ref: RunRef) -> LeaseLost:
    return LeaseLost(f"Run {ref.id!r} has moved to another writer. Stop here, or open it again.")


@dataclass(slots=True)
class RemoteSession:
    position: WriterState
    # Of the last record on the chain.
    remote: Remote
    kind: Kind = Kind.FENCE
    name: str = ""
    released: bool = False
    recall: Recall = field(default_factory=Recall)

    @classmethod
    def of(cls, ticket: Ticket, position: WriterState) -> Self:
        return cls(position, Remote(opening=ticket.opening))

    def note(self, ref: RunRef, header: Header) -> None:
        if header.remote is None or header.remote.opening != self.remote.opening:
            raise lease_lost(ref)
        self.remote, self.kind, self.name = header.remote, header.kind, header.name or ""
        self.released = header.kind is Kind.FENCE and header.event == RELEASED
        self.recall.apply(header, header.remote.seq)


class RemoteSessions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._remembered: TTLCache[str, RemoteSession] = TTLCache(
            _REMEMBERED_BYTES_MAX, _REMEMBERED_SECONDS, getsizeof=_size
        )

    def remember(self, standing: RemoteSession) -> None:
        """Only one that holds nothing but accepted records."""
        if _size(standing) <= _REMEMBERED_BYTES_MAX:
            self._remembered[standing.remote.opening] = standing

    def remember_root(self, ticket: Ticket) -> None:
        self.remember(_before_root(ticket))

    async def take(self, ticket: Ticket) -> RemoteSession:
        """As of now, for one request's own use. Raises `LeaseLost` if the run has passed to another writer."""
        log, ref = self._backend.log, ticket.ref
        reader = Reader(self._backend, ref)
        partition = await log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
        end = (await log.ends(Topic.CHECKPOINTS, [partition]))[partition]
        standing = self._remembered.pop(ticket.opening, None)
        if standing is None and ticket.root_offset is None:
            return await self._folded(ticket, await reader.read(LATEST))
        standing = standing or _before_root(ticket)
        cursor = standing.position.cursor
        if end - cursor.offset > _NEAR_RECORDS:
            stored = await reader.stored(LATEST)
            if isinstance(stored, ReadCursor) and stored.offset > cursor.offset:
                await reader.tail(stored, end - 1)
                return await self._folded(ticket, stored)
        if cursor.offset < end:
            await reader.tail(cursor, end - 1)
            _refuse_if_erased(ticket, cursor)
            self._catch_up(ref, standing)
        return standing

    async def _folded(self, ticket: Ticket, cursor: ReadCursor) -> RemoteSession:
        """`cursor` starts at the last snapshot. The whole run is read only if the opening's earlier records matter."""
        standing, has_whole_opening = _standing_after(ticket, cursor)
        if not has_whole_opening and standing.recall.may_lack_something(standing.position.view.journal):
            standing, _ = _standing_after(ticket, await Reader(self._backend, ticket.ref).read(EVERYTHING))
        return standing

    def _catch_up(self, ref: RunRef, standing: RemoteSession) -> None:
        """Apply what other copies wrote. Not a snapshot's journal: it may lack answers that this one has heard."""
        position = standing.position
        view, cursor = position.view, position.cursor
        entries, cursor.entries, cursor.rejected = cursor.entries, [], []
        chain = [entry.record for entry in entries if entry.record.header.kind not in EXTERNAL_KINDS]
        if chain:
            view.state = thaw(view.state)
        for record in chain:
            standing.note(ref, record.header)
            content = content_of(record)
            if content.snapshot is not None:
                view.state = content.snapshot.state
            elif content.patch:
                view.state = apply_patch(view.state, content.patch)
            view.note(record, content)
            position.extend(record)
        view.apply_external(entries)


def _standing_after(ticket: Ticket, cursor: ReadCursor) -> tuple[RemoteSession, bool]:
    """Return the standing that `cursor` gives, and whether `cursor` holds the opening from its first record."""
    _refuse_if_erased(ticket, cursor)
    chain = [entry.record.header for entry in cursor.entries if not entry.answer]
    own = [header for header in chain if header.remote and header.remote.opening == ticket.opening]
    if not own or own[-1] is not chain[-1]:
        raise lease_lost(ticket.ref)
    standing = RemoteSession.of(ticket, WriterState.after(cursor))
    for header in own:
        standing.note(ticket.ref, header)
    cursor.entries, cursor.rejected = [], []
    return standing, own[0].kind is Kind.FENCE


def _refuse_if_erased(ticket: Ticket, cursor: ReadCursor) -> None:
    if cursor.head.after != ticket.after:
        raise erased(ticket.ref, cursor.head)


def _before_root(ticket: Ticket) -> RemoteSession:
    """Nothing precedes the root of a made-up id, so such a run needs no Postgres."""
    position = WriterState.unwritten()
    position.cursor.offset = ticket.root_offset or 0
    return RemoteSession.of(ticket, position)


def _size(standing: RemoteSession) -> int:
    return _OVERHEAD_BYTES + standing.position.view.snapshot_bytes + standing.position.view.patch_bytes
