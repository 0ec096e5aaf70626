"""Takes up conversations' unattended work: a dead process's turn, a decision, a timer or an idle ending.

Whoever gives a run work sends a hint that names it. Postgres has the runs that are due, for when a hint is lost or only
time has passed. A run that is at rest is not among those until it is due, so idle conversations cost a host nothing.
"""

import asyncio
import contextlib
import logging
import random

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.ids import ConversationRef, run_of_hint
from safepoint.core.errors import SafepointError, Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.conversation.sessions import Sessions

_POLL_SECONDS = 0.25
_PAGE = 500
# A hint may come just before the run's owner lets go, without having read the log again.
_SECOND_TRY_SECONDS = 0.05

_logger = logging.getLogger("safepoint")


class Hosting:
    def __init__(self, sessions: Sessions, concurrency: int) -> None:
        """It takes up no work while the process owns `concurrency` conversations' runs."""
        self._sessions, self._connection, self._concurrency = sessions, sessions.connection, concurrency
        self._taking_up: dict[str, asyncio.Task[None]] = {}
        self._hinted_again: set[str] = set()
        self._connection.backend.hot.listen(self._on_hint)
        self._scanning = self._connection.background.start(self._scan_for_ever())

    @classmethod
    def start(cls, sessions: Sessions, concurrency: int) -> None:
        """Host until the connection closes, unless that has begun already."""
        if not (sessions.is_hosting or sessions.is_closing):
            sessions.is_hosting = True
            cls(sessions, concurrency)

    @property
    def _has_room(self) -> bool:
        # A live call keeps its run for minutes, and is mostly at rest.
        working = sum(each.follower.call is None for each in self._sessions.open.values())
        is_full = working + len(self._taking_up) >= self._concurrency
        return not (is_full or self._sessions.is_closing or self._scanning.done())

    def _on_hint(self, hint: str) -> None:
        with contextlib.suppress(SafepointError):
            if ref := run_of_hint(hint):
                if ref.key in self._taking_up:
                    self._hinted_again.add(ref.key)
                self._sessions.context.copy().run(self._start, ref, is_hinted=True)

    async def _scan_for_ever(self) -> None:
        while True:
            try:
                await self._scan()
            except SafepointError as error:
                if not isinstance(error, Unavailable):
                    _logger.error("Cannot look for conversations: %s", describe_error(error))
            await asyncio.sleep(_POLL_SECONDS)

    async def _scan(self) -> None:
        backend, after, now = self._connection.backend, None, self._connection.backend.now()
        while self._has_room and self._sessions.handlers:
            page = await backend.store.runnable(list(self._sessions.handlers), now, after, _PAGE)
            due = [run.ref for run in page if run.head.conversation and run.ref.key not in self._sessions.open]
            owned = await backend.hot.owned([ref.key for ref in due])
            free = [ref for ref, is_owned in zip(due, owned, strict=True) if not is_owned]
            for ref in random.sample(free, len(free)):  # Not in the order in which every other host reaches for them.
                while self._taking_up and not self._has_room:
                    await asyncio.wait(self._taking_up.values(), return_when=asyncio.FIRST_COMPLETED)
                self._start(ref, is_hinted=False)
            if len(page) < _PAGE:
                return
            after = (page[-1].head.runnable_at or 0, page[-1].ref.key)

    def _start(self, ref: RunRef, *, is_hinted: bool) -> None:
        found = ConversationRef.of_run(ref)
        if found and found[0].name in self._sessions.handlers and ref.key not in self._taking_up and self._has_room:
            self._taking_up[ref.key] = self._connection.background.start(self._take_up(*found, is_hinted=is_hinted))

    async def _take_up(self, conversation: ConversationRef, number: int, *, is_hinted: bool) -> None:
        ref, sessions = conversation.run(number), self._sessions
        try:
            if is_hinted and (session := sessions.open.get(ref.key)):
                # The session may be about to leave, before its own read of the log has ended.
                with contextlib.suppress(SafepointError):
                    await session.follower.follow()
            if is_hinted and await sessions.attend(sessions.directory.follower(conversation, number)):
                return
            await asyncio.sleep(_SECOND_TRY_SECONDS if is_hinted else 0)
            if not await self._is_due(ref):
                return
            await sessions.attend(sessions.directory.follower(conversation, number))
        finally:
            del self._taking_up[ref.key]
            if ref.key in self._hinted_again:
                self._hinted_again.discard(ref.key)
                self._start(ref, is_hinted=True)

    async def _is_due(self, ref: RunRef) -> bool:
        """Whether the run is free and the log shows work, which spares loading its history. Postgres may lag."""
        backend = self._connection.backend
        try:
            if (await backend.hot.owned([ref.key]))[0]:
                return False
            reader = Reader(backend, ref)
            if isinstance(cursor := await reader.stored(HEAD_ONLY), Unavailable):
                return True
            await reader.tail(cursor)
        except SafepointError as error:
            return not isinstance(error, Unavailable)  # Attending to it reports the error.
        return (due := cursor.head.runnable_at) is not None and due <= backend.now()
