"""Where a remote agent's opening stands in the log, and what the agent has been told during it.

Any copy of the gateway may serve the next request, so all of this is read from the opening's records. A copy caches it
between requests only to save reading the run again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from safepoint.core.engine.opening import erased
from safepoint.core.engine.writer_state import WriterState
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.records import Header, Kind, Outcome, Record, Remote
from safepoint.core.log.usage import ModelUsage
from safepoint.core.log.view import chain_of
from safepoint.core.ports import EVERYTHING, LATEST, Backend, Topic
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.sdk.host import Reader, lease_lost

# The events that only the gateway writes.
RELEASED = "run_released"
EFFECT_REPORTED = "effect_reported"  # The agent was sent an effect's recorded outcome.
EFFECT_OUTLIVED_CALLER = "effect_outlived_caller"  # The code that asked for the effect will not get this outcome.
HANDOFF_REPEATED = "handoff_repeated"  # The agent asked after a handoff, perhaps with another summary.

_CACHED_BYTES_MAX = 64 * 1024 * 1024
_CACHED_SECONDS = 600
_OVERHEAD_BYTES = 8 * 1024
# Up to this many records of the partition, reading on is cheaper than loading the run from Postgres.
_NEAR_RECORDS = 500


@dataclass(frozen=True, slots=True)
class Submission:
    """One numbered request, and the agent's work that it asks to have saved."""

    seq: int
    digest: str
    usage: Sequence[ModelUsage] = ()
    state: dict[str, Any] | None = None
    steps: Sequence[str] = ()
    acks: Sequence[Ack] = ()

    @property
    def saves_work(self) -> bool:
        """Whether the agent is between steps, so that this request has all that it made of its effects."""
        return self.state is not None or bool(self.steps)


@dataclass(slots=True)
class RemoteSession:
    ticket: Ticket
    stored: WriterState
    last: Header | None = None  # Of the last record on the chain.
    # The effects whose outcomes the agent has, each with the number of the request that gave or reported it.
    outcomes_told: dict[str, int] = field(default_factory=dict)
    summaries: dict[str, str] = field(default_factory=dict)  # A hash of each repeated handoff's last summary.

    @property
    def is_released(self) -> bool:
        return self.last is not None and self.last.kind is Kind.FENCE and self.last.event == RELEASED

    def apply(self, record: Record) -> None:
        """Apply the chain's next record. Raise `LeaseLost` if it is another opening's."""
        header, name = record.header, record.header.name or ""
        if header.remote is None or header.remote.opening != self.ticket.opening:
            raise lease_lost(self.ticket.ref)
        self.last = header
        if header.kind is Kind.RESULT:
            if header.outcome is not Outcome.NOT_APPLIED and header.event != EFFECT_OUTLIVED_CALLER:
                self.outcomes_told.setdefault(name, header.remote.seq)
        elif header.kind is Kind.FENCE and header.event == EFFECT_REPORTED:
            self.outcomes_told.setdefault(name, header.remote.seq)
        elif header.kind is Kind.FENCE and header.event == HANDOFF_REPEATED:
            self.summaries[name] = (header.attributes or {})["summary"]

    def is_retry(self, request: Submission) -> bool:
        """Whether this request wrote the last record. Raise `out_of_order` if it cannot follow that record."""
        last = (self.last and self.last.remote) or Remote(opening=self.ticket.opening)
        if request.seq < last.seq:
            why = f"Request {last.seq} of this lease is already in, so request {request.seq} wrote nothing now."
        elif request.seq == last.seq and request.digest != last.request:
            why = f"The number {request.seq} was used by another request of this lease, so this one wrote nothing."
        else:
            return request.seq == last.seq
        raise Refused(409, "out_of_order", f"{why} Send a lease's requests one at a time, each with a higher `seq`.")

    def may_lack_something(self) -> bool:
        """Whether records earlier than those applied could add anything that a later request depends on."""
        journal = self.stored.view.journal
        unknown = journal.unseen_effects.keys() - self.outcomes_told.keys()
        return bool(journal.unpassed_handoffs) or any(journal.effects[name].outcome for name in unknown)


class RemoteSessions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cache: TTLCache[str, RemoteSession] = TTLCache(_CACHED_BYTES_MAX, _CACHED_SECONDS, getsizeof=_size)

    def cache(self, session: RemoteSession) -> None:
        """Cache the session for the next request. It must have no unconfirmed records."""
        if _size(session) <= _CACHED_BYTES_MAX:
            self._cache[session.ticket.opening] = session

    async def take(self, ticket: Ticket) -> RemoteSession:
        """Return the session as of now, for one request's own use. Raise `LeaseLost` if another writer has the run."""
        log, ref = self._backend.log, ticket.ref
        reader = Reader(self._backend, ref)
        partition = await log.partition_of(Topic.CHECKPOINTS, ref.key.encode())
        end = (await log.ends(Topic.CHECKPOINTS, [partition]))[partition]
        session = self._cache.pop(ticket.opening, None)
        if session is None:
            if ticket.root_offset is None:
                return await self._load(ticket, await reader.read(LATEST))
            # Nothing precedes the root of a generated id, so such a run needs no Postgres.
            session = RemoteSession(ticket, WriterState.unwritten(ticket.root_offset))
        cursor = session.stored.cursor
        if end - cursor.offset > _NEAR_RECORDS:
            stored = await reader.stored(LATEST)
            if isinstance(stored, ReadCursor) and stored.offset > cursor.offset:
                await reader.tail(stored, end - 1)
                return await self._load(ticket, stored)
        if cursor.offset < end:
            await reader.tail(cursor, end - 1)
            _refuse_if_erased(ticket, cursor)
            for record in session.stored.catch_up():
                session.apply(record)
        return session

    async def _load(self, ticket: Ticket, cursor: ReadCursor) -> RemoteSession:
        """Fold a cursor that starts at the last snapshot. Read the whole run only if earlier records may matter."""
        session, has_whole_opening = _session_at(ticket, cursor)
        if not has_whole_opening and session.may_lack_something():
            session, _ = _session_at(ticket, await Reader(self._backend, ticket.ref).read(EVERYTHING))
        return session


def _session_at(ticket: Ticket, cursor: ReadCursor) -> tuple[RemoteSession, bool]:
    """Return the session that `cursor` gives, and whether `cursor` has the opening from its first record."""
    _refuse_if_erased(ticket, cursor)
    chain = chain_of(cursor.entries)
    own = [record for record in chain if record.header.remote and record.header.remote.opening == ticket.opening]
    if not own or own[-1] is not chain[-1]:
        raise lease_lost(ticket.ref)
    session = RemoteSession(ticket, WriterState.at(cursor))
    for record in own:
        session.apply(record)
    cursor.clear()
    return session, own[0].header.kind is Kind.FENCE


def _refuse_if_erased(ticket: Ticket, cursor: ReadCursor) -> None:
    if cursor.head.after != ticket.after:
        raise erased(ticket.ref, cursor.head)


def _size(session: RemoteSession) -> int:
    view = session.stored.view
    return _OVERHEAD_BYTES + view.snapshot_bytes + view.patch_bytes + session.stored.recalled.size
