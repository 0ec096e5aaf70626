"""The conversations' runs that this process owns, and how it comes to own them."""

import asyncio
import contextlib
import contextvars
import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from safepoint.common.error_text import describe_error
from safepoint.core.conversation.ids import ConversationRef, reply_hint, work_hint
from safepoint.core.engine.opening import Converse
from safepoint.core.errors import LeaseLost, OutsideTurn, RunBusy, RunErased, RunFinished, RunNotFound, Unavailable
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.directory import Directory
from safepoint.sdk.conversation.follower import Follower, SharedReader
from safepoint.sdk.conversation.forwarding import forward_messages
from safepoint.sdk.conversation.handler import Registration
from safepoint.sdk.conversation.owner import Owner
from safepoint.sdk.conversation.tool import Tool, current_key
from safepoint.sdk.conversation.turn import current_turn
from safepoint.sdk.run.open_run import OpenRun

# A turn in hand gets this long to end when its client closes. It then runs again in another process.
_CLOSING_SECONDS = 5
# A run that this code could not attend to waits this long for a process that can.
_TROUBLE_SECONDS = 30

_logger = logging.getLogger("safepoint")


class Owners:
    """The `Owner` of each run that one connection has open, and what its senders and listeners share."""

    def __init__(self, connection: Connection, handlers: Mapping[str, Registration], tools: Mapping[str, Tool]) -> None:
        self.connection, self.handlers = connection, handlers
        self.directory = Directory(connection)
        self.senders = Counter[str]()  # How many calls in this process wait for the reply to each message.
        self.open: dict[str, Owner] = {}  # By run key.
        self.is_closing = False  # The client is disconnecting.
        self.context = contextvars.copy_context()  # In which the client connected. Unattended work runs in copies.
        self.on_trouble: Callable[[Exception], None] = lambda _: None  # Told why a run cannot be attended to.
        self.on_abandoned: Callable[[], None] = lambda: None  # Told when an outage may have left work unattended.
        self._tools = tools
        self._sending_locks = weakref.WeakValueDictionary[ConversationRef, asyncio.Lock]()
        self._troubled: dict[str, float] = {}  # Until when each such run is left alone.
        self._drains = 0  # How many workers are stopping.
        self._release_by = math.inf

    @property
    def may_acquire(self) -> bool:
        return not (self.is_closing or self._drains)

    def close(self) -> None:
        """Have every run released within a few seconds, and acquire no more."""
        self._release_all()
        self.is_closing = True

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """Release every run, and acquire none until the block ends. This stops a worker and leaves its client open."""
        self._release_all()
        self._drains += 1
        try:
            yield
        finally:
            self._drains -= 1

    def _release_all(self) -> None:
        if self.may_acquire:
            self._release_by = self.connection.loop.time() + _CLOSING_SECONDS
        for owner in self.open.values():
            owner.stop(_CLOSING_SECONDS)

    def sending_lock(self, conversation: ConversationRef) -> asyncio.Lock:
        """Return the lock that has this process's messages accepted in the order in which they were sent."""
        return self._sending_locks.setdefault(conversation, asyncio.Lock())

    async def working_on(self, follower: Follower) -> Owner | None:
        """Return the run's owner, if it is in this process and still takes work."""
        owner = self.open.get(follower.ref.key)
        if owner is not None and owner.is_leaving:
            with contextlib.suppress(TimeoutError):  # It may be waiting for a tool.
                await asyncio.wait_for(owner.left.wait(), self.connection.backend.timeout_seconds)
            return None
        return owner

    async def acquire(self, follower: Follower, mode: Converse) -> Owner | None:
        """Open the run, and return its new owner for the caller to `start`. None if the run is owned, or has ended."""
        handler = self.handlers[follower.conversation.name]
        if not self.may_acquire or follower.ref.key in self.open:
            return None
        try:
            reader = SharedReader(self.connection, follower)
            opened = await OpenRun.open(self.connection, follower.ref, handler.schema, mode, reader=reader)
        except (RunBusy, LeaseLost, RunFinished, RunErased, RunNotFound):
            return None
        owner = self.open[follower.ref.key] = Owner(opened, follower, handler, self._tools, self.senders)
        if not self.may_acquire:
            owner.stop(self._release_by - self.connection.loop.time())
        return owner

    def start(self, owner: Owner, own_message: str | None = None) -> None:
        context = contextvars.copy_context()
        with contextlib.suppress(OutsideTurn):
            current_turn()
            # The sender is another conversation's turn, whose framework's settings must not apply to this one's tools.
            context = self.context.copy()
        context.run(current_key.set, None)  # The client may have been connected inside a tool.
        context.run(self.connection.background.protect, self._run(owner, own_message))

    async def _run(self, owner: Owner, own_message: str | None) -> None:
        follower, is_sound = owner.follower, False
        try:
            await owner.run(own_message)
            is_sound = True
        except Exception as error:
            self._note_trouble(follower, error)
        finally:
            del self.open[follower.ref.key]
            owner.ended_turns.report()
            owner.left.set()
        if is_sound and owner.may_have_left_work:
            await self.find_host(follower)

    async def find_host(self, follower: Follower) -> None:
        """Have the run's work done: by this process if it can, or else by the run's owner or any host."""
        if not await self.attend(follower):
            await self.connection.hints.send(follower.ref.key, work_hint(follower.ref))

    async def attend(self, follower: Follower) -> bool:
        """Do the run's work in this process, if it has the handler and nobody else is at it. Return whether it will."""
        now = self.connection.loop.time()
        if follower.conversation.name not in self.handlers or self._troubled.get(follower.ref.key, now) > now:
            return False
        try:
            async with follower.writing:
                if owner := await self.working_on(follower):
                    owner.notify()
                    return True
                if not follower.history.is_owed_messages and (owner := await self.acquire(follower, Converse())):
                    self.start(owner)
                    return True
            await self._finish_forwarding(follower)
        except Exception as error:
            self._note_trouble(follower, error)
        return False

    async def _finish_forwarding(self, follower: Follower) -> None:
        """Forward the messages that this run has left unanswered, or that its predecessor has."""
        history = follower.history
        ended = await self.directory.before(follower) if history.is_owed_messages else follower
        if ended is not None and (history.is_owed_messages or (history.is_over and history.head.runnable_at)):
            successor = await forward_messages(self.connection, self.directory, ended)
            self.connection.hints.wake(reply_hint(follower.conversation))
            await self.find_host(successor)

    def _note_trouble(self, follower: Follower, error: Exception) -> None:
        if isinstance(error, Unavailable):
            self.on_abandoned()
        else:
            now = self.connection.loop.time()
            self._troubled = {key: until for key, until in self._troubled.items() if until > now}
            self._troubled[follower.ref.key] = now + _TROUBLE_SECONDS
            _logger.error("Cannot attend to run %r: %s", follower.ref.id, describe_error(error))
            self.on_trouble(error)
