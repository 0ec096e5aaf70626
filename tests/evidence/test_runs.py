import asyncio
import json

import pytest
from pydantic import BaseModel

from safepoint import ContractViolation, Evidence, GatePolicy, Inference, InvalidArgument, Policy, Safepoint
from safepoint.core.limits import SOURCE_BYTES_MAX, SOURCES_LISTED_MAX
from safepoint.core.log.records import Claim
from safepoint.core.policy.claims import judge
from safepoint.core.policy.model import Rule
from safepoint.testing import World
from tests.evidence.asking import HELD, stored, verdict_on
from tests.workers.hosting import decide

UNCHECKED = Policy(gate=GatePolicy(verify_excerpts=False))


async def lookup(idempotency_key):
    return {"status": "delivered on Monday"}


async def test_an_excerpt_must_be_in_the_source_that_it_cites_if_the_run_has_that(world):
    await world.sp.profiles.put("c-1", tier="gold since 2019")

    @world.sp.agent("desk")
    async def desk(run, _):
        run.state["messages"] = [{"role": "user", "content": "It never came"}]
        await run.effect("orders", lookup)
        run.source("policy", "Refunds take five days.")
        return [await verdict_on(run, *each) for each in cases]

    cases = {
        ("transcript:1", "it never came"): "committed",
        ("messages", "it never came"): "committed",
        ("orders", "delivered on Monday"): "committed",
        ("policy", "five days"): "committed",
        ("input", "ticket 7"): "committed",
        ("context", "gold since 2019"): "committed",
        ("crm", "gold since 2019"): "committed",
        ("Orders", ""): "committed",
        ("orders", "it never came"): HELD,
        ("context", "it never came"): HELD,
        ("transcript", "it came broken"): HELD,
        ("crm", "it came broken"): HELD,
        ("crm", ""): HELD,
        ("crm", "..."): HELD,
    }
    result = await world.sp.result(await world.sp.start("desk", input="Ticket 7", customer="c-1"))
    assert dict(zip(cases, result, strict=True)) == cases


async def test_one_invented_excerpt_holds_the_claim_and_the_same_claim_is_not_made_again(world):
    evidence = [Evidence(source="said", excerpt="it broke"), Evidence(source="said", excerpt="it burned")]
    async with world.sp.run("r", state={"said": "Sadly it broke today"}) as run:
        first = await run.claim("cause", "fire", confidence=1, evidence=evidence)
    async with world.sp.run("r") as run:
        run.state["said"] += ", and it burned"
        assert await run.claim("cause", "fire", confidence=1, evidence=evidence) == first
    review = await world.sp.reviews.show(first.id)
    assert (first.reasons, review.details, review.evidence) == (["evidence_not_found"], {}, evidence)
    assert [each.pieces() for each in review.checks] == [[("Sadly ", False), ("it broke", True), (" today", False)], []]


async def test_the_live_state_counts_inside_a_step(world):
    async def listen(run):
        run.state["said"] = "It never came"
        assert await verdict_on(run, "said", "never came") == "committed"

    async with world.sp.run() as run:
        await run.step(listen)


class Case(BaseModel):
    said: str = "I paid 39"
    amount: Inference[int] | None = None
    raw: str = ""


async def test_a_models_output_does_not_vouch_for_its_own_quote(world):
    output = Inference[int](quote="I paid 89", value=89, confidence=0.99)

    async def parse(idempotency_key):
        return output.model_dump()

    async def chat(messages, idempotency_key):
        return "I paid 89"

    async def complete(idempotency_key):
        return {"object": "text_completion", "choices": [{"text": "I paid 89"}]}

    async with world.sp.run("r", state=Case(amount=output, raw=output.model_dump_json())) as run:
        await run.effect("parse", parse)
        await run.effect("chat", chat, [{"role": "user", "content": "Hello"}])
        await run.effect("complete", complete)
    async with world.sp.run("r", state=Case) as run:
        for source in ("transcript", "state", "amount", "raw", "parse", "chat", "complete"):
            assert (await run.claim(source, **output.as_claim(source))).reasons == ["evidence_not_found"]
        assert await verdict_on(run, "chat", "") == HELD
        assert await verdict_on(run, "transcript", "I paid 39") == "committed"


async def test_a_source_is_stored_once_outside_the_hot_copy_and_outlives_its_opening(world):
    for awaits in (False, True):
        async with world.sp.run("r") as run:
            adding = run.source("policy", "Refunds take five days.")
            if awaits:
                await adding
            await run.checkpoint("step_completed")
            assert b"five days" not in run._opened.stored.to_hot_copy(
                run._opened.ref, world.sp._connected().backend.keys
            )
    assert (await stored(world.sp, "r")).count(b"five days") == 1
    async with world.sp.run("r") as run:
        run.state["said"] = "It takes a year"
        assert await verdict_on(run, "policy", "takes a year") == HELD
        assert await verdict_on(run, "policy", "five days") == "committed"


async def test_an_awaited_source_is_durable_and_is_no_boundary(world):
    async with world.sp.run() as run:
        await run.source("policy", "Refunds take five days.")
        assert b"five days" in await stored(world.sp, run.id)
    async with world.sp.run(run.id) as run:
        assert not run.resumed


