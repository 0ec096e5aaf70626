"""The review queue's page. Every query is bounded and none waits for the persister, so a long queue is no slower."""

import asyncio
import re

from starlette.responses import Response

from safepoint.apps.console import viewers
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.head import ReviewKind
from safepoint.core.policy.withholding import has_assessed
from safepoint.core.ports import ReviewFilter
from safepoint.sdk.calls.review_case import summarize

# The kinds of review that a run waits on.
BLOCKING_KINDS = frozenset({ReviewKind.PROPOSAL, ReviewKind.HANDOFF, ReviewKind.EFFECT})
PAGE_ROWS = 50
COUNT_MAX = 200
# Escalated reviews are counted by reading their rows.
_ESCALATED_COUNT_MAX = 20


@signed_in
async def show(visit: Visit) -> Response:
    store, tenant, now, where = visit.backend.store, visit.viewer.tenant, visit.backend.now(), filter_of(visit)
    rows, counts, escalated = await asyncio.gather(
        store.reviews(where),
        store.review_counts(tenant, now, COUNT_MAX),
        store.reviews(ReviewFilter(tenant, escalated=True, open_at=now, limit=_ESCALATED_COUNT_MAX)),
    )
    reviews = [
        summarize(row.ref, row.subject, now)
        | {"assessors": row.subject.assessors, "yours": has_assessed(row.subject, visit.viewer.name)}
        for row in rows[:PAGE_ROWS]
    ]
    return visit.render(
        "queue.html",
        reviews=reviews,
        where=where,
        blocking_kinds=BLOCKING_KINDS,
        colleagues=await viewers.colleagues(visit, [row.subject.id for row in rows[:PAGE_ROWS]]),
        gate_is_down=visit.site.freshness.gate_is_down,
        none_for_you=visit.query("none_for_you"),
        more=len(rows) > PAGE_ROWS,
        counts={kind: _capped(count, COUNT_MAX) for kind, count in counts.items()},
        total=f"{sum(counts.values()):,}" + ("+" if COUNT_MAX in counts.values() else ""),
        escalated=_capped(len(escalated), _ESCALATED_COUNT_MAX),
    )


def filter_of(visit: Visit) -> ReviewFilter:
    kind, after = visit.query("kind"), visit.query("after")
    if kind is not None and kind not in set(ReviewKind):
        raise InvalidArgument(f"The kind must be one of {', '.join(ReviewKind)}.")
    if after is not None and not re.fullmatch(r"[0-9a-f]{32}", after):
        raise InvalidArgument("This link to a page of the queue is damaged. Start from the first page.")
    return ReviewFilter(
        visit.viewer.tenant,
        kind=ReviewKind(kind) if kind else None,
        escalated=True if visit.query("escalated") else None,
        open_at=visit.backend.now(),
        after=after,
        limit=PAGE_ROWS + 1,
    )


def _capped(count: int, count_max: int) -> str:
    return f"{count:,}+" if count >= count_max else f"{count:,}"
