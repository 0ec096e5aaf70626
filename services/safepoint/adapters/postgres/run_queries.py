"""Chooses the query that lists runs for a filter, so that a page costs the same however many runs there are."""

from typing import Any

import orjson

from safepoint.adapters.postgres.database import FIRST_KEY
from safepoint.core.ports import RunFilter

_NEVER = 2**63 - 1


def runs_query(where: RunFilter) -> tuple[str, tuple[Any, ...]]:
    """Return the query's name and its arguments."""
    labels = orjson.dumps(dict(where.labels)).decode() if where.labels else None
    broad = (where.status, where.agent, where.outcome)
    # Each of these selects few runs, by an index of its own.
    narrow = (where.customer, where.among, where.with_open_effects, where.open_only, where.linked_to)
    if where.tenant and (labels or sum(map(bool, broad)) > 1) and not any(narrow) and where.origins is None:
        end = (_NEVER if where.until is None else where.until, FIRST_KEY)
        start = min(where.before or end, end)
        return "intersected_runs", (where.tenant, *broad, labels, where.since or 0, *start, where.limit)
    filters = (where.tenant, where.status, where.customer, where.agent, where.open_only, where.with_open_effects)
    page, period = (*(where.before or (None, None)), where.limit), (where.since, where.until)
    among = (where.among.keys, where.among.customers, where.among.customer_keys) if where.among else (None,) * 3
    return "runs", (*filters, *page, where.origins, where.linked_to, *period, where.outcome, labels, *among)
