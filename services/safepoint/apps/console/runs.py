"""The list of runs."""

import re

from starlette.responses import Response

from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.records import Status
from safepoint.core.names import check_name
from safepoint.core.ports import RunFilter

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
