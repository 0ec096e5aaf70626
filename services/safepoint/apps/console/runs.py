"""The list of runs, with its search and its filters. They are in the page's address, so going back keeps them."""

import contextlib
from dataclasses import replace
from datetime import datetime, timedelta
from urllib.parse import urlencode

from starlette.responses import Response

from safepoint.apps.console.search import find, tidied
from safepoint.apps.console.search_tokens import decrypt_search, encrypt_search
from safepoint.apps.console.visit import Visit, redirect, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import NAME_BYTES_MAX
from safepoint.core.ports import RunFilter
from safepoint.core.reports.traits import Trait
from safepoint.core.reports.wording import seconds_text
from safepoint.sdk.calls.inspection import listed_runs
from safepoint.sdk.calls.run_filters import run_filter

PAGE_ROWS = 50
# Of outcomes, of labels' names, and of each label's values.
CHOICES_MAX = 50

_LABEL = "label."
_FILTERS = ("since", "until", "outcome", "status", "in_doubt", "customer", "agent")
# The filters that only the Overview's links set.
_FIGURE_FILTERS = ("having", "tool", "slower_than", "without_label", "forks")
_TRAIT_WORDS = {
    Trait.NO_PERSON: "No person involved",
    Trait.PERSON: "A person was involved",
    Trait.HANDOFF: "Handed off",
    Trait.APPROVAL: "Asked for approval",
    Trait.CRASH: "Survived a crash",
    Trait.FAILED_TURN: "A turn failed",
    Trait.TOOL_TROUBLE: "A tool failed or was in doubt",
    Trait.FAILED_TOOL: "A tool failed",
    Trait.DOUBT: "A tool was in doubt",
    Trait.REPEAT_CONTACT: "Repeat contact",
    Trait.CAME_BACK: "Came back within a week",
    Trait.OPEN: "Still open",
    Trait.UNCOUNTED: "Not counted yet",
}


@signed_in
async def search(visit: Visit) -> Response:
    """Turn the form into an address. It is posted, as a phone number in an address would reach access logs."""
    form = dict(visit.form)
    name, _, value = form.get("show", "").partition(":")  # One list offers outcomes, statuses and doubts.
    query = _filters({name: value} | form)
    if tidied(text := form.get("text", "")):
        text = text if len(text.encode()) <= NAME_BYTES_MAX else tidied(text)
        if len(text.encode()) > NAME_BYTES_MAX:
            raise InvalidArgument("That is too long to search for. Give one id, phone number or e-mail address.")
        query["search"] = encrypt_search(visit, text)
    return redirect(_address(query))


@signed_in
async def list_runs(visit: Visit) -> Response:
    tenant, store = visit.viewer.tenant, visit.backend.store
    filters, token = _filters(dict(visit.request.query_params)), visit.query("search")
    labels = {name.removeprefix(_LABEL): value for name, value in filters.items() if name.startswith(_LABEL)}
    since, until = filters.get("since"), filters.get("until")
    is_backwards = bool(since and until and min(len(since), len(until)) >= 10 and since[:10] > until[:10])
    where = run_filter(
        tenant,
        visit.backend.now(),
        status=filters.get("status"),
        customer=filters.get("customer"),
        agent=filters.get("agent"),
        outcome=filters.get("outcome"),
        labels=labels,
        since=since,
        until=None if is_backwards else until,
        in_doubt="in_doubt" in filters,
        having=filters.get("having"),
        tool=filters.get("tool"),
        slower_than=_seconds(filters.get("slower_than")),
        without_label=filters.get("without_label"),
        forks=filters.get("forks") != "no",
        after=visit.query("after"),
        limit=PAGE_ROWS + 1,
    )
    text = token and decrypt_search(visit, token)
    found = await find(visit.site.connection, tenant, text) if text else None
    is_expired = bool(token) and not text
    runs = (
        []
        if is_backwards or is_expired
        else await listed_runs(visit.backend, replace(where, among=found.runs if found else None))
    )
    kept = filters | ({"search": token} if token else {})
    return visit.render(
        "runs.html",
        runs=runs[:PAGE_ROWS],
        chosen=filters,
        last_day=_last_day(until or ""),
        figure_filters=[
            (name, filters[name], _in_words(name, where), _address({key: kept[key] for key in kept if key != name}))
            for name in _FIGURE_FILTERS
            if name in filters
        ],
        labels=labels,
        outcomes=await store.run_outcomes(tenant, CHOICES_MAX),
        label_choices={name: [] for name in labels} | await store.run_labels(tenant, CHOICES_MAX + 1),
        choices_max=CHOICES_MAX,
        text=tidied(text or ""),
        found=found,
        lacks_region=visit.site.connection.phone_region is None and _is_national_number(tidied(text or "")),
        is_expired=is_expired,
        is_backwards=is_backwards,
        unfiltered=_address({"search": token} if token else {}),
        newest=_address(kept) if where.before else None,
        older=_address(kept | {"after": runs[PAGE_ROWS - 1].cursor}) if len(runs) > PAGE_ROWS else None,
    )


def _filters(given: dict[str, str]) -> dict[str, str]:
    known = (*_FILTERS, *_FIGURE_FILTERS)
    return {name: value for name, value in given.items() if value and (name in known or name.startswith(_LABEL))}


def _seconds(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InvalidArgument("`slower_than` must be a number of seconds, such as 2.5.") from None


def _last_day(until: str) -> str:
    """Return the day for the "To" field. A period that stops at midnight has none of the day that starts then."""
    with contextlib.suppress(ValueError, OverflowError):
        if "T" in until:
            return (datetime.fromisoformat(until) - timedelta(microseconds=1)).date().isoformat()
    return until[:10]


def _in_words(name: str, where: RunFilter) -> str:
    return {
        "having": _TRAIT_WORDS[where.having] if where.having else "",
        "tool": f"Tool: {where.tool}",
        "slower_than": f"A reply took {seconds_text((where.reply_ms_min or 0) / 1000)} or more",
        "without_label": f"No label “{where.without_label}”",
        "forks": "With forks" if where.forks else "No forks",
    }[name]


def _address(query: dict[str, str]) -> str:
    return f"/runs?{urlencode(query)}" if query else "/runs"


def _is_national_number(text: str) -> bool:
    return sum(map(str.isdecimal, text)) >= 6 and all(each.isdecimal() or each in " ().-/" for each in text)
