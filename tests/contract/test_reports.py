"""A report's figures from both stores, and the runs that each figure leads to."""

from dataclasses import replace

import pytest

from safepoint.core.log.records import ANONYMOUS_CALL, Kind, Outcome, Tier
from safepoint.core.names import key_of
from safepoint.core.ports import RunFilter
from safepoint.core.reports.traits import WEEK_MICROSECONDS as WEEK
from safepoint.pipeline.persister.recounting import recount_page
from safepoint.sdk.calls import reporting
from safepoint.sdk.calls.run_filters import run_filter
from tests.contract.test_store import Filler, key

SINCE = "1970-01-01"
ODD_NAME = 'look "up" \\ $.* é'


@pytest.fixture
def fill(backend):
    return Filler(backend.store)


async def figures(backend, **options):
    return (await reporting.read_report(backend, "t", **{"since": SINCE} | options)).total


async def listed(backend, **filters):
    runs = await backend.store.runs(run_filter("t", backend.now(), forks=False, limit=99, **filters))
    return "".join(sorted(run.ref.id for run in runs))


def turn(fill, run, number, milliseconds, outcome=Outcome.ANSWERED, **fields):
    message = key_of(run, str(number))
    fill.add(run, Kind.MESSAGE, subject=message, seen=number)
    fill.at += milliseconds * 1000
    fill.add(run, Kind.TURN, subject=message, outcome=outcome, **fields)


