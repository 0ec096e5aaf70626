"""From contacts to the customers that they seem to be from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from safepoint.core.codec import parse
from safepoint.core.customers.addresses import normal_address
from safepoint.core.customers.contacts import Contact
from safepoint.core.customers.profiles import Profile, address_keys, profile_content
from safepoint.core.errors import BadRecord
from safepoint.core.ports import Backend


@dataclass(slots=True)
class Caller:
    tenant: str
    customer: str
    # Each with the keys of the address that led here. There are none if it named the customer.
    contacts: list[tuple[Contact, list[str]]] = field(default_factory=list)

    def confirmed(self, profile: bytes | None) -> list[Contact]:
        """Less the contacts from an address that `profile`, which was read after the look-up, no longer has."""
        owned = set(parse(Profile, profile).address_keys if profile else ())
        return [contact for contact, keys in self.contacts if not keys or owned.intersection(keys)]


async def find_callers(backend: Backend, contacts: Sequence[Contact], region: str | None) -> list[Caller]:
    asked: list[tuple[Contact, list[str]]] = []
    for contact in contacts:
        if contact.customer:
            asked.append((contact, []))
        elif address := normal_address(contact.customer_address, region):
            asked.append((contact, address_keys(backend.keys, contact.tenant, address)))
    all_keys = list({key for _, keys in asked for key in keys})
    owners = await _owners(backend, all_keys) if all_keys else {}

    callers: dict[tuple[str, str], Caller] = {}
    for contact, keys in asked:
        found = {contact.customer} if contact.customer else {each for key in keys for each in owners.get(key, ())}
        if len(found) == 1:  # A shared address does not say who is calling.
            who = (contact.tenant, found.pop())
            callers.setdefault(who, Caller(*who)).contacts.append((contact, keys))
    return list(callers.values())


async def _owners(backend: Backend, addresses: Sequence[str]) -> dict[str, list[str]]:
    """Raises `KeyMissing` if this process lacks a key that an owner's address may be hashed with."""
    found = await backend.store.customers_at(addresses)
    for raw in found.profile_of_each_key:
        with contextlib.suppress(BadRecord):
            profile_content(backend.keys, parse(Profile, raw))
    return found.customers
