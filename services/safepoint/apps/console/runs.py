"""The list of runs, and each run's page."""

import asyncio
import re

from starlette.responses import Response

from safepoint.apps.console.fork_sources import Sources, sources_of
from safepoint.apps.console.timeline import build_timeline, outline
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Status
from safepoint.core.names import RunRef, check_name
from safepoint.core.policy.withholding import unassessed
from safepoint.core.ports import EVERYTHING, RunFilter
from safepoint.sdk.chain.reader import Reader

PAGE_ROWS = 50


@signed_in
async def list_runs(visit: Visit) -> Response:
    status, customer, before = visit.query("status"), visit.query("customer"), visit.query("before")
    if status is not None and status not in set(Status):
        raise InvalidArgument(f"The status must be one of {', '.join(Status)}.")
    cursor = re.fullmatch(r"([0-9]{1,17})-([0-9a-f]{32})", before or "")
    if before and not cursor:
        raise InvalidArgument("This link to a page of runs is damaged. Start from the first page.")
    where = RunFilter(
        visit.viewer.tenant,
        status=Status(status) if status else None,
        customer=customer and check_name(customer, "customer"),
        before=(int(cursor[1]), cursor[2]) if cursor else None,
        limit=PAGE_ROWS + 1,
    )
    rows = await visit.backend.store.runs(where)
    return visit.render("runs.html", runs=rows[:PAGE_ROWS], more=len(rows) > PAGE_ROWS, where=where, statuses=Status)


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
