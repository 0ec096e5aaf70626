"""Turns a batch of contact events into staged contexts, and ends the conversations of those who have left."""

import asyncio
import contextlib
from collections.abc import Sequence

from safepoint import metrics
from safepoint.common.error_text import describe_error
from safepoint.common.tasks import Background, batched, finish_all
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.customers.addresses import check_region
from safepoint.core.customers.contacts import (
    CONTACT_ENDED,
    CONTACT_STARTED,
    CONTACT_TYPES,
    CloudEvent,
    may_be_an_end,
    read_cloud_event,
    read_contact,
    read_contact_end,
)
from safepoint.core.customers.context import Assembled, assemble, seal_staged
from safepoint.core.customers.links import pending, with_customer
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord, InvalidArgument, SafepointError, Unavailable
from safepoint.core.limits import STAGED_CONTEXT_SECONDS
from safepoint.core.names import check_name
from safepoint.core.ports import Backend, CustomerRows, Message, Topic
from safepoint.core.ports.contexts import UNVERIFIED_CONTEXT_SECONDS, StagingTicket
from safepoint.core.times import microseconds
from safepoint.pipeline.hydrator.callers import Arrival, Caller, arrival_of, find_callers
from safepoint.pipeline.hydrator.endings import Departure, record_departure
from safepoint.pipeline.hydrator.lookups import Lookups
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.runtime.unknown_keywords import UnknownKeywordLog
from safepoint.sdk.customers.context import wait_until_stored
from safepoint.sdk.customers.finding import Finder
from safepoint.sdk.customers.loaders import Loaders, load

# The whole batch waits, so this is only a little longer than a busy persister takes.
_CATCH_UP_SECONDS = 0.25
_DEPARTURES_AT_ONCE = 100
# Look-ups outlive their batch, which no other hydrator will be given, so one that is stopping lets them end.
_LOOKUPS_GRACE_SECONDS = 2

Ready = tuple[Caller, StagingTicket, Assembled]


