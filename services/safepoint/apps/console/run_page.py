"""A run's page: its story, and on a second tab its records."""

import asyncio
import contextlib
import re

from starlette.responses import Response

from safepoint.apps.console.story import story_of, withholding_for
from safepoint.apps.console.story.newest_part import read_for_first_view
from safepoint.apps.console.timeline import build_timeline
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import InvalidArgument, Unavailable
from safepoint.core.log.head import Head
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, Backend, RunRow
from safepoint.sdk.calls.inspection import effects_in_doubt
from safepoint.sdk.chain.reader import Reader

_NEIGHBOURS = 8  # A link passes over so many removed runs of a conversation, less one.


@signed_in
async def show(visit: Visit) -> Response:
    ref, connection, reader = (
        RunRef(visit.viewer.tenant, visit.query("id") or ""),
        visit.site.connection,
        visit.viewer.name,
    )
    page, end, at = _number(visit, "page"), _number(visit, "end"), visit.query("at")
    on_records = visit.query("tab") == "records" or page or at
    # A single read decides what is withheld and fills the page, so that no claim can slip in between.
    if on_records or end or visit.query("whole"):
        cursor = await Reader(visit.backend, ref).existing(EVERYTHING)
    else:
        cursor = await read_for_first_view(visit.backend, ref, reader)
    earlier, later = await _neighbours(visit.backend, ref, cursor.head)
    shared = {"ref": ref, "head": cursor.head, "earlier_run": earlier, "later_run": later}
    if not on_records:
        story = await story_of(connection, ref, cursor, reader, end=end)
        return visit.render("run.html", 200, story=story, **shared)
    withholding, source_is_known = await withholding_for(connection, cursor, reader)
    (in_doubt,) = await effects_in_doubt(visit.backend, [RunRow(ref, cursor.head)])
    trace_url = None if withholding else visit.site.settings.trace_url
    return visit.render(
        "run_records.html",
        200,
        timeline=await asyncio.to_thread(build_timeline, cursor.entries, page, at, is_withheld=bool(withholding)),
        in_doubt=in_doubt,
        withheld_for=list(withholding.subjects.values()),
        source_is_known=source_is_known,
        trace=trace_url and trace_url.replace("{trace_id}", ref.key),
        **shared,
    )


def _number(visit: Visit, name: str) -> int | None:
    if (text := visit.query(name)) is None:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise InvalidArgument(f"This link is damaged: its `{name}` must be a whole number, from 1. Open the run again.")
    return int(text)


async def _neighbours(backend: Backend, ref: RunRef, head: Head) -> tuple[RunRow | None, RunRow | None]:
    """Return the conversation's nearest earlier and later runs that are still kept."""
    if not head.conversation or (found := ConversationRef.of_run(ref)) is None:
        return None, None
    conversation, number = found
    earlier = [conversation.run(each) for each in range(number - 1, max(0, number - 1 - _NEIGHBOURS), -1)]
    later = [conversation.run(each) for each in range(number + 1, number + 1 + _NEIGHBOURS)] if head.ended else []
    heads: dict[str, Head] = {}
    if earlier or later:
        with contextlib.suppress(Unavailable):  # The run itself was read from the log.
            _, heads = await backend.store.heads([each.key for each in (*earlier, *later)])

    def nearest(runs: list[RunRef]) -> RunRow | None:
        return next((RunRow(each, heads[each.key]) for each in runs if each.key in heads and heads[each.key].id), None)

    return nearest(earlier), nearest(later)
