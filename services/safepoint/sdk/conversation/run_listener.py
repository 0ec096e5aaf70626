"""Merges one run's ended turns and its chunks into the utterances of one listener."""

import asyncio
import math
from collections import deque

from safepoint.core.conversation.history import EndedTurn
from safepoint.core.conversation.utterances import Place, Utterance, UtteranceKind
from safepoint.core.errors import Unavailable
from safepoint.core.state.values import Json, thaw
from safepoint.sdk.conversation.chunks import Chunk, ChunkReader
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.owners import Owners

# A turn's end may overtake its last chunks. Its reply waits this long for them, in case they were lost.
_LATE_CHUNKS_SECONDS = 2


class RunListener:
    """Listens to one run from `place`. A turn that had ended by the time `began` gives its reply, and no chunks."""

    def __init__(self, owners: Owners, follower: Follower, place: Place, began: int, woken: asyncio.Event) -> None:
        self._follower, self._place, self._began, self._woken = follower, place, began, woken
        self._loop = owners.connection.loop
        self._reader = ChunkReader(owners.connection.backend, follower.ref)
        self._chunks: deque[Chunk] = deque()  # At most a page.
        self._may_have_chunks, self._redis_is_down = True, False
        self._attempt_with_gap = 0
        self._turn_read_for = 0  # The latest turn whose chunks have caused a read of the log.
        self._turns_at_first_read: int | None = None
        self._turns_known, self._chunks_due_at = 0, 0.0
        self.reply_at = math.inf  # If a reply is waiting for its chunks: when it stops.
        self.is_finished = False

    @property
    def needs_polling(self) -> bool:
        """Whether a turn is under way, or hints cannot arrive."""
        return bool(self._place.chunks or self._redis_is_down or self._follower.history.unanswered)

    @property
    def is_behind_its_chunks(self) -> bool:
        """Whether a later turn's chunk shows that the log has news."""
        known = max(len(self._follower.history.turns) + 1, self._turn_read_for)
        return bool(self._chunks) and self._chunks[0].turn > known

    def expect_chunks(self) -> None:
        self._may_have_chunks = True
        self._woken.set()

    async def read_log(self) -> None:
        self._may_have_chunks = True
        self._turn_read_for = self._chunks[0].turn if self._chunks else self._turn_read_for
        await self._follower.follow()
        if self._turns_at_first_read is None:
            self._turns_at_first_read = len(self._follower.history.turns)

    async def next(self) -> Utterance | None:
        """Return the next utterance, or None if there is none yet."""
        self.reply_at = math.inf
        while self._turns_at_first_read is not None:
            history, place = self._follower.history, self._place
            if len(history.turns) > self._turns_known:
                self._turns_known, self._chunks_due_at = len(history.turns), self._loop.time() + _LATE_CHUNKS_SECONDS
                self._may_have_chunks = True
            ended = history.turns[place.turns] if place.turns < len(history.turns) else None
            if ended is None and history.is_over:
                self.is_finished = True
                return self._discard_chunks(Place(place.run + 1))
            attempt = ended.attempt if ended else max(history.attempt, place.attempt)
            if attempt != place.attempt:
                found = self._discard_chunks(Place(place.run, place.turns, attempt))
            elif ended and not self._lacks_chunks(ended):
                found = self._pass(ended)
            elif self._chunks and self._chunks[0].turn <= place.turns + 1:
                found = self._take_chunk(ended)
            elif not self._chunks and self._may_have_chunks:
                await self._read_chunks()
                continue
            elif ended and (self._chunks or self._redis_is_down or self._loop.time() >= self._chunks_due_at):
                found = self._pass(ended)
            else:
                self.reply_at = self._chunks_due_at if ended else math.inf
                return None
            if found is not None:
                return found
        return None

    def _lacks_chunks(self, ended: EndedTurn) -> bool:
        """Whether the turn has chunks that must come before its reply."""
        # The log's order is asked as well as the time, as the clock of the turn's process may be behind.
        is_old = self._place.turns < (self._turns_at_first_read or 0) and ended.at < self._began
        is_whole = ended.status == "answered" and ended.attempt != self._attempt_with_gap
        return is_whole and not is_old and self._place.chunks < ended.chunks

    async def _read_chunks(self) -> None:
        self._may_have_chunks = False
        try:
            page = await self._reader.read()
        except Unavailable:
            self._redis_is_down = True
            return
        self._redis_is_down = False
        if page is not None:
            self._chunks.extend(page)
            self._may_have_chunks = True

    def _take_chunk(self, ended: EndedTurn | None) -> Utterance | None:
        chunk, place = self._chunks[0], self._place
        is_of_this_turn = chunk.turn == place.turns + 1
        if is_of_this_turn and chunk.attempt > place.attempt and ended is None:
            return self._discard_chunks(Place(place.run, place.turns, chunk.attempt))
        self._chunks.popleft()
        if not is_of_this_turn or chunk.attempt != place.attempt or chunk.number < place.chunks:
            return None
        if chunk.number > place.chunks or chunk.attempt == self._attempt_with_gap:
            self._attempt_with_gap = chunk.attempt
            return None
        return self._move(Place(place.run, place.turns, place.attempt, place.chunks + 1), "chunk", chunk.value)

    def _pass(self, ended: EndedTurn) -> Utterance | None:
        after = Place(self._place.run, self._place.turns + 1)
        return self._discard_chunks(after) if ended.reply is None else self._move(after, "reply", thaw(ended.reply))

    def _discard_chunks(self, place: Place) -> Utterance | None:
        """Move to `place`. Return a restart if chunks were given, as no reply will stand behind them."""
        if self._place.chunks:
            return self._move(place, "restart", None)
        self._place = place
        return None

    def _move(self, place: Place, kind: UtteranceKind, value: Json) -> Utterance:
        self._place = place
        return Utterance(kind, value, place.as_cursor(self._follower.conversation))
