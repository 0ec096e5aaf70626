"""Where an opening stands in the log. A copy remembers it between requests only to save reading the run again."""

from dataclasses import dataclass, field
from typing import Self

from cachetools import TTLCache

from safepoint.core.codec import content_of
from safepoint.core.errors import LeaseLost
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, LATEST, Backend, Topic
from safepoint.core.records import ANSWERS, Header, Kind, Remote
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import thaw
from safepoint.gateway.remote.recall import Recall
from safepoint.gateway.remote.ticket import Ticket
from safepoint.sdk.chain.position import Position
from safepoint.sdk.chain.reader import Reader, Reading
from safepoint.sdk.chain.refusals import erased

RELEASED = "run_released"

_REMEMBERED_BYTES_MAX = 64 * 1024 * 1024
_REMEMBERED_SECONDS = 600
_OVERHEAD_BYTES = 8 * 1024
# Up to this many records of the partition, reading on is cheaper than loading the run from Postgres.
_NEAR_RECORDS = 500


def lease_lost(ref: RunRef) -> LeaseLost:
    return LeaseLost(f"Run {ref.id!r} has moved to another writer. Stop here, or open it again.")


@dataclass(slots=True)
class Standing:
    position: Position
    # Of the last record on the chain.
    remote: Remote
    kind: Kind = Kind.FENCE
    name: str = ""
    released: bool = False
    recall: Recall = field(default_factory=Recall)

    @classmethod
    def of(cls, ticket: Ticket, position: Position) -> Self:
        return cls(position, Remote(opening=ticket.opening))

    def note(self, ref: RunRef, header: Header) -> None:
        if header.remote is None or header.remote.opening != self.remote.opening:
            raise lease_lost(ref)
        self.remote, self.kind, self.name = header.remote, header.kind, header.name or ""
        self.released = header.kind is Kind.FENCE and header.event == RELEASED
        self.recall.apply(header, header.remote.seq)


class Standings:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._remembered: TTLCache[str, Standing] = TTLCache(
            _REMEMBERED_BYTES_MAX, _REMEMBERED_SECONDS, getsizeof=_size
        )

    def remember(self, standing: Standing) -> None:
        """Only one that holds nothing but accepted records."""
        if _size(standing) <= _REMEMBERED_BYTES_MAX:
            self._remembered[standing.remote.opening] = standing

    def remember_root(self, ticket: Ticket) -> None:
        self.remember(_before_root(ticket))

    async def take(self, ticket: Ticket) -> Standing:
        """As of now, for one request's own use. Raises `LeaseLost` if the run has passed to another writer."""
        log, ref = self._backend.log, ticket.ref
        reader = Reader(self._backend, ref)
        partition = await log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
        end = (await log.ends(Topic.CHECKPOINTS, [partition]))[partition]
        standing = self._remembered.pop(ticket.opening, None)
        if standing is None and ticket.root_offset is None:
            return await self._folded(ticket, await reader.read(LATEST))
        standing = standing or _before_root(ticket)
        reading = standing.position.reading
        if end - reading.offset > _NEAR_RECORDS:
            stored = await reader.stored(LATEST)
            if isinstance(stored, Reading) and stored.offset > reading.offset:
                await reader.tail(stored, end - 1)
                return await self._folded(ticket, stored)
        if reading.offset < end:
            await reader.tail(reading, end - 1)
            _refuse_if_erased(ticket, reading)
            self._catch_up(ref, standing)
        return standing

    async def _folded(self, ticket: Ticket, reading: Reading) -> Standing:
        """`reading` starts at the last snapshot. The whole run is read only if the opening's earlier records matter."""
        standing, has_whole_opening = _standing_after(ticket, reading)
        if not has_whole_opening and standing.recall.may_lack_something(standing.position.view.journal):
            standing, _ = _standing_after(ticket, await Reader(self._backend, ticket.ref).read(EVERYTHING))
        return standing

    def _catch_up(self, ref: RunRef, standing: Standing) -> None:
        """Apply what other copies wrote. Not a snapshot's journal: it may lack answers that this one has heard."""
        position = standing.position
        view, reading = position.view, position.reading
        entries, reading.entries, reading.rejected = reading.entries, [], []
        chain = [entry.record for entry in entries if entry.record.header.kind not in ANSWERS]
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
        view.hear(entries)


def _standing_after(ticket: Ticket, reading: Reading) -> tuple[Standing, bool]:
    """Return the standing that `reading` gives, and whether `reading` holds the opening from its first record."""
    _refuse_if_erased(ticket, reading)
    chain = [entry.record.header for entry in reading.entries if not entry.answer]
    own = [header for header in chain if header.remote and header.remote.opening == ticket.opening]
    if not own or own[-1] is not chain[-1]:
        raise lease_lost(ticket.ref)
    standing = Standing.of(ticket, Position.after(reading))
    for header in own:
        standing.note(ticket.ref, header)
    reading.entries, reading.rejected = [], []
    return standing, own[0].kind is Kind.FENCE


def _refuse_if_erased(ticket: Ticket, reading: Reading) -> None:
    if reading.head.after != ticket.after:
        raise erased(ticket.ref, reading.head)


def _before_root(ticket: Ticket) -> Standing:
    """Nothing precedes the root of a made-up id, so such a run needs no Postgres."""
    position = Position.unwritten()
    position.reading.offset = ticket.root_offset or 0
    return Standing.of(ticket, position)


def _size(standing: Standing) -> int:
    return _OVERHEAD_BYTES + standing.position.view.snapshot_bytes + standing.position.view.patch_bytes
