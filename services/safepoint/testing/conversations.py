"""What a world does so that no test waits, in real time, for a conversation's back-off, lease, timer or idle time."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.core.conversation.ids import ConversationRef, reply_hint, work_hint
from safepoint.core.conversation.results import Reply
from safepoint.core.names import RunRef
from safepoint.core.times import seconds
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.owner import Owner
from safepoint.testing.process import Process

_LOOK_SECONDS = 0.005


class Conversations:
    def __init__(self, servers: MemoryServers, clients: Callable[[], Iterable[Safepoint]]) -> None:
        self._servers, self._clients = servers, clients
        self._loop = asyncio.get_running_loop()
        self._sends = 0  # That are waiting.
        self._orphaned: set[tuple[str, float]] = set()  # Each dead process's leases, with their expiries.

    def note_crash(self) -> None:
        self._orphaned |= {lease for lease in self._servers.redis.leases.items.values() if lease[1] < math.inf}

    @property
    def owners(self) -> list[Owner]:
        """The owners of runs, in every live process."""
        per_loop = (each for sp in self._clients() for each in setup_of(sp).owners.values())
        return [owner for each in per_loop for owner in each.open.values()]

    def seconds_until_due(self) -> float:
        """Return the time until an attempt, a back-off, a timer, an idle time or a dead process's lease ends."""
        now = self._servers.now()
        moments = [max(due, self._owned_until(ref)) for ref, due in self._runs()]
        back_offs = [at - self._loop.time() for each in self.owners for at in (each.retry_at, each.times_out_at)]
        return min((each for each in (*back_offs, *((at - now) / 1e6 for at in moments)) if each > 0), default=math.inf)

    def call_hosts(self) -> bool:
        """Tell the hosts of each run that is due, as their next poll would. Return whether there was any."""
        now, redis = self._servers.now(), self._servers.redis
        free = [ref for ref, due in self._runs() if max(due, self._owned_until(ref)) <= now]
        for ref in free:
            for listener in redis.listeners:
                listener(work_hint(ref))
        return bool(free)

    def _runs(self) -> list[tuple[RunRef, int]]:
        """Return each conversation's run that a host can find in Postgres, and when it is due."""
        rows = self._servers.postgres.tables.runs.values() if self._servers.postgres.up else ()
        return [(row.ref, due) for row in rows if row.head.conversation and (due := row.head.runnable_at) is not None]

    def _owned_until(self, ref: RunRef) -> float:
        return self._servers.redis.leases.items.get(ref.key, ("", 0))[1]

    def hurried_send(self, sp: Safepoint, process_of: Callable[[], Process]) -> Callable[..., Any]:
        """Return `sp.send`, changed to die with its process, and to skip the pauses that it would outlast."""
        send: Callable[..., Coroutine[Any, Any, Reply]] = sp.send

        @functools.wraps(send)
        async def hurried(*args: Any, **kwargs: Any) -> Reply:
            process, began, skipped = process_of(), self._loop.time(), 0.0
            process.refuse_if_dead()
            sending = process.spawn(send(*args, **kwargs))
            self._sends += 1
            try:
                # Many sends look less often, or their looking would leave the turns no time to run.
                while not (await asyncio.wait([sending], timeout=_LOOK_SECONDS * self._sends))[0]:
                    (call := inspect.signature(send).bind(*args, **kwargs)).apply_defaults()
                    left = seconds(call.arguments["wait"], "wait") - (self._loop.time() - began) - skipped
                    skipped += await self._skip_pause(sp, call.arguments, left)
            finally:
                self._sends -= 1
                sending.cancel()
            if sending.cancelled():
                process.refuse_if_dead()
            return sending.result()

        return hurried

    async def _skip_pause(self, sp: Safepoint, arguments: dict[str, Any], seconds_max: float) -> float:
        """End the conversation's back-off or its dead owner's lease, and return the seconds that it had left.

        The clock stays where it is, as a jump would also time out whatever else the test has running.
        """
        setup, now = setup_of(sp), self._loop.time()
        if (connection := setup.live) is None:
            return 0
        tenant = arguments["tenant"] or setup.settings.tenant
        salt = await connection.backend.conversation_salt()
        conversation = ConversationRef.of(salt, tenant, arguments["name"], arguments["id"])
        for owner in self.owners:
            if owner.follower.conversation == conversation and 0 < (left := owner.retry_at - now) < seconds_max:
                owner.retry_at = now
                owner.notify()
                return left
        for ref, _ in self._runs():
            if self._servers.redis.leases.items.get(ref.key) not in self._orphaned:
                continue
            left = (self._owned_until(ref) - self._servers.now()) / 1e6
            if 0 < left < seconds_max and (found := ConversationRef.of_run(ref)) and found[0] == conversation:
                self._servers.redis.leases.pop(ref.key)
                connection.hints.wake(reply_hint(conversation))
                return left
        return 0