async def test_the_journal_lists_only_the_latest_sources_and_the_rest_still_count(world):
    async with world.sp.run("r") as run:
        for number in range(SOURCES_LISTED_MAX + 1):
            run.source(f"page {number}", f"Text {number}.")
    async with world.sp.run("r") as run:
        assert len(run._opened.journal.sources) == SOURCES_LISTED_MAX
        assert [await verdict_on(run, "page 0", each) for each in ("Text 1", "Text 0")] == [HELD, "committed"]


async def test_a_source_may_be_added_from_an_effects_thread(world):
    async with world.sp.run() as run:
        await run.effect("search", lambda idempotency_key: run.source("page", "Open until six.") and None)
        assert await verdict_on(run, "page", "until six") == "committed"


async def test_a_bad_source_is_refused(world):
    async with world.sp.run() as run:
        for source_id, text in ("", "x"), ("page", {"a": 1}), ("page", "x" * (SOURCE_BYTES_MAX + 1)):
            with pytest.raises(InvalidArgument):
                run.source(source_id, text)


async def test_a_consumed_signal_counts_and_a_log_that_cannot_be_read_holds_the_claim(world, monkeypatch):
    async with world.sp.run("r") as run:
        await world.sp.signal("r", "form", {"text": "The roof leaks"})
        await run.wait_for("form", wait=5)
        await run.checkpoint("step_completed")
        with monkeypatch.context() as patch:
            patch.setattr("safepoint.sdk.run.sources.Reader.read", lambda *_: asyncio.Event().wait())
            patch.setattr("safepoint.sdk.run.sources._READ_SECONDS", 0.01)
            unread = await run.claim("a", 1, confidence=1, evidence=[Evidence(source="form", excerpt="roof leaks")])
        assert await verdict_on(run, "form", "roof leaks") == "committed"
    assert [(each.found, each.incomplete) for each in (await world.sp.reviews.show(unread.id)).checks] == [
        (False, True)
    ]


async def test_only_the_gate_can_turn_the_check_off(world):
    async with (await world.client(policy=UNCHECKED)).run() as run:
        assert await verdict_on(run, "crm", "invented") == HELD


async def test_with_the_check_off_reviewers_are_not_warned():
    async with World(Safepoint(policy=UNCHECKED)) as world, world.sp.run() as run:
        assert await verdict_on(run, "crm", "elsewhere") == "committed"
        evidence = [Evidence(source="crm", excerpt="elsewhere")]
        for asked in (
            await run.claim("a", 1, confidence=0.1, evidence=evidence),
            await run.propose("b", "", evidence=evidence),
        ):
            assert (await world.sp.reviews.show(asked.id)).checks == [None]


def test_a_claim_that_was_stored_with_no_check_is_judged_as_before():
    assert judge(Claim(value=1, confidence=1, evidence=[Evidence(source="crm")]), Rule()) == ("committed", [])


async def test_a_proposal_needs_no_confidence_and_no_evidence(world):
    async with world.sp.run() as run:
        pending = await run.propose("refund", "Large refunds need sign-off", action=900)
        assert "confidence" not in (await decide(world.sp, pending)).details
        assert (await run.propose("refund", "Large refunds need sign-off", action=900, wait=5)).action == 900


async def test_an_effect_starts_only_with_the_facts_that_it_requires(world):
    paid, said = [], [Evidence(source="said", excerpt="39")]

    def pay(name):
        return run.effect(name, lambda idempotency_key: paid.append(name) or "paid", requires=["facts.amount"])

    async with world.sp.run("r", state={"said": "39"}) as run:
        with pytest.raises(ContractViolation, match=r"facts\.amount.*Claim it first"):
            await pay("first")
        run._opened.claims.keep_facts_current = lambda: None  # As when Redis loses the hint.
        await world.stop("gate")
        await run.claim("amount", 39, confidence=1, evidence=said, wait=0)
        await world.start("gate")
        await world.settle()
        assert await pay("first") == "paid"
        await run.claim("amount", 89, confidence=0.1, evidence=said)
        with pytest.raises(ContractViolation, match="waiting for the gate or a reviewer"):
            await pay("second")
        assert await pay("first") == "paid"
        with pytest.raises(InvalidArgument, match="list of facts"):
            await run.effect("third", lookup, requires=["amount"])
    assert paid == [each.name for each in (await world.sp.show("r")).effects] == ["first"]


def test_an_inference_fits_strict_structured_output():
    schema = Inference[list[int]].model_json_schema()
    assert (schema["additionalProperties"], schema["required"]) == (False, ["quote", "value", "confidence"])
    assert schema["title"].isidentifier()
    assert not any(f'"{keyword}"' in json.dumps(schema) for keyword in ("default", "minimum", "maximum"))
    with pytest.raises(ValueError, match="from 0 to 1"):
        Inference[int](quote="", value=1, confidence=95)


def test_an_inference_without_a_quote_has_no_evidence():
    arguments = Inference[int](quote=" ... ", value=1, confidence=1).as_claim(confidence=0.5)
    assert arguments == {"value": 1, "confidence": 0.5, "evidence": []}
