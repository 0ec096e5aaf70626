import html
import re

from safepoint.apps.console import queue, runs, timeline
from safepoint.core.names import RunRef
from safepoint.core.policy.reviewing import Role
from tests.console.harness import EVIDENCE, console_app, person, propose, review_of
from tests.support.waiting import until


async def _pages(browser, path):
    pages = [(await browser.get(path)).text]
    while link := re.search(r'rel="next" href="([^"]+)"', pages[-1]):
        pages.append((await browser.get(html.unescape(link[1]))).text)
    return pages


def _listed(page):
    return re.findall(r'id="review-(\w+)"', page)


async def test_the_queue_is_by_deadline_in_bounded_pages_with_capped_counts(sp, sign_in, monkeypatch):
    monkeypatch.setattr(queue, "PAGE_ROWS", 2)
    monkeypatch.setattr(queue, "COUNT_MAX", 3)
    monkeypatch.setattr(runs, "PAGE_ROWS", 2)
    async with sp.run("handed") as run:
        await run.handoff("fraud", "Summary")
    never, late, soon, sooner = [await propose(sp, f"r{due}", expires=due) for due in (None, 9000, 600, 300)]
    reviewer = await sign_in("reviewer")

    pages = await _pages(reviewer, "/?kind=proposal")
    assert list(map(_listed, pages)) == [[sooner, soon], [late, never]]
    counts = dict(re.findall(r'id="filter-(\w+)".*?<b>(.*?)</b>', pages[0]))
    assert (counts["all"], counts["proposal"], counts["handoff"], counts["claim"]) == ("4+", "3+", "1", "0")
    # The filter lasts from one review to the next, and what was skipped comes round last.
    for after, expected in [(sooner, soon), (soon, late), (late, never), (never, sooner)]:
        assert (await reviewer.get(f"/next?after={after}&kind=proposal")).url.raw_path.decode() == (
            f"/reviews/{expected}?kind=proposal"
        )

    listed = re.findall(r'href="/run\?id=(\w+)"', "".join(await _pages(reviewer, "/runs")))
    assert listed == ["r300", "r600", "r9000", "rNone", "handed"]
    bad = [
        "/?kind=x",
        "/?after=x",
        "/runs?status=x",
        "/runs?after=x",
        "/runs?customer=%00",
        "/run",
        "/run?id=a&page=0",
    ]
    assert [(await reviewer.get(path)).status_code for path in bad] == [400] * len(bad)

    expiring = await propose(sp, "expiring", expires=3600)
    clock = reviewer.site.connection.backend
    now = clock.now()
    monkeypatch.setattr(clock, "now", lambda: now + 3601 * 10**6)
    assert _listed((await reviewer.get("/?kind=proposal")).text) == [late, never]
    assert "already expired" in (await reviewer.assess(expiring)).text


async def test_the_queue_does_not_wait_for_the_persister(sp, reviewer_alone, monkeypatch):
    async with sp.run("case") as run:
        await run.handoff("fraud", "Summary")
    monkeypatch.setattr(reviewer_alone.site.connection, "persisted", None)
    assert "Nothing is waiting here" in (await reviewer_alone.get("/")).text


async def test_a_run_shows_each_diff_its_effects_and_who_decided(sp, settings, pipeline, monkeypatch):
    monkeypatch.setattr(timeline, "PAGE_ENTRIES", 2)
    run_id = "../a/b?c#d é"

    async def freeze(card, idempotency_key):
        return "frozen"

    async with sp.run(run_id) as run:
        for state in (
            {"stage": "one", "gone": 1},
            {"stage": "two", "log": "x" * 300},
            {"stage": "3", "log": "x" * 302},
        ):
            run.state = state
            await run.checkpoint("step_completed")
        await run.effect("freeze_card", freeze, "4417")
    review = await propose(sp, run_id)
    await sp.reviews.assess(review, "Mine", reviewer="decider")
    await sp.reviews.decide(review, "approve", reviewer="decider")

    trace_url = "https://traces.example/t/{trace_id}"
    async with console_app(settings, trace_url=trace_url) as app, person(app, "auditor", Role.READ_ONLY) as auditor:
        await until(sp.runs)
        link = html.unescape(re.search(r'href="(/run\?[^"]+)"', (await auditor.get("/runs")).text)[1])
        summary = (await auditor.get(link)).text
        pages = await _pages(auditor, f"{link}&page=1")
        assert f'id="at-{review}"' in (await auditor.get(f"{link}&at={review}")).text
    changes = re.findall(r'<(del|ins) class="said">(.*?)</', html.unescape("".join(pages)))
    assert [text for tag, text in changes if tag == "del"] == ["1", '"one"', '"two"']
    assert [text for tag, text in changes if tag == "ins"] == ['"one"', "1", '"two"', f'"{"x" * 300}"', '"3"', '… "xx"']
    assert re.search(r"freeze card</bdi></b></a> <span[^>]*>Done", summary)
    assert "Approved by <b><bdi>decider" in summary
    assert f'href="https://traces.example/t/{RunRef("default", run_id).key}"' in pages[0]


async def test_a_run_shows_an_item_that_only_moved(world, reviewer):
    async with world.sp.run("case") as run:
        run.state["queue"] = [letter * 100 for letter in "abcdef"]
        await run.checkpoint("step_completed")
        run.state["queue"].append(run.state["queue"].pop(0))
        await run.checkpoint("step_completed")
    page = (await reviewer.get("/run?id=case&tab=records")).text
    assert re.search(r"/queue/5</bdi></code>\s*<div><ins[^>]*>\(moved from /queue/0\)", page)


async def test_a_run_shows_a_key_that_only_moved(world, reviewer):
    async with world.sp.run("case") as run:
        run.state["log"] = "x" * 500
        await run.checkpoint("step_completed")
        run.state = {"stage": 1, **run.state}
        await run.checkpoint("step_completed")
    page = (await reviewer.get("/run?id=case&tab=records")).text
    assert re.search(r"/log</bdi></code>\s*<div><ins[^>]*>\(moved to the end\)", page)


async def test_a_claim_shows_why_it_is_held_and_none_of_the_sdks_own_fields(world, reviewer):
    async def claim(value, confidence):
        async with world.sp.run("case") as run:
            await run.claim("branch", value, confidence=confidence, evidence=EVIDENCE, wait=30)
        await world.settle()
        review = await review_of(world.sp, "case", "claim")
        return review, html.unescape((await reviewer.assess(review)).text)

    await claim("north", 0.5)
    review, page = await claim("north", 1)
    assert "This field was already under review" in page
    details = (await world.sp.reviews.show(review, reviewer="reviewer")).details
    assert details.keys() == {"value", "confidence", "reasons", "policy"}
    await reviewer.decide(review, "override", value="south", note="Misheard")
    assert "It contradicts a reviewer's decision" in (await claim("east", 1))[1]
    assert not re.search("<bdi>(holds|follows|rule)<", (await reviewer.get("/run?id=case&tab=records")).text)
