"""Asks the user's resolver whose an address is, with a deadline, a bound on calls at once, and a short cache."""

import asyncio
import logging
import math
from typing import Any, Literal
from uuid import UUID

from safepoint.common.tasks import Background
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.names import check_name, key_of
from safepoint.core.ports import Store
from safepoint.sdk.customers.loaders import Resolver

RESOLVED_CUSTOMERS_MAX = 1000
# Long enough for one contact's repeated events, and short enough that a number which changes hands is soon right.
RESOLVED_SECONDS = 60
_CACHED_MAX = 10_000
_LOG_INTERVAL_SECONDS = 10

_logger = logging.getLogger("safepoint")


class ResolverFailed(Unavailable):
    """The resolver gave no answer, so the address may or may not be a customer's."""

    def __init__(self, result: Literal["timeout", "error"], cause: str) -> None:
        super().__init__(
            f"The resolver failed ({cause}), so it is not known whose the address is. "
            "Check the system that it asks, then try again."
        )
        self.result = result


class ResolverCalls:
    """One event loop's calls to a resolver. Look-ups of one address that overlap share a call."""

    def __init__(self, resolver: Resolver, store: Store, background: Background) -> None:
        self._resolver = resolver
        self._store = store
        self._background = background
        self._turns = asyncio.Semaphore(resolver.concurrency)
        self._asking: dict[str, asyncio.Task[list[str] | ResolverFailed]] = {}
        self._cached: dict[str, list[str]] = {}  # By a hash of the address.
        self._logged_at = -math.inf

    async def customers(self, tenant: str, address: str) -> list[str]:
        """Return the address's customers, or raise `Unavailable`."""
        key = key_of(tenant, address)
        if cached := self._cached.get(key):
            if not await self._any_erased(tenant, cached):
                return cached
            self._cached.pop(key, None)
        if (asking := self._asking.get(key)) is None:
            asking = self._asking[key] = self._background.start(self._ask_and_cache(key, tenant, address))
            asking.add_done_callback(lambda _: self._asking.pop(key))
        if isinstance(answer := await asyncio.shield(asking), ResolverFailed):
            raise answer
        return answer

    async def _any_erased(self, tenant: str, customers: list[str]) -> bool:
        """Ask Postgres, as the erasure was another process's."""
        statuses = await self._store.erasure_statuses([customer_key(tenant, each) for each in customers])
        return any(status.erased_at is not None for status in statuses.values())

    async def _ask_and_cache(self, key: str, tenant: str, address: str) -> list[str] | ResolverFailed:
        loop, answer = asyncio.get_running_loop(), await self._ask(tenant, address)
        if isinstance(answer, ResolverFailed):
            if loop.time() >= self._logged_at + _LOG_INTERVAL_SECONDS:
                self._logged_at = loop.time()
                _logger.warning("%s", answer)
        elif answer and len(self._cached) < _CACHED_MAX:  # "Nobody" is not kept: the caller may be signing up.
            self._cached[key] = answer
            loop.call_later(RESOLVED_SECONDS, self._cached.pop, key, None)
        return answer

    async def _ask(self, tenant: str, address: str) -> list[str] | ResolverFailed:
        seconds = self._resolver.timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._turns.acquire()
        except TimeoutError:
            return ResolverFailed("timeout", f"{self._resolver.concurrency:,} earlier calls were still running")
        # A task of its own, so that the deadline holds even if the resolver is slow to be cancelled.
        call = asyncio.create_task(self._call(tenant, address))
        call.add_done_callback(lambda _: self._turns.release())
        try:
            await asyncio.wait([call], timeout=seconds)
        finally:
            late = call.cancel()
        if late:
            return ResolverFailed("timeout", f"no answer in {seconds:g} s")
        return ResolverFailed("error", "it was cancelled") if call.cancelled() else call.result()

    async def _call(self, tenant: str, address: str) -> list[str] | ResolverFailed:
        resolver = self._resolver
        try:
            returned = await (resolver.fn(address) if resolver.tenant else resolver.fn(address, tenant=tenant))
        except Exception as error:  # Its text may quote a customer.
            return ResolverFailed("error", f"it raised {type(error).__name__}")
        several = isinstance(returned, list | tuple | set | frozenset)
        found = returned if several else [] if returned is None else [returned]
        if len(found) > RESOLVED_CUSTOMERS_MAX:
            return ResolverFailed("error", f"it returned over {RESOLVED_CUSTOMERS_MAX:,} customers")
        try:
            return sorted(set(map(_customer_id, found)))
        except InvalidArgument:
            return ResolverFailed("error", "it must return a customer's id, a list of ids, or None")


def _customer_id(value: Any) -> str:
    """Return an id as text. A database's key is often a whole number or a UUID."""
    return check_name(str(value) if type(value) is int or isinstance(value, UUID) else value, "customer")
