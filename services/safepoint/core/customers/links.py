"""Decides which customer a contact is from. Its events may repeat or come in any order, with the same result.

Two systems, or two channels of one, may each use a contact id for a different person. So the events are grouped by
source and channel, and the contact has a customer only if every group points to the same one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from safepoint.core.customers.contacts import SDK_SOURCE, Contact
from safepoint.core.customers.profiles import customer_key
from safepoint.core.log.keys import Keyring
from safepoint.core.names import key_of
from safepoint.core.ports.contexts import ContactLink

# A UUID, or a Twilio SID. No two systems make up the same one.
_UNIQUE_ID = re.compile(r"(?:[A-Z]{2})?[0-9a-fA-F]{32}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
# Enough to tell one contact's addresses apart, and too few to find an address from. A link outlasts an erasure.
_ADDRESS_DIGEST_CHARS = 5
# It ends the address of a link whose look-up has no answer yet. The answer is a second link, without it.
_PENDING = "?"


@dataclass(frozen=True, slots=True)
class Match:
    customer: str
    named: bool  # Every sender named the customer. Otherwise an address led to the customer, which proves nothing.


def links_key(tenant: str, contact_id: str) -> str:
    return key_of("links", tenant, contact_id)


def event_link(contact: Contact, source: str, address_key: str | None = None) -> ContactLink:
    """Return an event's link, which points to nobody yet."""
    key = links_key(contact.tenant, contact.contact_id)
    address = key_of(key, address_key)[:_ADDRESS_DIGEST_CHARS] if address_key else ""
    return ContactLink(key, key_of(source), key_of(contact.channel.lower()), address, contact.customer is not None)


def pending(link: ContactLink) -> ContactLink:
    """Return a link that says that the event's customer is not known yet, rather than that there is none."""
    return link if link.named else replace(link, address=link.address + _PENDING)


def is_undecided(links: Sequence[ContactLink], source: str | None = None) -> bool:
    """Whether a contact with no match may have a customer all the same, as a look-up is not over or has failed."""
    links = [link for link in links if source is None or link.source == key_of(source)]
    answers = [link for link in links if link.key or not (link.named or link.address.endswith(_PENDING))]

    def is_answered(link: ContactLink) -> bool:
        # A sender's own link has no digest, so any answer from its source and channel will do.
        return any(
            (each.source, each.channel, each.named) == (link.source, link.channel, link.named)
            and each.address.startswith(_digest(link))
            for each in answers
        )

    return not links or not all(map(is_answered, links))


def _digest(link: ContactLink) -> str:
    return link.address.removesuffix(_PENDING)


def with_customer(keys: Keyring, link: ContactLink, contact: Contact, customer: str) -> ContactLink:
    value = keys.encrypt(orjson.dumps({"customer": customer}), "link", contact.tenant, contact.contact_id)
    return replace(link, key=customer_key(contact.tenant, customer), value=value)


def find_match(
    keys: Keyring, tenant: str, contact_id: str, links: Sequence[ContactLink], source: str | None = None
) -> Match | None:
    """Return the customer that all of a contact's events agree on, or all those from `source`."""
    if source is not None:
        links = [link for link in links if link.source == key_of(source)]
    if _UNIQUE_ID.fullmatch(contact_id):
        # These events are about one contact. So the application may name the customer of a vendor's contact, and an
        # event that does not say who is calling contradicts nothing.
        named_by_sdk = [link for link in links if link.named and link.source == key_of(SDK_SOURCE)]
        links = named_by_sdk or [link for link in links if link.named or _digest(link)]
    groups: dict[tuple[str, str], list[ContactLink]] = {}
    for link in links:
        groups.setdefault((link.source, link.channel), []).append(link)
    chosen = list(filter(None, map(_choose, groups.values())))
    if len(chosen) != len(groups) or len({link.key for link in chosen}) != 1:
        return None
    customer = orjson.loads(keys.decrypt(chosen[0].value, "link", tenant, contact_id))["customer"]
    return Match(str(customer), all(link.named for link in chosen))


def _choose(group: Sequence[ContactLink]) -> ContactLink | None:
    """Return a link to the one customer that the events of one source and channel point to.

    A named customer outranks any address. Otherwise every address must lead to that customer.
    """
    deciding = [link for link in group if link.named] or [link for link in group if _digest(link)]
    found = [link for link in deciding if link.key]
    every_address_is_known = {link.address for link in found} == set(map(_digest, deciding))
    return found[0] if every_address_is_known and len({link.key for link in found}) == 1 else None
