"""`sp.profiles` and `sp.contacts`."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar, overload

import orjson

from safepoint.common.tasks import finish_all
from safepoint.core.conversation.ids import check_conversation_name
from safepoint.core.customers.addresses import normal_address
from safepoint.core.customers.contacts import (
    CONTACT_ENDED,
    CONTACT_STARTED,
    SDK_SOURCE,
    Contact,
    ContactEnd,
    contact_data,
    contact_key,
)
from safepoint.core.customers.context import STORED_PARTS, Context
from safepoint.core.customers.links import event_link, find_match, is_undecided, links_key, pending
from safepoint.core.customers.profiles import customer_key, seal_profile
from safepoint.core.errors import BadRecord, InvalidArgument, StateTooLarge, Unavailable
from safepoint.core.limits import LARGE_RECORD_BYTES, RECORD_BYTES_MAX
from safepoint.core.names import check_name
from safepoint.core.ports import Backend, Topic
from safepoint.core.ports.contexts import ContactLink, ContextChange
from safepoint.core.state.values import through_json
from safepoint.core.times import Duration, seconds, to_datetime
from safepoint.sdk.connection import Calls, Connection
from safepoint.sdk.customers.context import read_context, read_hint
from safepoint.sdk.customers.loaders import Loader, LoaderFunction, Loaders, Resolver, takes_tenant

Function = TypeVar("Function", bound=LoaderFunction)

ADDRESSES_MAX = 1000
# The hydrator's next batch waits for its slowest loader, and a caller for the resolver.
_LOADER_SECONDS_MAX = 10
_POLL_SECONDS = 0.02
# Sending a contact needs only Kafka, so it waits no longer than this for Redis.
_LINK_SECONDS_MAX = 0.25


class Profiles(Calls):
    def __init__(self, connected: Callable[[], Connection], tenant: str, loaders: Loaders) -> None:
        super().__init__(connected, tenant)
        self._loaders = loaders

    async def put(
        self,
        customer: str,
        profile: Mapping[str, Any] | None = None,
        /,
        *,
        addresses: Iterable[str] = (),
        tenant: str | None = None,
        **fields: Any,
    ) -> None:
        """Replace a customer's profile. A contact from one of `addresses` stages this customer's context.

        Give its fields by name, or in a dict after `customer`, where they may have any name.
        """
        if "address" in fields:
            raise InvalidArgument(
                "For a phone number or an email address, use `addresses=[...]`. "
                'For a field of that name, pass a dict: `put(customer, {"address": ...})`.'
            )
        if "profile" in fields:
            raise InvalidArgument("Pass a dict of fields by position: `put(customer, {...})`.")
        if profile is not None and not isinstance(profile, Mapping):
            raise InvalidArgument("A profile must be a dict of fields.")
        fields = {**(profile or {}), **fields}
        await replace_profile(self._connected(), self._tenant(tenant), customer, fields, addresses)

    def loader(self, name: str, *, timeout: Duration = 1, concurrency: int = 100) -> Callable[[Function], Function]:
        """Register `async def fn(customer)`, which returns more of a profile's fields, or None.

        It serves this client's tenant, or every tenant if it has a `tenant` parameter. If it raises or passes
        `timeout`, `context.missing` has its name. A hydrator makes at most `concurrency` calls to it at once.
        """
        if check_name(name, "loader's name") in (*STORED_PARTS, *self._loaders.by_name):
            raise InvalidArgument(f"A loader or a part of the context is already named {name!r}. Choose another name.")
        bounds = _checked_bounds(timeout, concurrency)

        def register(fn: Function) -> Function:
            tenant = None if takes_tenant(fn, f"the loader {name!r}", "customer") else self._default_tenant
            self._loaders.by_name[name] = Loader(name, fn, tenant, *bounds)
            return fn

        return register

    @overload
    def resolver(self, fn: Function, /) -> Function: ...

    @overload
    def resolver(self, /, *, timeout: Duration = ..., concurrency: int = ...) -> Callable[[Function], Function]: ...

    def resolver(
        self, fn: Function | None = None, /, *, timeout: Duration = 2, concurrency: int = 100
    ) -> Function | Callable[[Function], Function]:
        """Register `async def fn(address)`, which returns the id of the address's customer, a list of ids, or None.

        It is asked about each address that no profile has: a phone number in E.164, or an e-mail address in lower
        case. It serves this client's tenant, or every tenant if it has a `tenant` parameter.
        """
        bounds = _checked_bounds(timeout, concurrency)

        def register(fn: Function) -> Function:
            tenant = None if takes_tenant(fn, "the resolver", "address") else self._default_tenant
            if self._loaders.resolver is not None:
                raise InvalidArgument("This client has a resolver already. Have that one ask each of your systems.")
            self._loaders.resolver = Resolver(fn, tenant, *bounds)
            return fn

        return register if fn is None else register(fn)

    async def find(self, address: str, *, tenant: str | None = None) -> list[str]:
        """Return the ids of the customers who have this phone number or e-mail address, however it is spelled.

        It asks the profiles, and the resolver if none has it. If either fails, this raises `Unavailable`, so an empty
        list means nobody. An address is no proof of who is calling.
        """
        if not isinstance(address, str):
            raise InvalidArgument("The address must be a string.")
        checked = address and check_name(address, "address")
        return await self._connected().finder.find(self._tenant(tenant), checked)


def _checked_bounds(timeout: Duration, concurrency: int) -> tuple[float, int]:
    if not 0 < (timeout_seconds := seconds(timeout, "timeout")) <= _LOADER_SECONDS_MAX:
        raise InvalidArgument(f"`timeout` must be above 0 and at most {_LOADER_SECONDS_MAX} s.")
    if type(concurrency) is not int or concurrency < 1:
        raise InvalidArgument("`concurrency` must be a whole number, from 1.")
    return timeout_seconds, concurrency


async def replace_profile(
    connection: Connection, tenant: str, customer: str, fields: Mapping[str, Any], addresses: Iterable[str]
) -> None:
    backend, key = connection.backend, customer_key(tenant, check_name(customer, "customer"))
    normal = _normal_addresses(addresses, connection.phone_region)
    raw = await profile_message(backend, tenant, customer, backend.now(), normal, through_json(fields, "profile"))
    partition = await backend.log.partition_of(Topic.PROFILES, key.encode())
    offset = await backend.log.append(Topic.PROFILES, key.encode(), raw)
    await backend.hot.contexts.invalidate([ContextChange(key, (Topic.PROFILES, partition), offset)])
    await connection.persisted(Topic.PROFILES, {partition: offset + 1})


async def profile_message(
    backend: Backend,
    tenant: str,
    customer: str,
    at: int,
    addresses: Sequence[str],
    fields: dict[str, Any],
    replaces: str | None = None,
) -> bytes:
    """Return a profile as the log takes it, or raise if it is too large. The addresses are normalised already."""
    _check_address_count(addresses)
    raw = seal_profile(backend.keys, tenant, customer, at, addresses, fields, replaces)
    if len(raw) > LARGE_RECORD_BYTES and not backend.log.has_fresh_limits():
        await backend.log.refresh_limits()
    if len(raw) > (limit := min(RECORD_BYTES_MAX, backend.log.value_bytes_max(Topic.PROFILES))):
        raise StateTooLarge(len(raw), limit)
    return raw


def _check_address_count(addresses: Sequence[str]) -> None:
    if len(addresses) > ADDRESSES_MAX:
        raise InvalidArgument(f"A profile may have {ADDRESSES_MAX:,} addresses, and this one has {len(addresses):,}.")


def _normal_addresses(addresses: Iterable[str], region: str | None) -> list[str]:
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        raise InvalidArgument("`addresses` must be a list of strings.")
    _check_address_count(given := list(addresses))
    normal = (normal_address(check_name(address, "address"), region) for address in given)
    return list(dict.fromkeys(filter(None, normal)))


class Contacts(Calls):
    async def send(
        self,
        contact_id: str,
        *,
        address: str | None = None,
        customer: str | None = None,
        channel: str = "voice",
        at: datetime | None = None,
        source: str = SDK_SOURCE,
        tenant: str | None = None,
    ) -> None:
        """Announce a contact that began `at`, or now, so that the hydrator stages its customer's context.

        Give `customer` only for a caller who has been verified. `source` is the system that made up `contact_id`.
        """
        contact = Contact(
            contact_id=check_name(contact_id, "contact id"),
            customer_address=None if address in (None, "") else check_name(address, "address"),
            customer=None if customer is None else check_name(customer, "customer"),
            channel=check_name(channel, "channel"),
            tenant=self._tenant(tenant),
        )
        await finish_all(
            self._publish(CONTACT_STARTED, contact, at, source), self._link_early(pending(event_link(contact, source)))
        )

    async def end(
        self,
        contact_id: str,
        *,
        conversation: str,
        conversation_id: str | None = None,
        at: datetime | None = None,
        source: str = SDK_SOURCE,
        tenant: str | None = None,
    ) -> None:
        """Announce that a contact ended `at`, or now, so that the hydrator ends its conversation.

        That is the one named `conversation` whose id is `conversation_id`, or else the contact's. If the customer has
        sent a message since `at`, it goes on.
        """
        end = ContactEnd(
            contact_id=check_name(contact_id, "contact id"),
            conversation=check_conversation_name(conversation),
            conversation_id=None if conversation_id is None else check_name(conversation_id, "conversation's id"),
            tenant=self._tenant(tenant),
        )
        await self._publish(CONTACT_ENDED, end, at, source)

    def _publish(self, sort: str, data: Contact | ContactEnd, at: datetime | None, source: str) -> Awaitable[int]:
        """Check the arguments at once, and return the write."""
        backend = self._connected().backend
        if at is not None and (not isinstance(at, datetime) or at.utcoffset() is None):
            raise InvalidArgument("`at` must be a datetime with a time zone.")
        event = {
            "specversion": "1.0",
            "id": secrets.token_hex(16),
            "source": check_name(source, "source"),
            "type": sort,
            "time": (at or to_datetime(backend.now())).isoformat(),
            "data": contact_data(backend.keys, data),
        }
        key, headers = contact_key(data.tenant, data.contact_id), [("content-type", b"application/cloudevents+json")]
        return backend.log.append(Topic.CONTACTS, key.encode(), orjson.dumps(event), headers)

    async def _link_early(self, link: ContactLink) -> None:
        """Tell Redis of the event ahead of the hydrator, which will too.

        Until Redis knows of it, a reader would be given the customer of an earlier contact with the same id.
        """
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_LINK_SECONDS_MAX):
                await self._connected().backend.hot.contexts.link([link])

    async def context(
        self,
        contact_id: str,
        *,
        wait: Duration = 0,
        source: str | None = None,
        address: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Return a contact's context, waiting up to `wait` for the hydrator to find its customer.

        It has content only if the contact named its customer. If an address led to them, `customer` is a hint: verify
        the caller, call `run.identify`, and read `run.context()`. `source` picks among systems that use the same id.
        Given the caller's `address`, this looks it up itself if the hydrator has found nobody.
        """
        connection, tenant, loop = self._connected(), self._tenant(tenant), asyncio.get_running_loop()
        backend, key = connection.backend, links_key(tenant, check_name(contact_id, "contact id"))
        if source is not None:
            check_name(source, "source")
        if address not in (None, ""):
            check_name(address, "address")
        deadline, match, undecided = loop.time() + seconds(wait, "wait"), None, True
        with contextlib.suppress(Unavailable, BadRecord):
            while True:
                links = await backend.hot.contexts.linked(key)
                match = find_match(backend.keys, tenant, contact_id, links, source)
                if match or loop.time() >= deadline:
                    undecided = not match and is_undecided(links, source)
                    break
                await asyncio.sleep(_POLL_SECONDS)
        if match and match.named:
            return await read_context(connection, tenant, match.customer)
        customer = match.customer if match else None
        if customer is None and address:
            try:
                found = await connection.finder.find(tenant, address)
                customer, undecided = found[0] if len(found) == 1 else None, False
            except Unavailable:
                undecided = True
        return await read_hint(connection, tenant, customer, undecided=undecided)