async def test_each_figure_is_counted_and_leads_to_its_runs(backend, fill, monkeypatch):
    monkeypatch.setattr(reporting, "_PAGE_ROWS", 2)
    used = {"model": "m", "calls": 1, "input_tokens": 10, "output_tokens": 2}
    fill.add("a", Kind.CONVERSATION, agent="support")
    for number, milliseconds in enumerate([120, 1234, 56_789]):
        turn(fill, "a", number, milliseconds, usage=[used | {"cost": 0.25, "priced_calls": 1}])
        await fill.commit()
    fill.add("a", Kind.CALL, event="tool_requested", name=ODD_NAME, began=1, error="KeyError")
    fill.add("a", Kind.CALL, event="tool_requested", name="refund", outcome=Outcome.BLOCKED)
    fill.add("a", Kind.END, outcome=Outcome.COMPLETED, name="resolved")

    fill.add("b", Kind.CONVERSATION, agent="support")
    fill.add("b", Kind.TURN, error="WriterLost", usage=[used])
    fill.add("b", Kind.HANDOFF, name="failed_turn")
    turn(fill, "b", 0, 99_000, Outcome.FAILED)

    fill.add("c", Kind.FENCE, labels={"prompt": "v1"})
    asked = [fill.add("c", Kind.PROPOSAL, tier=Tier.SUPERVISOR_REVIEW) for _ in range(3)]
    fill.at += 90_000_000
    fill.decide("c", asked[0], Outcome.APPROVED)
    fill.add("c", Kind.ASSESSMENT, subject=asked[1].id, actor="r")
    fill.add("c", Kind.DECISION, subject=asked[1].id, actor="r", outcome="overridden", attributes={"refused": True})
    fill.add("c", Kind.CANCEL)

    fill.add("d", Kind.FENCE, labels={"prompt": "v1"})
    fill.add("d", Kind.FENCE)  # It was opened again, with nothing in hand.
    intent = fill.add("d", Kind.INTENT, name="refund:A-17")
    fill.add("d", Kind.FENCE)
    fill.add("d", Kind.INTENT, subject=intent.id)
    fill.add("d", Kind.DOUBT, subject=intent.id)
    fill.add("d", Kind.RESULT, subject=intent.id, outcome=Outcome.APPLIED)
    fill.add("d", Kind.RESULT, subject=fill.add("d", Kind.INTENT, name="refund-2").id, outcome=Outcome.REJECTED)
    fill.add("d", Kind.END, outcome=Outcome.COMPLETED, name="resolved")

    fill.add("e", Kind.FENCE, "other")
    fill.add("f", Kind.FORK, labels={"prompt": "v1"})
    fill.add("f", Kind.HANDOFF)
    root = fill.add("g", Kind.FENCE)
    fill.add("g", Kind.HANDOFF)
    await fill.commit()
    fill.add("g", Kind.ERASE, parent=None, subject=root.id, outcome=Outcome.ERASED)
    await fill.commit()

    found = await figures(backend)
    assert (found.runs, found.open, found.uncounted) == (4, 1, 0)
    assert {name: (each.count, each.of) for name, each in found.outcomes.items()} == {
        "resolved": (2, 3),
        "canceled": (1, 3),
    }
    assert (found.turns, found.turns_per_run, found.failed_turns, found.handoffs, found.crashes) == (4, 2, 1, 1, 2)
    assert dict(found.reply_seconds) == {"count": 3, "median": 1.2, "p95": 57, "p99": 57}
    approvals = found.approvals
    assert (approvals.asked, approvals.approved, approvals.refused, approvals.withdrawn) == (3, 1, 1, 1)
    assert (approvals.open, approvals.wait_seconds.count, approvals.wait_seconds.median) == (0, 2, 90)
    assert [tuple(dict(each).values()) for each in found.tools] == [("refund", 2, 1, 1), (ODD_NAME, 1, 1, 0)]
    assert (found.input_tokens, found.output_tokens, found.cost, found.unpriced_calls) == (40, 8, 0.75, 1)
    assert (found.no_person.count, found.handed_off.count, found.tool_trouble.count) == (2, 1, 2)

    behind = {"no_person": "ad", "person": "bc", "handoff": "b", "approval": "c", "crash": "bd", "failed_turn": "b"}
    behind |= {"tool_trouble": "ad", "failed_tool": "ad", "doubt": "d", "open": "b", "uncounted": ""}
    assert {each: await listed(backend, having=each) for each in behind} == behind
    assert [await listed(backend, tool=each) for each in (ODD_NAME, "refund", "*")] == ["a", "d", ""]
    assert await listed(backend, tool=ODD_NAME, having="doubt") == await listed(backend, slower_than=57.001) == ""
    assert await listed(backend, slower_than=57) == await listed(backend, having="no_person", agent="support") == "a"
    assert (await listed(backend, without_label="prompt"), await listed(backend, labels={"prompt": "v1"})) == (
        "ab",
        "cd",
    )

    by_prompt = await reporting.read_report(backend, "t", since=SINCE, by="prompt")
    assert [(each.group, each.runs, each.turns) for each in by_prompt.groups] == [("v1", 2, 0), (None, 2, 4)]
    assert (await figures(backend, agent="support")).runs == (await figures(backend, labels={"prompt": "v1"})).runs == 2


async def test_a_contact_repeats_one_of_the_same_customer_within_a_week(backend, fill):
    def begin(run, at, tenant="t", kind=Kind.FENCE, customer="c1"):
        fill.at = at
        fill.add(run, kind, tenant, customer=customer)

    begin("a", 0)
    fill.add("a", Kind.END, outcome=Outcome.COMPLETED)
    begin("b", WEEK)  # It stays open.
    begin("c", WEEK + 5)
    fill.add("c", Kind.END, outcome=Outcome.COMPLETED)
    begin("x", 2 * WEEK, "other")
    begin("y", 2 * WEEK + 1, kind=Kind.FORK)
    begin("d", 2 * WEEK + 6)
    begin("e", 2 * WEEK + 7, customer="c2")
    begin("f", 2 * WEEK + 8, customer=None)
    begin("g", backend.now() - 2000)
    begin("h", backend.now() - 1000)
    await fill.commit()

    found = await figures(backend)
    assert (found.repeat_contacts.count, found.repeat_contacts.of) == (3, 7)
    assert (found.came_back.count, found.came_back.of) == (2, 5)
    assert (await listed(backend, having="repeat_contact"), await listed(backend, having="came_back")) == ("bch", "ab")
    assert (await figures(backend, since="1970-01-08", until="1970-01-08")).repeat_contacts.count == 2


