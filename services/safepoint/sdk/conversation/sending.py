"""Puts a message in its conversation's log, once, and waits for its reply."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from safepoint.common.new_records import new_record
from safepoint.core.conversation.history import History, message_fingerprint
from safepoint.core.conversation.ids import ConversationRef, reply_hint, work_hint
from safepoint.core.conversation.results import Reply
from safepoint.core.conversation.succession import first_record
from safepoint.core.engine.opening import Converse, erased
from safepoint.core.errors import ConversationFull, CustomerMismatch, InvalidArgument, MessageConflict, Unavailable
from safepoint.core.limits import LABELS_MAX, MESSAGES_WAITING_MAX, TRANSCRIPT_BYTES_MAX
from safepoint.core.log.record_types import ConversationStarted, MessageReceived
from safepoint.core.log.records import Outcome, Record, Status
from safepoint.core.state.values import Json
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.conversation.forwarding import forward_messages
from safepoint.sdk.conversation.owners import Owners

_CONTENTION_SECONDS = 30
_CONTENDED = "Other messages of this conversation kept getting in first. Send this one again."
# A message is written without first reading the log, unless a rejected copy of it would cost more than that read.
_READ_FIRST_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message that has been checked, and not yet written."""

    conversation: ConversationRef
    conversation_id: str
    id: str  # As headers have it.
    value: Json
    size: int
    customer: str | None
    labels: dict[str, str] | None
    wait_until: int | None  # When its sender stops waiting for the reply, if it waits at all.


async def start_of_run(
    owners: Owners, follower: Follower, conversation_id: str, customer: str | None
) -> ConversationStarted | None:
    """Return the record that begins the follower's run, or None if the last run's messages had to be forwarded."""
    connection, directory = owners.connection, owners.directory
    last = await directory.before(follower)
    if last is not None and (last.history.to_forward or follower.history.is_owed_messages):
        await forward_messages(connection, directory, last)
        connection.background.protect(owners.find_host(follower))
        return None
    names = follower.conversation, conversation_id, follower.number
    previous, earlier = (last.history, await directory.behind_removed(last)) if last else (History(), [])
    backend = connection.backend
    return first_record(*names, previous, customer, backend.now(), backend.record_bytes_max(), earlier)


