"""Turns a batch of contact events into staged contexts, with two queries and one Redis pipeline."""

from collections.abc import Sequence

from safepoint.core.codec import validate
from safepoint.core.customers import (
    CONTACT_STARTED,
    Contact,
    address_key,
    assemble_context,
    customer_key,
    read_cloud_event,
)
from safepoint.core.errors import BadRecord
from safepoint.core.limits import STAGED_CONTEXT_SECONDS
from safepoint.core.names import microseconds
from safepoint.core.ports import Message, Topic
from safepoint.runtime.handler import Handler
from safepoint.runtime.logs import log


class Hydrator(Handler):
    name = "hydrator"
    topics = (Topic.CONTACTS,)

    async def handle(self, messages: Sequence[Message]) -> None:
        contacts = [contact for _, contact in await self.parse(messages, self._arrival) if contact is not None]
        if customers := await self._customers(contacts):
            await self._stage(customers)

    async def _stage(self, customers: list[tuple[str, str]]) -> None:
        try:
            contexts = [assemble_context(rows, staged=True) for rows in await self.backend.store.customers(customers)]
        except BadRecord as error:  # One damaged run must not hold up every other caller.
            if len(customers) == 1:
                log.error("context not staged", error=str(error))
            else:
                for customer in customers:
                    await self._stage([customer])
            return
        await self.backend.hot.stage(
            [
                (customer_key(*customer), context.model_dump_json().encode(), STAGED_CONTEXT_SECONDS)
                for customer, context in zip(customers, contexts, strict=True)
            ]
        )

    def _arrival(self, message: Message) -> Contact | None:
        """None for other kinds of event, and for a contact so old that its context would have expired."""
        event = read_cloud_event(message)
        if event.type != CONTACT_STARTED:
            return None
        contact = validate(Contact, event.data)
        at = message.at if event.time is None else microseconds(event.time.timestamp())
        return contact if self.backend.now() - at < microseconds(STAGED_CONTEXT_SECONDS) else None

    async def _customers(self, contacts: list[Contact]) -> list[tuple[str, str]]:
        customers = {(contact.tenant, contact.customer) for contact in contacts if contact.customer}
        tenants = {
            address_key(contact.tenant, contact.customer_address): contact.tenant
            for contact in contacts
            if contact.customer_address and not contact.customer
        }
        if tenants:
            for address, owners in (await self.backend.store.customers_at(list(tenants))).items():
                if len(owners) == 1:  # A shared address does not say who is calling.
                    customers.add((tenants[address], owners[0]))
        return sorted(customers)
