"""Takes up conversations' unattended work: a dead process's turn, a decision, a timer or an idle ending.

Whoever gives a run work sends a hint that names it. `sdk/due_runs.py` finds the rest: when a hint is lost, an owner
has died, or only time has passed.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Collection

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.ids import ConversationRef, run_of_hint
from safepoint.core.errors import SafepointError, Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, RunRow
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.due_runs import DueRuns

# A hint may come just before the run's owner lets go, without having read the log again.
_SECOND_TRY_SECONDS = 0.05

_logger = logging.getLogger("safepoint")


class Hosting:
    """A connection's host of conversations. It does nothing until it is started."""

    def __init__(self, owners: Owners, due_runs: DueRuns) -> None:
        self.owners, self._connection, self.due_runs = owners, owners.connection, due_runs
        self._concurrency = 0
        self._is_listening = False
        self._taking_up: dict[str, asyncio.Task[None]] = {}
        self._hinted_again: set[str] = set()
        owners.on_abandoned = due_runs.look_for_abandoned

    def start(self, concurrency: int) -> None:
        """Take up work, except while the process owns `concurrency` conversations' runs."""
        if self.owners.is_closing:
            return
        if not self._is_listening:
            self._is_listening = True
            self._connection.backend.hot.listen(self._on_hint)
        if not self._concurrency:
            self.due_runs.add(self)
        self._concurrency = concurrency

    def stop(self) -> None:
        if self._concurrency:
            self._concurrency = 0
            self.due_runs.remove(self)

    @property
    def names(self) -> Collection[str]:
        return self.owners.handlers

    @property
    def has_room(self) -> bool:
        # A live call keeps its run for minutes, and is mostly at rest.
        working = sum(each.follower.call is None for each in self.owners.open.values())
        return working + len(self._taking_up) < self._concurrency and self.owners.may_acquire

    def wants(self, run: RunRow) -> bool:
        return bool(run.head.conversation) and run.ref.key not in self.owners.open

    async def take(self, runs: list[RunRow]) -> None:
        for run in random.sample(runs, len(runs)):  # Not in the order in which every other host reaches for them.
            while self._taking_up and not self.has_room:
                await asyncio.wait(self._taking_up.values(), return_when=asyncio.FIRST_COMPLETED)
            self.owners.context.copy().run(self._start, run.ref, is_hinted=False)

    def report(self, error: Exception | None) -> None:
        if error is not None and self.names and not isinstance(error, Unavailable):
            _logger.error("Cannot look for conversations: %s", describe_error(error))

    def _on_hint(self, hint: str) -> None:
        with contextlib.suppress(SafepointError):
            if ref := run_of_hint(hint):
                if ref.key in self._taking_up:
                    self._hinted_again.add(ref.key)
                self.owners.context.copy().run(self._start, ref, is_hinted=True)

    def _start(self, ref: RunRef, *, is_hinted: bool) -> None:
        found = ConversationRef.of_run(ref)
        if found and found[0].name in self.owners.handlers and ref.key not in self._taking_up and self.has_room:
            self._taking_up[ref.key] = self._connection.background.start(self._take_up(*found, is_hinted=is_hinted))

    async def _take_up(self, conversation: ConversationRef, number: int, *, is_hinted: bool) -> None:
        ref, owners = conversation.run(number), self.owners
        try:
            if is_hinted and (owner := owners.open.get(ref.key)):
                # The owner may be about to leave, before its own read of the log has ended.
                with contextlib.suppress(SafepointError):
                    await owner.follower.follow()
            if is_hinted and await owners.attend(owners.directory.follower(conversation, number)):
                return
            await asyncio.sleep(_SECOND_TRY_SECONDS if is_hinted else 0)
            if not await self._is_due(ref):
                return
            await owners.attend(owners.directory.follower(conversation, number))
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
        except Unavailable:
            self.due_runs.look_for_abandoned()
            return False
        except SafepointError:
            return True  # Attending to it reports the error.
        return (due := cursor.head.runnable_at) is not None and due <= backend.now()
