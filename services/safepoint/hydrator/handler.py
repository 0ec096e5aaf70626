"""Turns a batch of contact events into staged contexts."""

import contextlib
from collections.abc import Sequence

from safepoint import metrics
from safepoint.adapters.tasks import finish_all
from safepoint.core.customers.addresses import check_region
from safepoint.core.customers.contacts import CONTACT_STARTED, Contact, read_cloud_event, read_contact
from safepoint.core.customers.context import Assembled, assemble, seal_staged
from safepoint.core.customers.links import new_link
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.limits import STAGED_CONTEXT_SECONDS
from safepoint.core.ports import Backend, CustomerRows, Message, Topic
from safepoint.core.ports.contexts import ContactLink, StagingTicket
from safepoint.core.times import microseconds
from safepoint.hydrator.callers import Caller, find_callers
from safepoint.runtime.handler import Handler
from safepoint.runtime.logs import log
from safepoint.sdk.customers.context import wait_until_stored
from safepoint.sdk.customers.loaders import Loaders, load

# The whole batch waits, so this is only a little longer than a busy persister takes.
_CATCH_UP_SECONDS = 0.25

Ready = tuple[Caller, StagingTicket, Assembled]


class Hydrator(Handler):
    name = "hydrator"
    topics = (Topic.CONTACTS,)

    def __init__(self, backend: Backend, loaders: Loaders | None = None, phone_region: str | None = None) -> None:
        super().__init__(backend)
        check_region(phone_region)
        self._loaders = {} if loaders is None else loaders
        self._region = phone_region
        self._tallied_at = 0

    async def handle(self, messages: Sequence[Message]) -> None:
        oldest = self.backend.now() - microseconds(STAGED_CONTEXT_SECONDS)
        # By the broker's stamp first, so that a backlog is not even parsed.
        fresh = [message for message in messages if message.at > oldest]
        parsed = await self.parse(fresh, lambda message: self._arrival(message, oldest))
        contacts = [contact for _, contact in parsed if contact is not None]
        links, ready = await self._read(await find_callers(self.backend, contacts, self._region))
        # With no loaders, these share a trip to Redis. Both end before a retry, which calls the loaders again.
        _, made = await finish_all(self.backend.hot.contexts.link(links), self._stage(ready))
        served = sum(len(caller.contacts) for caller, _, _ in ready) - (len(ready) - made)
        metrics.STAGINGS.labels("made").inc(made)
        metrics.STAGINGS.labels("skipped").inc(len(messages) - served)
        if self.backend.now() - self._tallied_at > microseconds(1):  # A busy consumer is never idle.
            await self.idle()

    async def idle(self) -> None:
        self._tallied_at = self.backend.now()
        with contextlib.suppress(Unavailable):
            tally = await self.backend.hot.contexts.take_tally()
            metrics.CONTEXT_READS.labels("hit").inc(tally.hits)
            metrics.CONTEXT_READS.labels("miss").inc(tally.misses)
            metrics.STAGINGS.labels("wasted").inc(tally.wasted)

    def _arrival(self, message: Message, oldest: int) -> Contact | None:
        event = read_cloud_event(message)
        if event.type != CONTACT_STARTED or (event.time and microseconds(event.time.timestamp()) <= oldest):
            return None
        return read_contact(self.backend.keys, event)

    async def _read(self, callers: list[Caller]) -> tuple[list[ContactLink], list[Ready]]:
        """Each contact's link to its customer, and the stored contexts that are known to be current."""
        backend = self.backend
        tickets = await backend.hot.contexts.tickets([customer_key(each.tenant, each.customer) for each in callers])
        admitted = [(caller, ticket) for caller, ticket in zip(callers, tickets, strict=True) if ticket]
        unstored = await wait_until_stored(backend, [ticket.changes for _, ticket in admitted], _CATCH_UP_SECONDS)
        found = await self._rows([caller for caller, _ in admitted])
        links: list[ContactLink] = []
        ready: list[Ready] = []
        for (caller, ticket), outdated, rows in zip(admitted, unstored, found, strict=True):
            try:
                contacts = caller.confirmed(None if rows is None or "profile" in outdated else rows.profile)
                links += (new_link(backend.keys, contact, caller.customer) for contact in contacts)
                if contacts and rows and not outdated:
                    ready.append((caller, ticket, assemble(backend.keys, caller.customer, rows, staged=True)))
            except BadRecord as error:
                log.error("context not staged", error=str(error))
        return links, ready

    async def _rows(self, callers: list[Caller]) -> Sequence[CustomerRows | None]:
        """One damaged run must not hold up every other caller."""
        try:
            return await self.backend.store.customers([(c.tenant, c.customer) for c in callers]) if callers else []
        except BadRecord as error:
            if len(callers) == 1:
                log.error("context not staged", error=str(error))
                return [None]
        half = len(callers) // 2
        return [*await self._rows(callers[:half]), *await self._rows(callers[half:])]

    async def _stage(self, ready: list[Ready]) -> int:
        found = await load(self._loaders.values(), [(caller.tenant, caller.customer) for caller, _, _ in ready])
        values = []
        for (caller, ticket, assembled), loaded in zip(ready, found, strict=True):
            for result in loaded.values():
                metrics.LOADER_CALLS.labels(result if isinstance(result, str) else "ok").inc()
            if loaded:
                assembled.add(loaded)
            values.append((ticket, seal_staged(self.backend.keys, caller.tenant, caller.customer, assembled)))
        return await self.backend.hot.contexts.stage(values, STAGED_CONTEXT_SECONDS)
