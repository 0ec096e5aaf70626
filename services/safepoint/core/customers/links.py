"""Which customer a contact is from. Its events may repeat and come in any order, and give the same answer."""

from collections.abc import Sequence

import orjson

from safepoint.core.customers.contacts import Contact, contact_key
from safepoint.core.customers.profiles import customer_key
from safepoint.core.keys import Keyring
from safepoint.core.ports.contexts import ContactLink


def new_link(keys: Keyring, contact: Contact, customer: str) -> ContactLink:
    tenant, contact_id = contact.tenant, contact.contact_id
    value = keys.encrypt(orjson.dumps({"customer": customer}), "link", tenant, contact_id)
    return ContactLink(
        contact_key(tenant, contact_id), customer_key(tenant, customer), contact.customer is not None, value
    )


def linked_customer(keys: Keyring, tenant: str, contact_id: str, links: Sequence[ContactLink]) -> str | None:
    """A customer whom the sender named outranks one found by address. Two of one rank are nobody."""
    best = [link for link in links if link.named] or links
    if len(best) != 1:
        return None
    return str(orjson.loads(keys.decrypt(best[0].value, "link", tenant, contact_id))["customer"])