@contextlib.asynccontextmanager
async def _locked(lock: asyncio.Lock, deadline: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(deadline):
            await lock.acquire()
    except TimeoutError:
        raise Unavailable(_CONTENDED) from None
    try:
        yield
    finally:
        lock.release()


class Sender:
    def __init__(self, owners: Owners, message: Outgoing) -> None:
        self._owners, self._message = owners, message
        self._connection, self._backend = owners.connection, owners.connection.backend
        self._directory = owners.directory
        self._has_read = False  # The last try ended by reading the log, so what it shows can be trusted.

    async def send(self, wait_seconds: float) -> Reply:
        deadline = self._connection.loop.time() + wait_seconds
        with (
            self._waiting(wait_seconds > 0),
            self._connection.hints.wakeup(reply_hint(self._message.conversation)) as wakeup,
            self._backend.hot.following_losses(lambda _: wakeup.set()),
        ):
            # Protected, so that a caller who is cancelled leaves no run acquired and no message without a host.
            follower = await self._connection.background.protect(self._accept()).result()
            while (reply := self._reply(follower)) is None:
                if (left := deadline - self._connection.loop.time()) <= 0:
                    return Reply("pending", None, follower.ref.id)
                await wakeup.wait(left)
                if not follower.turn_of(self._message.id) and follower.ref.key not in self._owners.open:
                    with contextlib.suppress(Unavailable, TimeoutError):
                        async with asyncio.timeout_at(deadline):
                            follower = await self._connection.background.protect(self._look_again(follower)).result()
            return reply

    @contextlib.contextmanager
    def _waiting(self, waits: bool) -> Iterator[None]:
        senders, message_id = self._owners.senders, self._message.id
        senders[message_id] += waits
        try:
            yield
        finally:
            senders[message_id] -= waits
            if senders[message_id] <= 0:
                del senders[message_id]

    def _reply(self, follower: Follower) -> Reply | None:
        if turn := follower.turn_of(self._message.id):
            return turn.as_reply(follower.ref.id)
        if (head := follower.history.head).removed:
            raise erased(follower.ref, head)
        if head.ended is Status.FAILED:  # `safepoint recover accept-loss` has passed it to a person.
            return Reply("failed", None, follower.ref.id, follower.history.journal.result)
        return Reply("interrupted", None, follower.ref.id) if head.ended is Status.CANCELED else None

    async def _look_again(self, follower: Follower) -> Follower:
        """Read the log. If the message is still unanswered, see that it has a host. Return the run that has it."""
        await follower.follow()
        if not follower.turn_of(self._message.id) and follower.history.to_forward:
            follower = await forward_messages(self._connection, self._directory, follower)
        if not follower.turn_of(self._message.id) and not (await self._backend.hot.owned([follower.ref.key]))[0]:
            await self._owners.find_host(follower)
        return follower

    async def _accept(self) -> Follower:
        """Return the follower of the run that has the message, having written the message if it is new."""
        deadline = self._connection.loop.time() + _CONTENTION_SECONDS
        self._has_read = self._message.size > _READ_FIRST_BYTES
        # Held through every try, or a message that has to try again would fall behind one that was sent after it.
        async with _locked(self._owners.sending_lock(self._message.conversation), deadline):
            while self._connection.loop.time() < deadline:
                follower = await self._directory.present(self._message.conversation, fresh=self._has_read)
                async with _locked(follower.writing, deadline):
                    if (found := await self._try(follower)) is not None:
                        return found
                self._has_read = True
        raise Unavailable(_CONTENDED)

    async def _try(self, follower: Follower) -> Follower | None:
        """Find the message or write it. Return None if what this process knew of the run was out of date."""
        message, history, first = self._message, follower.history, None
        if history.is_over:
            return None
        if history.head.id is None or history.is_owed_messages:
            first = await start_of_run(self._owners, follower, message.conversation_id, message.customer)
            if first is None:
                return None
        remembered = first.remembered if first else history.remembered
        if message.id in history.by_id or message.id in remembered:
            return await self._repeated(follower, remembered)
        if refusal := self._refusal(history):
            if self._has_read and not await self._has_ended_meanwhile(follower):
                raise refusal
            return None
        offset = follower.offset
        await self._write(follower, first)
        if first is not None:
            self._connection.background.protect(self._directory.remember_start(follower, offset))
        if (stored := follower.history.by_id.get(message.id)) is None:
            return None
        self._check_same(follower.history, stored.fingerprint)
        return follower

    async def _has_ended_meanwhile(self, follower: Follower) -> bool:
        """Give a run that was asked to end a moment to do so, as the next run may take what this one refuses."""
        entry, loop = follower.history.journal.conversation, self._connection.loop
        if entry is None or not (entry.finish or entry.left_after == entry.answered):
            return False
        deadline = loop.time() + self._backend.timeout_seconds
        with self._connection.hints.wakeup(follower.ref.key) as wakeup:
            while not follower.history.is_over and loop.time() < deadline:
                await wakeup.wait(deadline - loop.time())
                await follower.follow()
        return follower.history.is_over

    async def _repeated(self, follower: Follower, remembered: dict[str, list[Json]]) -> Follower | None:
        message = self._message
        if message.id in follower.history.by_id and not self._has_read:  # The run may have been erased since.
            return None
        if message.id not in follower.history.by_id:
            follower = self._directory.follower(message.conversation, remembered[message.id][0])
            await follower.follow()
        if (stored := follower.history.by_id.get(message.id)) is not None:
            self._check_same(follower.history, stored.fingerprint)
            if not follower.turn_of(message.id):
                self._connection.background.protect(self._owners.find_host(follower))
        return follower

    def _check_same(self, history: History, fingerprint: str) -> None:
        if refusal := self._other_customer(history):
            raise refusal
        if fingerprint != message_fingerprint(self._message.value):
            raise MessageConflict(
                "This conversation has a message with this `message_id` and other content, so this one was not "
                "accepted. Give each message its own id."
            )

    def _other_customer(self, history: History) -> CustomerMismatch | None:
        if self._message.customer is None or history.head.customer in (None, self._message.customer):
            return None
        return CustomerMismatch("This conversation belongs to another customer. Check its id, or use a new one.")

    def _refusal(self, history: History) -> Exception | None:
        if history.head.conversation and len(history.head.conversation.waiting) >= MESSAGES_WAITING_MAX:
            return ConversationFull(
                f"This conversation has {MESSAGES_WAITING_MAX:,} messages waiting, which is the limit. This one "
                "was not accepted. Check that a process with its handler is running, then send it again."
            )
        if history.size + self._message.size > TRANSCRIPT_BYTES_MAX:
            return ConversationFull(
                f"This conversation's transcript would pass the limit of {TRANSCRIPT_BYTES_MAX:,} bytes. The message "
                "was not accepted. End the run with `sp.end_conversation`, and send it again."
            )
        if refusal := self._other_customer(history):
            return refusal
        if len(history.head.labels | (self._message.labels or {})) > LABELS_MAX:
            return InvalidArgument(
                f"A run may have {LABELS_MAX} labels over all its messages, and this one has "
                f"{', '.join(map(repr, history.head.labels))}. The message was not accepted. Send it with fewer."
            )
        return None

    async def _write(self, follower: Follower, first: ConversationStarted | None) -> None:
        """Write the message. If this process has the handler and the run is free, acquire the run on the way."""
        owners = self._owners
        owner = await owners.working_on(follower)
        if (
            owner is None
            and self._message.conversation.name in owners.handlers
            and await self._write_as_owner(follower, first)
        ):
            return
        records = [new_record(self._backend, follower.ref, first)] if first else []
        await follower.append(*records, self._record(follower, is_owner=owner is not None), catch_up=not self._has_read)
        if owner is not None and not owner.is_leaving:
            owner.notify()
        elif owner is not None:
            self._connection.background.protect(owners.find_host(follower))
        elif self._message.id in follower.history.by_id:
            await self._connection.hints.send(follower.ref.key, work_hint(follower.ref))

    async def _write_as_owner(self, follower: Follower, first: ConversationStarted | None) -> bool:
        """Return False if the run could not be acquired, and the message was not written."""
        record = self._record(follower, is_owner=True, starts_turn=True)
        mode = Converse(first, [record])
        try:
            owner = await self._owners.acquire(follower, mode)
        except Unavailable:
            if not mode.riders:
                raise
            return False  # Without Redis no run opens, but the message can wait in the log.
        if owner is None:
            if not mode.riders:
                self._connection.background.protect(self._owners.find_host(follower))
            return not mode.riders
        own_message = None
        try:
            if mode.riders:
                await follower.append(record, catch_up=True)
            own_message = self._message.id
        finally:
            self._owners.start(owner, own_message)
        return True

    def _record(self, follower: Follower, *, is_owner: bool, starts_turn: bool = False) -> Record:
        message = self._message
        received = MessageReceived(
            message_id=message.id,
            seen=len(follower.history.messages),
            customer=message.customer,
            labels=message.labels,
            due=None if is_owner else message.wait_until,  # An owner knows whether its own senders are waiting.
            outcome=Outcome.ADOPTED if starts_turn else None,
            value=message.value,
        )
        return new_record(self._backend, follower.ref, received)
