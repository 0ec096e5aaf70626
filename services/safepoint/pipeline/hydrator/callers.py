"""Finds the customer that each contact seems to be from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from safepoint.core.customers.addresses import address_forms
from safepoint.core.customers.contacts import Contact
from safepoint.core.customers.links import event_link
from safepoint.core.customers.profiles import Profile, address_keys, profile_content
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse
from safepoint.core.log.keys import Keyring
from safepoint.core.ports import Backend
from safepoint.core.ports.contexts import ContactLink


@dataclass(slots=True)
class Arrival:
    """One contact event."""

    contact: Contact
    link: ContactLink  # The link names nobody until the customer is confirmed.
    address_keys: list[str]  # For each form of the address. There are none if the event names its customer.


@dataclass(slots=True)
class Caller:
    tenant: str
    customer: str
    arrivals: list[Arrival] = field(default_factory=list)

    def confirmed(self, profile: bytes | None) -> list[Arrival]:
        """Return the arrivals, less those from an address that `profile`, read after the look-up, no longer has."""
        owned = set(parse(Profile, profile).address_keys if profile else ())
        return [each for each in self.arrivals if each.contact.customer or owned.intersection(each.address_keys)]


def arrival_of(keys: Keyring, contact: Contact, source: str, region: str | None) -> Arrival:
    forms = [] if contact.customer else address_forms(contact.customer_address, region)
    hashes = [key for form in forms for key in address_keys(keys, contact.tenant, form)]
    return Arrival(contact, event_link(contact, source, hashes[0] if hashes else None), hashes)


async def find_callers(backend: Backend, arrivals: Sequence[Arrival]) -> list[Caller]:
    all_keys = list({key for arrival in arrivals for key in arrival.address_keys})
    owners = await _owners(backend, all_keys) if all_keys else {}
    callers: dict[tuple[str, str], Caller] = {}
    for arrival in arrivals:
        named = arrival.contact.customer
        found = {named} if named else {each for key in arrival.address_keys for each in owners.get(key, ())}
        if len(found) == 1:  # A shared address does not say who is calling.
            who = (arrival.contact.tenant, found.pop())
            callers.setdefault(who, Caller(*who)).arrivals.append(arrival)
    return list(callers.values())


async def _owners(backend: Backend, addresses: Sequence[str]) -> dict[str, list[str]]:
    """Return each address's customers. Raises `KeyMissing` for a key that an address may be hashed with."""
    found = await backend.store.customers_at(addresses)
    for raw in found.profile_of_each_key:
        with contextlib.suppress(BadRecord):
            profile_content(backend.keys, parse(Profile, raw))
    return found.customers
