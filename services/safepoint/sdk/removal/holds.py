"""Whose run it is, and whether they are under a legal hold, as far as Postgres has stored the log."""

from collections.abc import Iterable

from safepoint.core.customers.profiles import customer_key
from safepoint.core.head import Head
from safepoint.core.ports import Backend, RunRow


async def owner_key(backend: Backend, run: RunRow) -> str | None:
    """The customer's key. A fork made before `identify` belongs to its origin's customer."""
    head, seen = run.head, set()
    while head.customer is None and head.origin and head.origin not in seen:
        seen.add(head.origin)
        origin = (await backend.store.heads([head.origin]))[1].get(head.origin, Head())
        head = origin if origin.root == head.origin_root else Head()
    return None if head.customer is None else customer_key(run.ref.tenant, head.customer)


async def held_customers(backend: Backend, keys: Iterable[str]) -> set[str]:
    return {key for key, standing in (await backend.store.standings(list(set(keys)))).items() if standing.on_hold}