class Hydrator(Handler):
    name = "hydrator"
    topics = (Topic.CONTACTS,)

    def __init__(self, backend: Backend, loaders: Loaders | None = None, phone_region: str | None = None) -> None:
        super().__init__(backend)
        check_region(phone_region)
        self._loaders = loaders or Loaders()
        self._background = Background()
        self._finder = Finder(backend, self._loaders, phone_region, self._background)
        self._lookups = Lookups(self._finder, self._background, lambda some: self._stage_arrivals(some, len(some)))
        self._region = phone_region
        self._counted_at = 0
        self._unknown_keywords = UnknownKeywordLog(backend.now)

    async def handle(self, messages: Sequence[Message]) -> None:
        oldest = self.backend.now() - microseconds(STAGED_CONTEXT_SECONDS)
        # By the broker's stamp first, so that a backlog is not even parsed. An end counts however late it is.
        wanted = [message for message in messages if message.at > oldest or may_be_an_end(message)]
        salt = await self.backend.conversation_salt()
        parsed = await self.parse(wanted, lambda message: self._event(message, oldest, salt))
        departures = [(message, each) for message, each in parsed if isinstance(each, Departure)]
        arrivals = [each for _, each in parsed if isinstance(each, Arrival)]
        await self._stage_arrivals(arrivals, len(messages) - len(departures))
        if departures:
            await self._end_conversations(departures)
        if self.backend.now() - self._counted_at > microseconds(1):  # A busy consumer is never idle.
            await self.idle()

    async def _stage_arrivals(self, arrivals: list[Arrival], events: int) -> None:
        if arrivals:
            await self.backend.require_key()  # Links and staged contexts go to Redis, not through the log.
        callers, unknown = await find_callers(self.backend, arrivals)
        to_resolve = [each for each in unknown if self._finder.has_resolver(each.contact.tenant)]
        ready = await self._read(callers)
        unconfirmed = [each for caller in callers for each in caller.arrivals if not each.link.key]
        undecided = {*to_resolve, *unconfirmed}
        links = [pending(each.link) if each in undecided else each.link for each in arrivals]
        # With no loaders, these share a trip to Redis. Both end before a retry, which calls the loaders again.
        _, made = await finish_all(self.backend.hot.contexts.link(links), self._stage(ready))
        self._lookups.start(to_resolve)
        served = sum(len(caller.arrivals) for caller, _, _ in ready) - (len(ready) - made)
        metrics.STAGINGS.labels("made").inc(made)
        metrics.STAGINGS.labels("skipped").inc(events - served - len(to_resolve))

    async def _end_conversations(self, departures: list[tuple[Message, Departure]]) -> None:
        """Record each departure. One that cannot be recorded is a dead letter, so it holds up no ringing phone."""
        await self.backend.require_key()
        failed: list[tuple[Message, str]] = []

        async def end(message: Message, departure: Departure) -> None:
            try:
                async with asyncio.timeout(self.backend.timeout_seconds):
                    await record_departure(self.backend, departure)
            except (SafepointError, TimeoutError) as error:
                failed.append((message, f"not_ended: {describe_error(error)}"))

        for some in batched(departures, _DEPARTURES_AT_ONCE):
            await finish_all(*(end(*each) for each in some))
        if failed:
            await self.backend.store.offsets()  # Raises while Postgres is down, so that the batch waits.
            await self.dead_letter(failed)

    async def idle(self) -> None:
        self._counted_at = self.backend.now()
        with contextlib.suppress(Unavailable):
            tally = await self.backend.hot.contexts.take_tally()
            metrics.CONTEXT_READS.labels("hit").inc(tally.hits)
            metrics.CONTEXT_READS.labels("miss").inc(tally.misses)
            metrics.STAGINGS.labels("wasted").inc(tally.wasted)

    async def close(self) -> None:
        await self._background.close(_LOOKUPS_GRACE_SECONDS)
        await self._lookups.close()

    def _event(self, message: Message, oldest: int, salt: str) -> Arrival | Departure | None:
        event = read_cloud_event(message)
        if event.type not in CONTACT_TYPES:
            self._unknown_keywords.report("kafka", "type")
        at = min(message.at, round(event.time.timestamp() * 1_000_000)) if event.time else message.at
        if event.type == CONTACT_ENDED:
            return self._departure(event, at, salt)
        if event.type != CONTACT_STARTED or at <= oldest:
            return None
        return arrival_of(self.backend.keys, read_contact(self.backend.keys, event), event.source, self._region)

    def _departure(self, event: CloudEvent, at: int, salt: str) -> Departure | None:
        end = read_contact_end(self.backend.keys, event)
        if end is None or end.conversation is None:
            return None
        if event.time is None:
            raise BadRecord("no_time: an end needs a `time`, or a repeat of it could end a later run")
        try:
            names = check_name(end.tenant, "tenant"), end.conversation, end.conversation_id or end.contact_id
            return Departure(ConversationRef.of(salt, *names), at)
        except InvalidArgument as error:
            raise BadRecord(f"invalid_contact: {error}") from None

    async def _read(self, callers: list[Caller]) -> list[Ready]:
        """Point each confirmed arrival's link to its customer. Return the contexts that are known to be current."""
        backend = self.backend
        tickets = await backend.hot.contexts.tickets([customer_key(each.tenant, each.customer) for each in callers])
        admitted = [(caller, ticket) for caller, ticket in zip(callers, tickets, strict=True) if ticket]
        unstored = await wait_until_stored(backend, [ticket.changes for _, ticket in admitted], _CATCH_UP_SECONDS)
        found = await self._rows([caller for caller, _ in admitted])
        ready: list[Ready] = []
        for (caller, ticket), outdated, rows in zip(admitted, unstored, found, strict=True):
            try:
                confirmed = caller.confirmed(None if rows is None or "profile" in outdated else rows.profile)
                for arrival in confirmed:
                    arrival.link = with_customer(backend.keys, arrival.link, arrival.contact, caller.customer)
                if confirmed and rows and not outdated:
                    assembled = assemble(backend.keys, caller.customer, rows, backend.now(), staged=True)
                    ready.append((caller, ticket, assembled))
            except BadRecord as error:
                log.error("context not staged", error=str(error))
        return ready

    async def _rows(self, callers: list[Caller]) -> Sequence[CustomerRows | None]:
        """Read each caller's rows, or None if they are damaged. Halving keeps a damaged run from stopping the rest."""
        try:
            return await self.backend.store.customers([(c.tenant, c.customer) for c in callers]) if callers else []
        except BadRecord as error:
            if len(callers) == 1:
                log.error("context not staged", error=str(error))
                return [None]
        half = len(callers) // 2
        return [*await self._rows(callers[:half]), *await self._rows(callers[half:])]

    async def _stage(self, ready: list[Ready]) -> int:
        found = await load(self._loaders.by_name.values(), [(caller.tenant, caller.customer) for caller, _, _ in ready])
        by_lifetime: dict[int, list[tuple[StagingTicket, bytes]]] = {}
        for (caller, ticket, assembled), loaded in zip(ready, found, strict=True):
            for result in loaded.values():
                metrics.LOADER_CALLS.labels(result if isinstance(result, str) else "ok").inc()
            if loaded:
                assembled.add(loaded)
            named = all(arrival.contact.customer for arrival in caller.arrivals)
            sealed = seal_staged(self.backend.keys, caller.tenant, caller.customer, assembled)
            seconds = STAGED_CONTEXT_SECONDS if named else UNVERIFIED_CONTEXT_SECONDS
            by_lifetime.setdefault(seconds, []).append((ticket, sealed))
        stage = self.backend.hot.contexts.stage
        return sum([await stage(contexts, seconds) for seconds, contexts in by_lifetime.items()])
