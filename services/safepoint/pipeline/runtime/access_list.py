"""One process's copy of the `access` topic, which says whether a token or a session still counts.

The copy is read in the background, so a request waits for no server. It needs neither Postgres nor Redis, so nothing
that happens to them can undo a revocation.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from safepoint.common.access_events import append_event, now, read_event
from safepoint.common.error_text import describe_error
from safepoint.common.tasks import Background, Batcher
from safepoint.core.access.events import CREDENTIAL_HOURS_MAX, TOKENS_KEY, AccessEvent, Credential
from safepoint.core.access.exports import EXPORTS_KEY
from safepoint.core.access.ledger import Ledger
from safepoint.core.errors import LogGap, SafepointError, Unavailable
from safepoint.core.ports import Log, Topic
from safepoint.pipeline.runtime.logs import log

_POLL_SECONDS = 0.5
# A copy that has not read the topic for this long lets nobody in. It is longer than a broker's failover.
_STALE_SECONDS = 30
_PRUNE_SECONDS = 60
# A topic's lifetime includes the age of a segment, which is a week unless it is set.
_SAFE_LIFETIME_SECONDS = (CREDENTIAL_HOURS_MAX + 14 * 24) * 3600


class AccessList:
    def __init__(self, kafka: Log, background: Background, timeout_seconds: float, *, with_sessions: bool) -> None:
        self.ledger = Ledger()
        self._kafka, self._background, self._timeout_seconds = kafka, background, timeout_seconds
        self._key = None if with_sessions else TOKENS_KEY
        self._offset: int | None = None
        self._end = 0
        self._may_lack_revocations = False
        self._read_at = self._pruned_at = -math.inf
        self._reads: Batcher[None, None] = Batcher(self._read_for)
        self._watched: dict[Callable[[], None], Credential] = {}
        background.start(self._follow())

    async def is_revoked(self, credential: Credential) -> bool:
        """Raises `Unavailable` if this copy has been out of touch with Kafka for too long to tell."""
        if self._is_stale() and not self.ledger.is_revoked(credential):
            await self._catch_up()
        return self.ledger.is_revoked(credential)

    async def allows(self, credential: Credential) -> bool:
        """Return whether the credential counts. Its signature and its expiry are the caller's to check.

        Kafka drops the oldest records first, so no revocation is missing of a credential whose own record is there.
        Every session has a record, and so has a token that says so. A topic that was made again has none of them.
        Any other token needs one only if the topic is not kept for as long as tokens last.
        """
        if await self.is_revoked(credential):
            return False
        needs_record = credential.kind == "session" or credential.has_record or self._may_lack_revocations
        if credential.id in self.ledger.recorded or not needs_record:
            return True
        await self._catch_up()  # It may have been recorded since the last read.
        return credential.id in self.ledger.recorded and not self.ledger.is_revoked(credential)

    @contextlib.contextmanager
    def watch(self, credential: Credential, end: Callable[[], None]) -> Iterator[None]:
        """Call `end` if, within the block, the credential is revoked or this copy can no longer tell."""
        self._watched[end] = credential
        try:
            yield
        finally:
            self._watched.pop(end, None)

    async def record(self, event: AccessEvent) -> None:
        await append_event(self._kafka, event)
        self.ledger.apply(event, now())

    async def revoke(self, event: AccessEvent) -> bool:
        """Apply a revocation here at once, and return whether Kafka has it. If not, it is sent until Kafka does."""
        self.ledger.apply(event, now())
        if not (is_written := await self._try_to_write(event)):
            self._background.start(self._write_later(event))
        return is_written

    async def _try_to_write(self, event: AccessEvent) -> bool:
        try:
            await append_event(self._kafka, event)
        except SafepointError:
            return False
        return True

    async def _write_later(self, event: AccessEvent) -> None:
        log.warning("a revocation waits for Kafka, and is lost if this process stops first", id=event.subject)
        while now() < event.expires:
            await asyncio.sleep(_POLL_SECONDS)
            if await self._try_to_write(event):
                log.info("the revocation is written", id=event.subject)
                return

    def _is_stale(self) -> bool:
        return time.monotonic() - self._read_at > _STALE_SECONDS

    async def _catch_up(self) -> None:
        problem = "This process cannot tell what has been revoked, as it has not read the topic `access`."
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await self._reads(None)
        except TimeoutError:
            raise Unavailable(f"{problem} Try again, and check Kafka if this goes on.") from None
        except SafepointError as error:
            raise Unavailable(f"{problem} {error}") from None

    async def _follow(self) -> None:
        is_failing = False
        try:
            while True:
                try:
                    await self._reads(None)
                except Exception as error:  # If this task ended, no stream would be closed again.
                    if not is_failing:
                        log.warning("cannot read revocations", error=describe_error(error))
                    is_failing = True
                else:
                    if is_failing:
                        log.info("revocations are current again")
                    is_failing = False
                self._end_watched()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await self._reads.close()

    def _end_watched(self) -> None:
        is_stale = self._is_stale()
        for end in [end for end, credential in self._watched.items() if is_stale or self.ledger.is_revoked(credential)]:
            del self._watched[end]
            end()

    async def _read_for(self, callers: list[None]) -> list[None]:
        try:
            await self._read_to_the_end()
        except LogGap:  # The topic was made again, or dropped what this copy had yet to read. What is revoked stays so.
            self._offset = None
            self.ledger.recorded.clear()
            await self._read_to_the_end()
        if self._read_at - self._pruned_at > _PRUNE_SECONDS:
            self.ledger.drop_expired(now())
            self._pruned_at = self._read_at
        return callers

    async def _read_to_the_end(self) -> None:
        if self._offset is None:
            first, self._end = await self._kafka.bounds(Topic.ACCESS, 0)
            lifetime = await self._kafka.lifetime(Topic.ACCESS) if first else None
            self._may_lack_revocations = lifetime is not None and lifetime < _SAFE_LIFETIME_SECONDS
            self._offset = first
        while True:
            asked_at, offset = time.monotonic(), self._offset
            page = await self._kafka.read(Topic.ACCESS, 0, offset, self._key)
            for message in (each for each in page.messages if each.key != EXPORTS_KEY):
                if event := read_event(message):
                    self.ledger.apply(event, now())
                else:
                    log.error("skipped a message on `access` that is no access event", offset=message.offset)
            self._offset = page.next
            if page.next >= max(page.end, self._end):
                self._read_at = asked_at
                return
            if page.next == offset:  # A new leader does not yet know all that is acknowledged.
                raise Unavailable(f"Kafka gave nothing at offset {offset} of `access`. Try again.")
