"""Calls the user's own sources of profile fields, such as a CRM."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from safepoint.core.errors import InvalidArgument
from safepoint.core.state.values import through_json

LoaderFunction = Callable[..., Awaitable[Any]]
Failure = Literal["timeout", "error"]
# What each loader that was called gave for one customer, by name.
Loaded = dict[str, dict[str, Any] | Failure]

LOADED_BYTES_MAX = 1024 * 1024

_logger = logging.getLogger("safepoint")


@dataclass(frozen=True, slots=True)
class Loader:
    name: str
    fn: LoaderFunction
    tenant: str | None  # None if it takes the tenant, and so serves all.
    timeout_seconds: float
    concurrency: int


@dataclass(frozen=True, slots=True)
class Resolver:
    fn: LoaderFunction
    tenant: str | None  # As a loader's.
    timeout_seconds: float
    concurrency: int


@dataclass(slots=True)
class Loaders:
    """A client's loaders, and its resolver, which goes wherever they do."""

    by_name: dict[str, Loader] = field(default_factory=dict)
    resolver: Resolver | None = None


def takes_tenant(fn: LoaderFunction, what: str, argument: str) -> bool:
    parameters = list(inspect.signature(fn).parameters.values()) if inspect.iscoroutinefunction(fn) else []
    required = [each for each in parameters[1:] if each.default is each.empty and each.name != "tenant"]
    if not parameters or required:
        raise InvalidArgument(f"Define {what} as `async def fn({argument})` or `fn({argument}, tenant)`.")
    return any(each.name == "tenant" for each in parameters[1:])


def serving(loaders: Loaders, tenant: str) -> list[Loader]:
    return [each for each in loaders.by_name.values() if each.tenant in (None, tenant)]


async def load(loaders: Iterable[Loader], customers: Sequence[tuple[str, str]]) -> list[Loaded]:
    """Call the loaders for each tenant and customer. A call that queues for longer than its timeout is not made."""
    found: list[Loaded] = [{} for _ in customers]
    if columns := {each.name: _load_each(each, customers) for each in loaders}:
        for name, column in zip(columns, await asyncio.gather(*columns.values()), strict=True):
            for loaded, result in zip(found, column, strict=True):
                if result is not None:
                    loaded[name] = result
    return found


async def _load_each(loader: Loader, customers: Sequence[tuple[str, str]]) -> list[dict[str, Any] | Failure | None]:
    loop, turns = asyncio.get_running_loop(), asyncio.Semaphore(loader.concurrency)
    last_turn_at = loop.time() + loader.timeout_seconds
    causes: set[str] = set()

    async def one(tenant: str, customer: str) -> dict[str, Any] | Failure | None:
        if loader.tenant not in (None, tenant):
            return None
        waits = turns.locked()
        async with turns:
            return None if waits and loop.time() >= last_turn_at else await _call(loader, tenant, customer, causes)

    results = await asyncio.gather(*(one(*each) for each in customers))
    if causes:
        _logger.warning("The loader %r failed: %s.", loader.name, ", ".join(sorted(causes)))
    return results


async def _call(loader: Loader, tenant: str, customer: str, causes: set[str]) -> dict[str, Any] | Failure:
    # A task of its own, so that the deadline holds even if the loader is slow to be cancelled.
    task = asyncio.create_task(_fetch(loader, tenant, customer))
    try:
        await asyncio.wait([task], timeout=loader.timeout_seconds)
    finally:
        late = task.cancel()
    if late:
        causes.add(f"no answer in {loader.timeout_seconds:g} s")
        return "timeout"
    result = "cancelled" if task.cancelled() else task.result()
    if isinstance(result, str):
        causes.add(result)
        return "error"
    return result


async def _fetch(loader: Loader, tenant: str, customer: str) -> dict[str, Any] | str:
    """Return the fields, or why there are none. An exception's text may quote a customer, so only its type is given."""
    try:
        returned = await (loader.fn(customer) if loader.tenant else loader.fn(customer, tenant=tenant))
        fields = {} if returned is None else through_json(returned, loader.name)
    except Exception as error:
        return type(error).__name__
    if not isinstance(fields, dict):
        return "it must return a dict, a model or None"
    return fields if len(orjson.dumps(fields)) <= LOADED_BYTES_MAX else f"it returned over {LOADED_BYTES_MAX:,} bytes"
