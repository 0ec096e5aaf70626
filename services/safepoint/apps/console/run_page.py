"""A run's page."""

import asyncio
import re

from starlette.responses import Response

from safepoint.apps.console.fork_sources import Sources, sources_of
from safepoint.apps.console.timeline import build_timeline, outline
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import unassessed
from safepoint.core.ports import EVERYTHING
from safepoint.sdk.chain.reader import Reader

PAGE_ROWS = 50


@signed_in
async def show(visit: Visit) -> Response:
    ref, page = RunRef(visit.viewer.tenant, visit.query("id") or ""), visit.query("page") or "1"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", page):
        raise InvalidArgument("The page must be a whole number, from 1.")
    # A single read decides what is withheld and fills the page, so that no claim can slip in between.
    cursor = await Reader(visit.backend, ref).existing(EVERYTHING)
    sources = Sources([cursor.head])
    if cursor.head.fork:
        sources = await sources_of(visit.site.connection, cursor.entries[0].record)
    now = visit.backend.now()
    if assess_first := [each for head in sources.heads for each in unassessed(head, visit.viewer.name, now)]:
        return visit.render(
            "run_withheld.html",
            ref=ref,
            head=cursor.head,
            assess_first=assess_first[:PAGE_ROWS],
            source_is_known=sources.certain,
            outline=outline(cursor.entries, {each.id for each in assess_first}),
        )
    in_review = [] if cursor.head.fork else cursor.head.in_review
    trace_url = visit.site.settings.trace_url
    return visit.render(
        "run.html",
        ref=ref,
        head=cursor.head,
        in_review=[each for each in in_review if each.due is None or each.due > now],
        timeline=await asyncio.to_thread(build_timeline, cursor.entries, int(page), visit.query("at")),
        trace=trace_url and trace_url.replace("{trace_id}", ref.key),
    )
