"""Decides what a profile is once a customer's rows are laid over it."""

from collections.abc import Collection, Mapping
from typing import Any

from safepoint.admin.profile_import.cells import SEPARATOR
from safepoint.admin.profile_import.columns import address_kind
from safepoint.admin.profile_import.spool import Entry
from safepoint.core.customers.addresses import normal_address
from safepoint.core.customers.profiles import ProfileContent


def merged(stored: ProfileContent, entry: Entry, address_fields: Collection[str], region: str | None) -> ProfileContent:
    """Return the profile with the entry's fields and addresses, and all else that it had.

    A column of addresses is a field too. So when a customer's number changes, the old one is known and is dropped,
    unless another field still has it. Otherwise its next owner would be taken for this customer.
    """
    shown = {name: SEPARATOR.join(addresses) for name, addresses in entry.addresses.items()}
    fields = stored.fields | entry.fields | shown
    replaced = {name: stored.fields.get(name) for name in shown if stored.fields.get(name) != shown[name]}
    if dropped := _addresses_in(replaced, region):
        held = {name: value for name, value in fields.items() if name in address_fields or address_kind(name)}
        dropped -= _addresses_in(held, region)
    kept = [each for each in stored.addresses if each not in dropped]
    added = [each for addresses in entry.addresses.values() for each in addresses.values()]
    return ProfileContent(addresses=list(dict.fromkeys(kept + added)), fields=fields)


def _addresses_in(fields: Mapping[str, Any], region: str | None) -> set[str | None]:
    texts = (value for value in fields.values() if isinstance(value, str))
    return {normal_address(each, region) for text in texts for each in text.split(SEPARATOR)}