async def test_a_call_that_moved_to_its_callers_run_is_one_contact_with_the_sums_of_both(backend, fill):
    for run in "abc":  # The call in `a` moves to `b`. The caller in `c` is never verified.
        fill.add(run, Kind.CONVERSATION, agent="support", customer="c1" if run == "b" else None)
        fill.add(run, Kind.INTERRUPT, labels={"line": "1"}, attributes=None if run == "b" else {ANONYMOUS_CALL: True})
        turn(fill, run, 0, 100, usage=[{"model": "m", "calls": 1, "input_tokens": 10}])
    fill.add("a", Kind.CALL, event="tool_requested", name="verify", began=1, customer="c1")
    fill.add("b", Kind.HANDOFF)
    for run in "abc":
        fill.add(run, Kind.END, outcome=Outcome.COMPLETED, name="resolved" if run == "b" else "left")
    await fill.commit()

    found = await figures(backend)
    assert (found.runs, found.turns, found.input_tokens, found.outcomes["resolved"].share) == (2, 3, 30, 0.5)
    assert (found.repeat_contacts.count, found.repeat_contacts.of, found.no_person.share) == (0, 1, 0.5)
    filters = [{}, {"labels": {"line": "1"}}, {"outcome": "left"}, {"having": "no_person"}, {"tool": "verify"}]
    assert [await listed(backend, **each) for each in filters] == ["bc", "bc", "c", "c", "a"]


async def test_a_run_without_a_tally_is_shown_as_such_until_it_is_counted(backend, fill):
    for run in "ab":
        fill.add(run, Kind.FENCE)
        fill.add(run, Kind.HANDOFF)
    fill.changes.tallies.clear()
    await fill.commit()
    found = await figures(backend)
    assert (found.runs, found.uncounted, found.no_person.share) == (2, 2, None)
    assert (await listed(backend, having="uncounted"), await listed(backend, having="no_person")) == ("ab", "")

    versions = await backend.store.runs_to_count(9)
    fill.add("a", Kind.HANDOFF)
    await fill.commit()
    await backend.store.save_tallies([(key("a"), versions[key("a")], None)])  # Too late: the run has moved on.
    assert (await recount_page(backend.store), await recount_page(backend.store)) == (2, 0)
    found = await figures(backend)
    assert (found.uncounted, found.handoffs) == (0, 3)


async def test_what_an_earlier_persister_dropped_from_a_head_is_restored(backend, fill):
    new = {"labels": {"prompt": "b"}, "linked_customers": [key_of("c")], "usage": [{"model": "small", "calls": 1}]}
    fill.add("a", Kind.FENCE, **new)
    fill.add("a", Kind.CHECKPOINT, resumer="graph", due=5)
    head = fill.heads[key("a")]
    whole = head.copy()
    head.labels, head.linked_customers, head.usage, head.resumer = {}, {}, {}, None
    fill.changes.tallies.clear()
    await fill.commit()
    await backend.store.restore_head(key("a"), b"another version", whole)
    assert await listed(backend, labels={"prompt": "b"}) == ""

    assert [await recount_page(backend.store) for _ in range(3)] == [1, 1, 0]
    assert (await backend.store.heads([key("a")]))[1] == {key("a"): whole}
    assert await listed(backend, labels={"prompt": "b"}) == "a"
    assert [each.ref.id for each in await backend.store.runs(RunFilter("t", linked_to=key_of("c")))] == ["a"]
    assert [each.ref.id for each in await backend.store.runnable(["graph"], 9, None, 9)] == ["a"]


async def test_a_run_that_was_archived_without_a_tally_is_never_counted_in_part(backend, fill):
    fill.add("a", Kind.FENCE)
    fill.add("a", Kind.HANDOFF)
    end = fill.add("a", Kind.END, outcome=Outcome.COMPLETED)
    fill.add("a", Kind.ARCHIVE, subject=end.id, seen=3, due=end.header.at)
    fill.changes = replace(fill.changes, tallies={})
    await fill.commit()
    assert (await recount_page(backend.store), await recount_page(backend.store)) == (1, 0)
    assert (await figures(backend)).uncounted == 1
