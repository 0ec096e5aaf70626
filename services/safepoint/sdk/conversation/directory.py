"""Finds a conversation's present run, and keeps the followers of the runs that this process has used lately."""

import contextlib
import weakref
from collections import OrderedDict

from safepoint.core.conversation.history import History
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Backend
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.follower import Follower

# A history that has been dropped is read again from Postgres, which takes time in proportion to its length.
_CACHED_RUNS_MAX = 5000
_CACHED_BYTES_MAX = 256 * 1024 * 1024
_CACHED_SECONDS = 3600
_RUN_NUMBER_MAX = 2**31
_PROBES = 32
_REMOVED_RUNS_MAX = 8


class Directory:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._backend = connection, connection.backend
        self._in_use = weakref.WeakValueDictionary[tuple[ConversationRef, int], Follower]()
        # Each conversation's latest follower, with its size and when it was last asked for. Least recent first.
        self._cached: OrderedDict[ConversationRef, tuple[Follower, int, float]] = OrderedDict()
        self._cached_bytes = 0

    def follower(self, conversation: ConversationRef, number: int, *, only_to_read: bool = False) -> Follower:
        """Return the process's one follower of this run. It may have read nothing yet.

        Unless `only_to_read`, every earlier run of the conversation must be over.
        """
        if (follower := self._in_use.get((conversation, number))) is None:
            follower = self._in_use[conversation, number] = Follower(self._connection, conversation, number)
        cached = self._cached.get(conversation)
        if not only_to_read and (cached is None or cached[0].number <= number):
            self._cache(follower)
        return follower

    def _cache(self, follower: Follower) -> None:
        now, size = self._connection.loop.time(), follower.history.size
        self._cached_bytes += size - self._cached.pop(follower.conversation, (follower, 0, now))[1]
        self._cached[follower.conversation] = follower, size, now
        while len(self._cached) > 1:
            _, oldest_size, used_at = next(iter(self._cached.values()))
            is_full = len(self._cached) > _CACHED_RUNS_MAX or self._cached_bytes > _CACHED_BYTES_MAX
            if not is_full and now - used_at < _CACHED_SECONDS:
                break
            self._cached.popitem(last=False)
            self._cached_bytes -= oldest_size

    async def present(self, conversation: ConversationRef, *, fresh: bool = False) -> Follower:
        """Return the follower of the run that takes the next message. That run may not exist yet.

        Unless `fresh`, it is as this process last read it, and the run may have ended since.
        """
        cached = self._cached.get(conversation)
        follower = self.follower(
            conversation, cached[0].number if cached else await latest_stored_run(self._backend, conversation)
        )
        for runs_passed in range(_RUN_NUMBER_MAX):
            if fresh or not follower.is_loaded:
                await follower.follow()
            if not follower.history.is_over:
                break
            # Other processes may have been through many runs since this one last looked.
            stored = await latest_stored_run(self._backend, conversation) if runs_passed else 0
            follower = self.follower(conversation, max(follower.number + 1, stored))
        return follower

    async def before(self, follower: Follower) -> Follower | None:
        """Return the follower of the conversation's previous run, up to date, or None if there was none."""
        if follower.number == 1:
            return None
        previous = self.follower(follower.conversation, follower.number - 1)
        await previous.follow()
        return previous

    async def behind_removed(self, last: Follower) -> list[History]:
        """Return the histories before a run that was removed, latest first, back to one that was not.

        The removal took with it the ids of the earlier runs' messages, which those runs still have.
        """
        found: list[History] = []
        while last.history.head.removed and len(found) < _REMOVED_RUNS_MAX and (earlier := await self.before(last)):
            found.append((last := earlier).history)
        return found

    async def latest(self, conversation: ConversationRef) -> Follower | None:
        """Return the follower of the conversation's last run, up to date and perhaps ended, or None if it has none."""
        follower = await self.present(conversation, fresh=True)
        return follower if follower.history.head.id else await self.before(follower)

    async def remember_start(self, follower: Follower, offset: int) -> None:
        """Tell Redis that this run is the conversation's latest, and that none of its records precedes `offset`."""
        with contextlib.suppress(Unavailable):
            await self._backend.hot.set_position(follower.ref.key, offset)
            await self._backend.hot.set_position(follower.conversation.key, follower.number)


async def latest_stored_run(backend: Backend, conversation: ConversationRef) -> int:
    """Return the number of the last run that Postgres has, or that Redis knows of if it is down. At least 1."""
    low, high = 1, _RUN_NUMBER_MAX  # Run `high` does not exist.
    probes = [2**power for power in range(1, 31)]
    try:
        while probes:
            keys = {conversation.run(number).key: number for number in probes}
            _, heads = await backend.store.heads(list(keys))
            low = max([low, *(keys[key] for key in heads)])
            high = min([high, *(number for number in probes if number > low)])
            probes = list(range(low + 1, high, max(1, (high - low) // _PROBES)))
    except Unavailable:
        with contextlib.suppress(Unavailable):
            return await backend.hot.position(conversation.key) or low
    return low
