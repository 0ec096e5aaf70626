import math

import pytest

from safepoint import Evidence, InvalidArgument, Unavailable
from safepoint.core.ports import Topic
from tests.support.pipeline import consumers
from tests.support.stores import crashing, messages_of, redis_of
from tests.support.waiting import until

SAID = [Evidence(source="transcript:12", excerpt="I can't find it")]


async def test_only_a_committed_claim_is_a_fact(sp, pipeline):
    async with sp.run("case") as run:
        for field, confidence, evidence, status, reasons in (
            ("sure", 0.82, SAID, "committed", []),
            ("weak", 0.8199, SAID, "queued_for_review", ["low_confidence"]),
            ("bare", 1, [], "queued_for_review", ["no_source_attribution"]),
            ("blank", 0, [Evidence(source=" ")], "queued_for_review", ["low_confidence", "no_source_attribution"]),
        ):
            verdict = await run.claim(field, ["yes"], confidence=confidence, evidence=evidence, wait=30)
            assert (verdict.status, verdict.reasons) == (status, reasons)
        with pytest.raises(TypeError, match="status"):
            bool(verdict)
        with pytest.raises(TypeError):
            run.facts["weak"] = True
        run.facts["sure"].append("tampered")
        assert run.facts == {"sure": ["yes"]}


async def test_a_bad_confidence_never_reaches_the_gate(sp):
    async with sp.run("case") as run:
        for confidence in (math.nan, 82, True, -0.1, "0.9", None):
            with pytest.raises(InvalidArgument, match="confidence"):
                await run.claim("stolen", True, confidence=confidence, evidence=SAID)
    assert await sp.history("case") == []


async def test_a_gate_that_is_down_commits_nothing_and_its_verdicts_come_later(sp, settings):
    async with sp.run("case") as run:
        for value in ("lost", "stolen", "stolen"):
            assert (await run.claim("card", value, confidence=0.9, evidence=SAID, wait=0)).status == "pending"
        assert run.facts == {}
    assert len(await sp.history("case")) == 2, "the same claim again writes nothing"

    async def judged():
        return (await sp.show("case")).facts

    async with consumers(settings, "gate"):
        await until(judged)
    async with sp.run("case") as run:
        assert run.facts == {"card": "stolen"}
        again = await run.claim("card", "lost", confidence=0.9, evidence=SAID, wait=0)
        assert (again.status, run.facts) == ("pending", {})


async def test_a_claim_that_never_reached_the_gate_is_sent_by_the_next_opening(sp, settings, pipeline, monkeypatch):
    log = sp._connected().backend.log
    append = log.append_all

    async def lose_claims(topic, *message):
        if topic is Topic.CLAIMS:
            raise Unavailable
        return await append(topic, *message)

    with monkeypatch.context() as patch:
        patch.setattr(log, "append_all", lose_claims)
        async with crashing(sp, "case") as run:
            await run.claim("card", "lost", confidence=0.9, evidence=SAID, wait=0)
    assert await messages_of(settings, Topic.CLAIMS) == []
    async with sp.run("case") as run:
        assert (await run.claim("card", "lost", confidence=0.9, evidence=SAID, wait=30)).status == "committed"


async def test_a_person_makes_a_held_claim_a_fact_and_it_outlives_snapshots(sp, pipeline):
    async with sp.run("case") as run:
        held = await run.claim("card", "lost", confidence=0.5, evidence=SAID, wait=30)
        await until(sp.reviews.list)
        await sp.reviews.assess(held.id, "It was taken", reviewer="supervisor")
        await sp.reviews.decide(held.id, "override", value="stolen", note="See line 12", reviewer="supervisor")
        # A snapshot by a writer that has not yet heard the decision.
        run.state["transcript"] = "x" * 50_000
    for open_run in (sp.run, lambda run_id: crashing(sp, run_id), sp.run):
        async with open_run("case") as run:
            assert run.facts == {"card": "stolen"}


async def test_a_claim_whose_write_timed_out_is_judged_when_it_is_made_again(sp, pipeline, monkeypatch):
    async def down(*_):
        raise Unavailable

    async with sp.run("case") as run:
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(sp._connected().backend.log, "append", down)
            await run.claim("card", "lost", confidence=0.9, evidence=SAID)
        assert (await run.claim("card", "lost", confidence=0.9, evidence=SAID, wait=30)).status == "committed"


async def test_a_late_verdict_reaches_the_facts_of_an_open_run(sp, settings):
    async with sp.run("case") as run:
        assert (await run.claim("card", "lost", confidence=1, evidence=SAID, wait=0)).status == "pending"
        async with redis_of(settings) as redis:
            await until(lambda: redis.pubsub_channels(f"{settings.namespace}:*"))
        async with consumers(settings, "gate"):
            assert await until(lambda: run.facts) == {"card": "lost"}
