"""Chooses the review that a person should take next."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

from starlette.responses import Response

from safepoint.apps.console import viewers
from safepoint.apps.console.queue import BLOCKING_KINDS, filter_of
from safepoint.apps.console.rendering import url
from safepoint.apps.console.review import load, may_act
from safepoint.apps.console.visit import Visit, redirect, signed_in
from safepoint.core.errors import NotFound, RunErased
from safepoint.core.log.head import ReviewKind, Subject
from safepoint.core.policy.reviewing import Role
from safepoint.core.ports import ReviewFilter

_CANDIDATES_MAX = 200  # Of each kind.
# The session's cookie has the starts of the ids that were skipped, and must stay under 4 KB.
_SKIPPED_MAX = 50
_ID_START_CHARS = 8


@signed_in
async def go_to_next(visit: Visit) -> Response:
    """Redirect to the most pressing review that the viewer can act on. Those that they skipped come round last."""
    where, session = filter_of(visit), visit.request.session
    skipped: list[str] = []
    if left := where.after:
        await viewers.leave(visit, left)
        start = left[:_ID_START_CHARS]
        skipped = [*(each for each in session.get("skipped", ()) if each != start), start][-_SKIPPED_MAX:]
    session["skipped"] = skipped
    async with contextlib.aclosing(_in_order(visit, replace(where, after=None), skipped)) as candidates:
        async for review_id in candidates:
            if review_id != left and await _take(visit, review_id):
                return visit.go_to(f"/reviews/{review_id}")
    return redirect(url("/", **visit.filters, none_for_you=1))


async def _in_order(visit: Visit, where: ReviewFilter, skipped: list[str]) -> AsyncGenerator[str, None]:
    """Yield the ids of open reviews that no colleague has open: first those that a run waits on."""
    role, put_off = visit.viewer.role, {}
    if role is Role.READ_ONLY or (role is not Role.SENIOR and where.escalated):
        return
    where = replace(where, escalated=where.escalated if role is Role.SENIOR else False, limit=_CANDIDATES_MAX)
    for kinds in (BLOCKING_KINDS, set(ReviewKind) - BLOCKING_KINDS):
        asked = (replace(where, kind=kind) for kind in kinds if where.kind in (None, kind))
        found = await asyncio.gather(*map(visit.backend.store.reviews, asked))
        ids = [each.id for each in sorted((row.subject for rows in found for row in rows), key=_urgency)]
        taken = await viewers.colleagues(visit, ids)
        for review_id in (each for each in ids if each not in taken):
            if (start := review_id[:_ID_START_CHARS]) in skipped:
                put_off[start] = review_id
            else:
                yield review_id
    for start in skipped:
        if start in put_off:
            yield put_off[start]


def _urgency(subject: Subject) -> tuple[bool, int, int, str]:
    return subject.due is None, subject.due or 0, subject.since, subject.id


async def _take(visit: Visit, review_id: str) -> bool:
    """Check the review in the log, as Postgres may lag and does not know who escalated it. Then note the viewer."""
    try:
        review = await load(visit, review_id)
    except (NotFound, RunErased):
        return False
    return may_act(visit, review) and await viewers.enter(visit, review_id) is None
