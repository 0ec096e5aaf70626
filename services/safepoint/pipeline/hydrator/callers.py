"""Finds the customer that each contact seems to be from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from safepoint.core.customers.contacts import Contact
from safepoint.core.customers.links import event_link
from safepoint.core.customers.profiles import Profile, lookup_keys
from safepoint.core.log.codec import parse
from safepoint.core.log.keys import Keyring
from safepoint.core.ports import Backend
from safepoint.core.ports.contexts import ContactLink
from safepoint.sdk.customers.finding import stored_owners


@dataclass(slots=True, eq=False)
class Arrival:
    """One contact event."""

    contact: Contact
    link: ContactLink  # The link names nobody until the customer is confirmed.
    address_keys: list[str]  # For each form of the address. There are none if the event names its customer.
    resolved: list[str] | None = None  # The resolver's answer, once it has given one.


@dataclass(slots=True)
class Caller:
    tenant: str
    customer: str
    arrivals: list[Arrival] = field(default_factory=list)

    def confirmed(self, profile: bytes | None) -> list[Arrival]:
        """Return the arrivals, less those found by an address that `profile`, read afterwards, no longer has."""
        owned = set(parse(Profile, profile).address_keys if profile else ())
        return [
            each
            for each in self.arrivals
            if each.contact.customer or each.resolved or owned.intersection(each.address_keys)
        ]


def arrival_of(keys: Keyring, contact: Contact, source: str, region: str | None) -> Arrival:
    hashes = [] if contact.customer else lookup_keys(keys, contact.tenant, contact.customer_address, region)
    return Arrival(contact, event_link(contact, source, hashes[0] if hashes else None), hashes)


async def find_callers(backend: Backend, arrivals: Sequence[Arrival]) -> tuple[list[Caller], list[Arrival]]:
    """Return the callers, and the arrivals for the resolver: those from an address that no profile has."""
    all_keys = list({key for arrival in arrivals if arrival.resolved is None for key in arrival.address_keys})
    owners = await stored_owners(backend, all_keys) if all_keys else {}
    callers: dict[tuple[str, str], Caller] = {}
    unknown: list[Arrival] = []
    for arrival in arrivals:
        named = arrival.contact.customer
        stored = (each for key in arrival.address_keys for each in owners.get(key, ()))
        found = {named} if named else set(arrival.resolved or stored)
        if len(found) == 1:  # A shared address does not say who is calling.
            who = (arrival.contact.tenant, found.pop())
            callers.setdefault(who, Caller(*who)).arrivals.append(arrival)
        elif not found and arrival.address_keys and arrival.resolved is None:
            unknown.append(arrival)
    return list(callers.values()), unknown
