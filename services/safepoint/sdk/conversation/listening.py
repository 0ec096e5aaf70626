"""Follows what a conversation's agent says: its replies from the log, and their chunks from Redis."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from safepoint.core.conversation.ids import ConversationRef, reply_hint
from safepoint.core.conversation.utterances import Place, Utterance
from safepoint.core.errors import Unavailable
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.conversation.run_listener import RunListener

# A hint may be lost, so the log is also polled: soon at first, and seldom while no turn is expected.
_POLL_SECONDS_MIN = 0.02
_POLL_SECONDS_BUSY = 1
_POLL_SECONDS_IDLE = 5

_logger = logging.getLogger("safepoint")


class Listener:
    """One call of `listen`. Without a cursor it starts with the run that is open when it is made."""

    def __init__(self, owners: Owners, find: Callable[[], Awaitable[ConversationRef]], after: str | None) -> None:
        self._owners, self._find, self._after = owners, find, after
        self._connection, self._loop = owners.connection, owners.connection.loop
        self._began = self._connection.backend.now()
        self._place: Place | None = None
        self._woken = asyncio.Event()
        self._is_closed = self._log_is_down = False
        self._poll_at, self._poll_seconds = 0.0, _POLL_SECONDS_MIN
        self._follower: Follower | None = None  # Kept, as the directory drops one that nobody uses.

    def close(self) -> None:
        """End the iteration, from any task."""
        self._is_closed = True
        self._woken.set()

    async def check_cursor(self) -> None:
        """Find the conversation, which may connect to Kafka, and raise if the cursor is not one of its own."""
        self._conversation = await self._find()
        if self._place is None and self._after is not None:
            self._place = Place.of_cursor(self._conversation, self._after)

    async def starting_cursor(self) -> str | None:
        """Return the cursor from which `utterances` starts, or None if closed first. It waits through outages."""
        with self._until_the_client_closes():
            while self._place is None and not self._is_closed:
                try:
                    await self.check_cursor()
                    self._place = self._place or Place(await self._first_run())
                except Unavailable as outage:
                    self._note(outage)
                    self._schedule_poll(_POLL_SECONDS_BUSY)
                    await self._wait(self._poll_at)
        return None if self._place is None else self._place.as_cursor(self._conversation)

    async def utterances(self) -> AsyncGenerator[Utterance, None]:
        if await self.starting_cursor() is None:
            return
        hints, hot, conversation = self._connection.hints, self._connection.backend.hot, self._conversation
        with self._until_the_client_closes(), hints.calling(reply_hint(conversation), self._poll_now):
            while self._place is not None and not self._is_closed:
                number = self._place.run
                self._follower = self._owners.directory.follower(conversation, number, only_to_read=True)
                run = RunListener(self._owners, self._follower, self._place, self._began, self._woken)
                with (
                    hints.calling(self._follower.ref.key, self._poll_now),  # The run's end is hinted so.
                    hot.subscribe_to_chunks(self._follower.ref.key, run.expect_chunks),
                ):
                    self._poll_now()
                    while (utterance := await self._next(run)) is not None:
                        yield utterance
                self._place = Place(number + 1)

    async def _first_run(self) -> int:
        """Return the number of the first run that had not ended when this listener was made."""
        directory = self._owners.directory
        follower = await directory.present(self._conversation, fresh=True)
        while follower.history.head.id is None or follower.history.head.created_at >= self._began:
            last = await directory.before(follower)
            if last is None or (last.history.head.ended_at or last.history.head.updated_at) < self._began:
                break
            follower = last
        self._follower = follower
        return follower.number

    async def _next(self, run: RunListener) -> Utterance | None:
        """Wait for the run's next utterance. Return None once it has no more, or this listener is closed."""
        while not self._is_closed and not run.is_finished:
            self._woken.clear()
            if self._loop.time() >= self._poll_at or run.is_behind_its_chunks:
                await self._read_log(run)
            if (utterance := await run.next()) is not None:
                return utterance
            if not run.is_finished and not run.is_behind_its_chunks:
                if run.needs_polling:
                    self._poll_at = min(self._poll_at, self._loop.time() + _POLL_SECONDS_BUSY)
                await self._wait(min(self._poll_at, run.reply_at))
        return None

    async def _read_log(self, run: RunListener) -> None:
        self._schedule_poll(_POLL_SECONDS_BUSY if self._log_is_down else _POLL_SECONDS_IDLE)
        try:
            await run.read_log()
            self._log_is_down = False
        except Unavailable as outage:
            self._note(outage)

    def _schedule_poll(self, seconds_max: float) -> None:
        self._poll_seconds = min(2 * self._poll_seconds, seconds_max)
        self._poll_at = self._loop.time() + self._poll_seconds

    def _poll_now(self) -> None:
        self._poll_at = 0
        self._woken.set()

    def _note(self, outage: Unavailable) -> None:
        if not self._log_is_down and not self._is_closed:
            _logger.warning("A listener to %r waits for an outage to end: %s", self._conversation.name, outage)
        self._log_is_down = True

    async def _wait(self, until: float) -> None:
        timer = self._loop.call_at(until, self._woken.set)
        try:
            await self._woken.wait()
            self._woken.clear()
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def _until_the_client_closes(self) -> Iterator[None]:
        """Close this listener when its connection closes, which cancels the connection's background tasks."""

        def close(_: object) -> None:
            self.close()

        self._is_closed |= self._owners.is_closing
        watcher = self._connection.background.start(asyncio.Event().wait())
        watcher.add_done_callback(close)
        try:
            yield
        finally:
            watcher.remove_done_callback(close)
            watcher.cancel()
