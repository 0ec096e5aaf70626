"""Finds whose an address is: from the stored profiles, or else from the user's resolver."""

import contextlib
from collections.abc import Sequence

from safepoint.common.tasks import Background, finish_all
from safepoint.core.customers.addresses import resolver_forms
from safepoint.core.customers.profiles import Profile, lookup_keys, profile_content
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse
from safepoint.core.ports import Backend
from safepoint.sdk.customers.loaders import Loaders
from safepoint.sdk.customers.resolving import ResolverCalls


class Finder:
    def __init__(self, backend: Backend, loaders: Loaders, region: str | None, background: Background) -> None:
        self._backend = backend
        self._loaders = loaders
        self._region = region
        self._background = background
        self._calls: ResolverCalls | None = None  # A resolver may be registered after the client connects.

    async def find(self, tenant: str, address: str) -> list[str]:
        """Return the address's customers in order of id. Raises `Unavailable` if that cannot be known."""
        if not (keys := lookup_keys(self._backend.keys, tenant, address, self._region)):
            return []
        owners = await stored_owners(self._backend, keys)
        return sorted({each for found in owners.values() for each in found}) or await self.resolve(tenant, address)

    def has_resolver(self, tenant: str) -> bool:
        resolver = self._loaders.resolver
        return resolver is not None and resolver.tenant in (None, tenant)

    async def resolve(self, tenant: str, address: str | None) -> list[str]:
        """Return the customers that the resolver has under any spelling of the address."""
        if (resolver := self._loaders.resolver) is None or not self.has_resolver(tenant):
            return []
        calls = self._calls = self._calls or ResolverCalls(resolver, self._backend.store, self._background)
        answers = await finish_all(*(calls.customers(tenant, form) for form in resolver_forms(address, self._region)))
        return sorted({each for answer in answers for each in answer})


async def stored_owners(backend: Backend, address_keys: Sequence[str]) -> dict[str, list[str]]:
    """Return each address's customers. Raises `KeyMissing` for a key that an address may be hashed with."""
    found = await backend.store.customers_at(address_keys)
    for raw in found.profile_of_each_key:
        with contextlib.suppress(BadRecord):
            profile_content(backend.keys, parse(Profile, raw))
    return found.customers
