"""The profiles topic. A message has a header that the persister can store without a key, and the content."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import orjson
from pydantic import BaseModel, Field

from safepoint.core.customers.addresses import address_forms
from safepoint.core.log.codec import parse, validate
from safepoint.core.log.keys import Keyring, key_label_of
from safepoint.core.log.records import Hash, Instant, Name
from safepoint.core.names import hash_of, key_of
from safepoint.core.ports import ProfileRow

# How many of a customer's profiles the persister knows by id. It knows a copy of an earlier one by its time.
_VERSIONS_KEPT = 32
_NO_VERSION = "0" * 32


class ProfileContent(BaseModel):
    addresses: list[str]  # Normalised. Kept so that they can be hashed again under a new key.
    fields: dict[str, Any]


class Profile(BaseModel):
    """A message on the profiles topic. It replaces the customer's profile."""

    v: Literal[1]
    id: Hash | None = Field(None, description="Unique to this version of the profile, so that a late copy is ignored.")
    replaces: Hash | None = Field(
        None, description="The id of the version that this was made from. It is ignored if another has come since."
    )
    tenant: Name
    customer: Name
    at: Instant
    address_keys: list[Hash]
    content: dict[str, Any] | str  # A `ProfileContent`, which is a string if it is encrypted.

    @property
    def key_label(self) -> str | None:
        return key_label_of(orjson.dumps(self.content)) if isinstance(self.content, str) else None


def customer_key(tenant: str, customer: str) -> str:
    return key_of("customer", tenant, customer)


def address_keys(keys: Keyring, tenant: str, address: str) -> list[str]:
    """Return every key that a normalised address may be stored under. New profiles use the first."""
    return keys.hashes("address", tenant, address)


def lookup_keys(keys: Keyring, tenant: str, address: str | None, region: str | None) -> list[str]:
    """Return every key under which a profile may hold an address, however it is spelled. A withheld one has none."""
    return [key for form in address_forms(address, region) for key in address_keys(keys, tenant, form)]


def seal_profile(
    keys: Keyring,
    tenant: str,
    customer: str,
    at: int,
    addresses: Sequence[str],
    fields: dict[str, Any],
    replaces: str | None = None,
) -> bytes:
    hashes = [address_keys(keys, tenant, address)[0] for address in addresses]
    encrypted = keys.encrypt(orjson.dumps({"addresses": addresses, "fields": fields}), "profile", tenant, customer)
    content = orjson.Fragment(encrypted)
    header = {"v": 1, "tenant": tenant, "customer": customer, "at": at, "address_keys": hashes}
    if replaces is not None:
        header["replaces"] = replaces
    version = hash_of(orjson.dumps([header, content]))
    return orjson.dumps(header | {"id": version, "content": content})


def latest_version(versions: Mapping[str, int]) -> str:
    """Return what a profile that is made from the stored one `replaces`."""
    return next(reversed(list(versions)), _NO_VERSION)


def is_late_copy(profile: Profile, versions: Mapping[str, int]) -> bool:
    """Whether the profile was stored before, or was made from a version that has been replaced.

    Time decides only where ids cannot, as senders' clocks differ.
    """
    if profile.id in versions or (versions and profile.replaces not in (None, latest_version(versions))):
        return True
    may_be_unlisted = profile.id is None or len(versions) >= _VERSIONS_KEPT
    return may_be_unlisted and profile.at < min(versions.values(), default=0)


def versions_after(profile: Profile, versions: Mapping[str, int]) -> dict[str, int]:
    """Return the customer's latest versions, oldest first, once this profile is stored."""
    latest = [*versions.items(), *([(profile.id, profile.at)] if profile.id else [])]
    return dict(latest[-_VERSIONS_KEPT:])


def profile_content(keys: Keyring, profile: Profile) -> ProfileContent:
    if isinstance(profile.content, dict):
        return validate(ProfileContent, profile.content)
    plain = keys.decrypt(orjson.dumps(profile.content), "profile", profile.tenant, profile.customer)
    return parse(ProfileContent, plain)


def profile_row(profile: Profile, raw: bytes) -> ProfileRow:
    key = customer_key(profile.tenant, profile.customer)
    return ProfileRow(key, profile.tenant, profile.customer, profile.address_keys, profile.key_label, raw)


def reencrypt_profile(keys: Keyring, raw: bytes) -> ProfileRow:
    """Return a stored profile encrypted with the ring's first key, and with its addresses hashed by that key."""
    old = parse(Profile, raw)
    content = profile_content(keys, old)
    new = seal_profile(keys, old.tenant, old.customer, old.at, content.addresses, content.fields)
    return profile_row(parse(Profile, new), new)
