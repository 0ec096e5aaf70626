"""Chooses the query that lists runs for a filter, so that a page costs the same however many runs there are."""

from typing import Any

import orjson

from safepoint.adapters.postgres.database import FIRST_KEY
from safepoint.core.ports import RunFilter
from safepoint.core.reports.traits import RUN_COUNTS, TOOL_COUNTS, Trait

_NEVER = 2**63 - 1


def runs_query(where: RunFilter) -> tuple[str, tuple[Any, ...]]:
    """Return the query's name and its arguments."""
    labels = orjson.dumps(dict(where.labels)).decode() if where.labels else None
    broad = (where.status, where.agent, where.outcome)
    # Each of these selects few runs, by an index of its own.
    open_only = where.open_only or where.having is Trait.OPEN
    narrow = (where.customer, where.among, where.with_open_effects, open_only, where.linked_to)
    # These have no index, which would slow every batch. They read the period's runs until the page is full.
    figures = (where.without_label, _tally_path(where), where.having, where.reply_ms_min)
    is_intersection = not any(narrow) and where.origins is None and all(each is None for each in figures)
    if where.tenant and (labels or sum(map(bool, broad)) > 1) and is_intersection:
        kinds = (where.forks, where.moved)
        return "intersected_runs", (where.tenant, *broad, labels, *period_left(where), where.limit, *kinds)
    filters = (where.tenant, where.status, where.customer, where.agent, open_only, where.with_open_effects)
    page, period = (*(where.before or (None, None)), where.limit), (where.since, where.until)
    among = (where.among.keys, where.among.customers, where.among.customer_keys) if where.among else (None,) * 3
    others = (
        where.origins,
        where.linked_to,
        *period,
        where.outcome,
        labels,
        *among,
        where.forks,
        *figures,
        where.moved,
    )
    return "runs", (*filters, *page, *others)


def period_left(where: RunFilter) -> tuple[int, int, str]:
    """Return the period's start, and the creation time and key that the page's runs come before."""
    end = (_NEVER if where.until is None else where.until, FIRST_KEY)
    return where.since or 0, *min(where.before or end, end)


def _tally_path(where: RunFilter) -> str | None:
    """Return the JSON path that must match a run's tally, or None if the filter asks nothing of it."""
    conditions = []
    if where.having is Trait.NO_PERSON:
        conditions.append("!exists(@.counts.person)")
    elif where.having and (count := RUN_COUNTS.get(where.having)):
        conditions.append(f"@.counts.{count} > 0")
    tool = "*" if where.tool is None else orjson.dumps(where.tool).decode()  # A path's strings are JSON's.
    if counts := (where.having and TOOL_COUNTS.get(where.having)) or (where.tool and ("calls",)):
        conditions.append(f"({' || '.join(f'@.tools.{tool}.{each} > 0' for each in counts)})")
    return f"$ ? ({' && '.join(conditions)})" if conditions else None
