"""Which review comes next, what a repeated or a reloaded form gets, and the watch on the gate."""

import asyncio
import contextlib

import pytest

from safepoint import EffectInDoubt
from safepoint.apps.console import freshness, viewers
from safepoint.core.policy.reviewing import Role
from safepoint.core.ports import Topic
from tests.console.harness import EVIDENCE, Browser, console_on, person, propose, review_of, token_for
from tests.support.pipeline import consumers
from tests.support.waiting import until


@pytest.fixture
async def senior(world):
    """At another copy of the console."""
    async with person(console_on(world.sp._connected()), "senior", Role.SENIOR) as browser:
        yield browser


async def hold(world, run_id):
    async with world.sp.run(run_id) as run:
        await run.claim("branch", "0042", confidence=0.5, evidence=EVIDENCE, wait=30)
    return await review_of(world.sp, run_id, "claim")


async def next_for(browser, **query):
    return (await browser.get("/next", params=query)).url.path.removeprefix("/reviews/")


async def test_what_a_run_waits_on_comes_first_and_skipping_goes_round(world, reviewer):
    claim = await hold(world, "oldest")
    late, soon = await propose(world.sp, "late"), await propose(world.sp, "soon", expires=600)
    seen = [await next_for(reviewer)]
    for _ in range(4):
        seen.append(await next_for(reviewer, after=seen[-1]))
    assert seen == [soon, late, claim, soon, late]
    assert (await reviewer.get("/next?kind=claim")).url.raw_path.decode() == f"/reviews/{claim}?kind=claim"
    emptied = (await reviewer.get(f"/next?kind=claim&after={claim}")).url
    assert (emptied.path, emptied.params["kind"]) == ("/", "claim")


async def test_nobody_is_sent_to_what_they_cannot_act_on(world, reviewer, senior):
    escalated, decided, free = [await propose(world.sp, each) for each in ("escalated", "decided", "free")]
    await senior.assess(escalated)
    await senior.decide(escalated, "escalate")
    await world.settle()
    await world.stop("persister")
    await reviewer.assess(decided)
    await reviewer.decide(decided, "approve")
    assert [await next_for(each, escalated=1) for each in (reviewer, senior)] == ["/", "/"]
    assert await next_for(senior) == free


async def test_a_colleagues_review_is_passed_over_for_a_while_and_is_never_locked(world, reviewer, senior):
    reviews = [await propose(world.sp, each) for each in ("one", "two")]
    mine, theirs = await asyncio.gather(next_for(reviewer), next_for(senior))
    assert {mine, theirs} == set(reviews)
    assert await next_for(reviewer, after=mine) == "/"
    await world.advance(viewers.OPEN_SECONDS + 1)
    assert await next_for(reviewer, after=mine) == theirs
    await senior.assess(theirs)
    assert "Saved." in (await senior.decide(theirs, "approve")).text
    await world.stop("redis")
    assert await next_for(senior) == mine


async def test_every_form_can_be_sent_twice_and_its_address_reloaded(world, reviewer):
    async def pay(idempotency_key):
        raise TimeoutError

    async with world.sp.run("case") as run:
        await run.handoff("fraud", "Abroad")
        with contextlib.suppress(EffectInDoubt):
            await run.effect("pay", pay)
    effect, handoff = [await review_of(world.sp, "case", kind) for kind in ("effect", "handoff")]
    proposal = await propose(world.sp, "other")
    for send in (
        lambda: reviewer.assess(proposal),
        lambda: reviewer.decide(proposal, "escalate"),
        lambda: reviewer.decide(handoff, "", note="Rang them"),
        lambda: reviewer.decide(effect, "not_applied", settlements="0"),
    ):
        assert [(await send()).status_code for _ in range(2)] == [200, 200]
    assert [len((await world.sp.reviews.show(each)).events) for each in (effect, handoff)] == [1, 1]
    stale = (await reviewer.decide(effect, "rejected", settlements="0")).text
    assert "recorded as never having arrived by you" in stale and "not applied" not in stale.lower()
    for form in ("assess", "decide", "viewer"):
        assert (await reviewer.get(f"/reviews/{effect}/{form}")).url.path == f"/reviews/{effect}"
    assert (await reviewer.get("/sign-out")).status_code == 200 and await reviewer.who()


async def test_without_scripts_a_signed_out_form_gives_its_text_back(world):
    review = await propose(world.sp, "case")
    async with Browser(console_on(world.sp._connected())) as browser:
        refused = await browser.submit(f"/reviews/{review}/assess?kind=proposal", text="<b>My view</b>")
        assert refused.status_code == 401
        assert all(each in refused.text for each in ("Nothing was saved", "&lt;b&gt;My view", "Send it again"))
        await browser.get("/")  # The queue, in another tab.
        returned = await browser.get(f"/sign-in?token={token_for('one', Role.REVIEWER)}")
        assert returned.url.raw_path.decode() == f"/reviews/{review}?kind=proposal"


async def test_the_watch_tells_when_no_gate_is_running(sp, settings, monkeypatch):
    monkeypatch.setattr(freshness, "_GATE_CHECK_SECONDS", 0.1)
    watch = freshness.Freshness()
    watching = asyncio.create_task(watch.watch_gate(settings, sp._connected().backend))
    try:
        await until(lambda: watch.gate_is_down)
        async with consumers(settings, "gate"):
            await until(lambda: not watch.gate_is_down)
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)


async def test_the_watch_tells_when_a_running_gate_takes_no_claims(sp, settings, monkeypatch):
    async def one_copy(*_):
        return {"gate": 1}

    monkeypatch.setattr(freshness, "_GATE_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(freshness, "running_copies", one_copy)
    watch, backend = freshness.Freshness(), sp._connected().backend
    assert await freshness._waiting_claims(settings, backend) == set()
    await backend.log.append(Topic.CLAIMS, b"run", b"{}")
    watching = asyncio.create_task(watch.watch_gate(settings, backend))
    try:
        await until(lambda: watch.gate_is_down)
        async with consumers(settings, "gate"):
            await until(lambda: not watch.gate_is_down)
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)


async def test_a_second_escalation_with_another_note_is_not_reported_as_saved(world, reviewer):
    review = await propose(world.sp, "case")
    await reviewer.assess(review)
    for _ in range(2):
        assert (await reviewer.decide(review, "escalate", note="Looks odd")).status_code == 200
    other = await reviewer.decide(review, "escalate", note="The card is stolen")
    assert other.status_code == 403 and "Nothing was saved" in other.text
