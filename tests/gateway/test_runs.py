"""Each call of the API, and that a run passes between it and the SDK."""

import asyncio

import pytest

from safepoint import EffectRejected, Evidence, RunBusy, Safepoint
from safepoint.core.log.span_ids import span_of
from safepoint.core.policy.model import Policy
from safepoint.core.ports import EVERYTHING
from safepoint.testing import World
from tests.gateway.agent import Agent, Refusal
from tests.gateway.copies import Copy, refused, token

GROUNDS = {
    "confidence": 0.99,
    "evidence": [{"source": "transcript:12", "excerpt": "I can't find it", "retrieved_at": "2026-03-02T09:40:00.000Z"}],
}


async def events(world, run_id="case"):
    return [each.event for each in await world.sp.history(run_id)]


async def never(*_, **__):
    raise AssertionError("This was recorded, and must not run again.")


async def test_the_sdk_carries_on_a_run_that_began_over_http(world, agent):
    async with agent.run("case", customer="c-42") as run:
        assert not run.opened["resumed"]
        await run.call("checkpoint", event="account_verified", state={"account": "a-1"}, steps=["verify"])
        started = await run.call("effects/intent", name="order", args=["a-1"], kwargs={"rush": True})
        await run.call("effects/result", name="order", value={"order": 7})
        await run.call("effects/intent", name="refund")
        await run.call("effects/result", name="refund", outcome="rejected", value="too late")
        judged = await run.call("claim", field="stolen", value=True, **GROUNDS)
        assert (judged["verdict"]["status"], judged["facts"]) == ("committed", {"stolen": True})
        await run.call("checkpoint", steps=["order"])
        with pytest.raises(RunBusy):
            await world.sp.run("case", wait=0).__aenter__()
    before = await events(world)

    async with world.sp.run("case", customer="c-42", wait=0) as run:
        assert (run.resumed, run.state, run.facts) == (True, {"account": "a-1"}, {"stolen": True})
        await run.step(never, name="verify")
        assert await run.effect("order", never, "a-1", kwargs={"rush": True}) == {"order": 7}
        with pytest.raises(EffectRejected, match="too late"):
            await run.effect("refund", never)
        verdict = await run.claim("stolen", True, confidence=0.99, evidence=[Evidence(**GROUNDS["evidence"][0])])
        assert verdict.id == judged["verdict"]["id"]
    assert await events(world) == before
    assert (await world.sp.show("case")).effects[0].idempotency_key == started["idempotency_key"]
    assert await world.sp.verify("case")


async def test_an_openings_labels_are_the_runs_and_its_claims(world, agent):
    async with agent.run("case", labels={"model": "m1"}) as run:
        await run.call("claim", field="stolen", value=True, **GROUNDS)
    assert (await world.sp.show("case")).labels == {"model": "m1"}
    claims = [span for span in await world.spans() if span.name == "claim_made"]
    assert [span.attributes["safepoint.label.model"] for span in claims] == ["m1"]
    with refused(422, "invalid_argument"):
        await agent.open("case", labels={"model": "m" * 65})


async def test_http_carries_on_a_run_that_began_in_the_sdk(world, agent):
    keys = []

    async def place(account, *, idempotency_key):
        return "order-1"

    async def text(*, idempotency_key):
        keys.append(idempotency_key)
        raise TimeoutError

    async with world.sp.run("case", customer="c-42") as run:
        await run.step(lambda run: run.state.update(account="a-1"), name="verify")
        await run.effect("order", place, "a-1")
        with pytest.raises(Exception, match="may or may not"):
            await run.effect("text", text, in_doubt="retry")

    with refused(409, "customer_mismatch"):
        await agent.open("case", customer="c-43")
    async with agent.run("case", wait=0) as run:
        assert (run.state, run.steps, run.opened["in_doubt"]) == ({"account": "a-1"}, {"verify"}, ["text"])
        assert await run.effect("order", never, "a-1") == "order-1"
        with refused(409, "effect_conflict"):
            await run.call("effects/intent", name="order", args=["a-2"])
        for route, body in (("effects/intent", {"name": "text again"}), ("finish", {})):
            with refused(409, "effect_in_doubt") as caught:
                await run.call(route, **body)
            assert caught.value.details == {"names": ["text"]}
        assert await run.call("effects/intent", name="text", in_doubt="retry") == {
            "status": "start",
            "idempotency_key": keys[0],
            "value": None,
        }
        await run.call("effects/result", name="text", value="sent")
        await run.call("finish", result={"order": "order-1"}, summary="Replaced.", state={"done": True})
        with refused(409, "run_finished"):
            await run.call("checkpoint")
    assert (await world.sp.result("case"), await world.sp.state("case")) == ({"order": "order-1"}, {"done": True})
    with refused(409, "run_finished") as caught:
        await agent.open("case", wait=0)
    assert caught.value.details == {"status": "completed", "result": {"order": "order-1"}}


async def test_an_ephemeral_checkpoint_is_a_span_that_saves_nothing_and_waits_for_nothing(world, agent):
    run = await agent.open("case")
    for part in ("kafka", "redis", "postgres"):
        await world.stop(part)
    marked = await run.call("checkpoint", event="tool_called", attributes={"tool": "crm"}, state={"n": 1})
    assert marked == {"tier": "ephemeral", "saved": False}
    for part in ("kafka", "redis", "postgres"):
        await world.start(part)
    await world.advance(1)
    (span,) = [each for each in await world.spans() if each.name == "tool_called"]
    assert "crm" in span.attributes.values()
    assert await world.sp.state("case") == {}


async def test_an_opening_links_to_the_callers_trace_and_its_records_hang_from_it(world, copies, agent):
    await (await agent.open("case")).call("release", state={"n": 1})
    copies[0].headers["traceparent"] = f"00-{'a' * 32}-{'b' * 16}-01"
    await (await agent.open("case", via=copies[0])).call("checkpoint", via=copies[1])
    cursor = await world.sp._read("case", None, EVERYTHING)
    opening, checkpoint = (each.record for each in cursor.entries[-2:])
    assert opening.header.link == f"{'a' * 32}-{'b' * 16}"
    assert checkpoint.header.under == span_of(opening)


async def test_an_effect_in_doubt_is_looked_up_or_held_as_the_agent_chooses(world, agent):
    run = await agent.open("case")
    for name in ("found", "absent", "held"):
        assert (await run.call("effects/intent", name=name, function=name))["status"] == "start"
        await run.call("effects/result", name=name, outcome="in_doubt", value="timed out")
    assert (await agent.get("case"))["in_doubt"] == ["found", "absent", "held"]

    async def answer(value):
        return value

    assert await run.effect("found", never, look_up=lambda **_: answer("first")) == "first"
    assert (await run.call("effects/intent", name="absent", in_doubt="look_up"))["status"] == "look_up"
    await run.call("effects/result", name="absent", outcome="not_applied")
    assert (await run.call("effects/intent", name="absent", function="absent"))["status"] == "start"
    await run.call("effects/result", name="absent", value="second")
    with refused(409, "already_decided"):
        await run.call("effects/result", name="found", value="another")
    with refused(404, "not_found"):
        await run.call("effects/result", name="misspelt")

    with refused(409, "effect_in_doubt"):
        await run.call("effects/intent", name="held")
    # Once it waits for a person, the agent can neither retry it nor settle it.
    for route, body in (("effects/intent", {"in_doubt": "retry"}), ("effects/result", {"outcome": "not_applied"})):
        with refused(409, "effect_in_doubt"):
            await run.call(route, name="held", **body)
    await world.sp.settle("case", "held", "applied", "by hand")
    assert await run.effect("held", never) == "by hand"


async def test_a_key_that_the_provider_may_have_forgotten_is_not_used_again(world, agent):
    await (await agent.open("case")).call("effects/intent", name="order", in_doubt="retry")
    await world.advance(25 * 3600)
    with refused(409, "effect_in_doubt"):
        await (await agent.open("case")).call("effects/intent", name="order", in_doubt="retry")


async def test_a_call_that_is_answered_from_the_record_still_saves_its_state(world, agent):
    run = await agent.open("case")
    await run.call("claim", field="stolen", value=True, state={"a": 1, "b": 2}, **GROUNDS)
    await run.call("claim", field="stolen", value=True, state={"a": 1, "b": 2}, **GROUNDS)
    assert await events(world) == ["claim_made"]
    await run.call("claim", field="stolen", value=True, state={"b": 2, "a": 1}, **GROUNDS)
    assert (await events(world), list(await world.sp.state("case"))) == (["claim_made", "state_saved"], ["b", "a"])
    await run.call("claim", field="stolen", value=True, state={"a": 2}, steps=["asked"], **GROUNDS)
    await run.call("release", steps=["left"])
    assert (again := await agent.open("case", wait=0)).state == {"a": 2}
    assert again.steps == {"asked", "left"}
    for route in ("checkpoint", "effects/intent"):
        with refused(409, "lease_lost"):
            await run.call(route, **{"name": "order"} if route == "effects/intent" else {})


async def test_the_latest_claim_is_not_made_twice_and_an_earlier_value_is_claimed_anew(world, agent):
    async def claim(run, *values):
        return [await run.call("claim", field="city", value=value, **GROUNDS) for value in values][-1]["facts"]

    async with agent.run("case") as run:
        await claim(run, "Leeds", "York")
    async with agent.run("case") as run:
        assert await claim(run, "York", "York") == {"city": "York"}
        assert await events(world) == ["claim_made"] * 2
        assert await claim(run, "Leeds", "Leeds") == {"city": "Leeds"}
    assert await events(world) == ["claim_made"] * 3


async def test_no_claim_is_a_fact_without_the_gate(world, agent):
    await world.stop("gate")
    async with agent.run("case") as run:
        judged = await run.call("claim", field="stolen", value=True, wait=0, **GROUNDS)
        assert (judged["verdict"]["status"], judged["facts"]) == ("pending", {})
        await run.call("claim", field="guess", value=1, confidence=0.99, evidence=[], wait=0)
    await world.start("gate")
    assert (await agent.open("case")).opened["facts"] == {"stolen": True}


async def test_a_person_decides_a_proposal_while_the_request_waits(world, agent):
    run, asked = await agent.open("case"), {"name": "refund", "conclusion": "Faulty", "action": {"pay": 39}, **GROUNDS}
    pending = await run.call("propose", **asked)
    assert (pending["status"], await agent.get("case", "status")) == ("pending", {"status": "input-required"})
    with refused(409, "proposal_conflict"):
        await run.call("propose", **asked | {"action": {"pay": 390}})
    waiting = asyncio.create_task(run.call("propose", wait=30, **asked))
    await world.sp.reviews.assess(pending["id"], "Looks faulty.", reviewer="senior")
    await world.sp.reviews.decide(pending["id"], "approve", reviewer="senior")
    assert await waiting == pending | {"status": "approved", "action": {"pay": 39}, "reviewer": "senior"}

    await run.call("effects/intent", name="order")
    handoff = await run.call("handoff", queue="fraud", summary="Needs a person.")
    assert handoff["status"] == "pending"
    assert (await world.sp.reviews.show(handoff["id"])).details["open_effects"] == ["order"]


async def test_each_signal_is_taken_once_and_in_order(world, agent):
    run = await agent.open("case")
    assert (await run.call("wait-for", signal="reply"))["status"] == "pending"
    for value in ("one", "one", "two", "three"):
        await agent.send("POST", "/v1/runs/case/signal", {"signal": "reply", "signal_id": value, "value": value})
    first = await run.call("wait-for", signal="reply")
    assert first["value"] == "one"
    assert await run.call("wait-for", signal="reply") == first  # As the first answer may never have arrived.
    for _ in range(2):
        await run.call("checkpoint", state={"heard": "one"}, acks=[first["ack"]])
    assert (await run.call("wait-for", signal="reply"))["value"] == "two"
    await world.advance(10)  # The agent dies, and "two" has left no trace.

    async with agent.run("case") as run:
        with refused(422, "invalid_argument"):
            await run.call("checkpoint", acks=[first["ack"]])
        second = await run.call("wait-for", signal="reply")
        assert second["value"] == "two"
        await run.call("release", acks=[second["ack"]])
    async with world.sp.run("case") as held:
        assert (await held.wait_for("reply")).value == "three"
    run = await agent.open("case")
    assert (await run.call("wait-for", signal="reply", timeout=2))["status"] == "pending"
    await world.advance(2.5)
    assert (await run.call("wait-for", signal="reply", timeout=2))["status"] == "expired"


async def test_a_cancel_stops_new_effects_and_lets_those_in_flight_be_recorded(world, agent):
    run = await agent.open("case")
    await run.call("effects/intent", name="order")
    await world.sp.cancel("case")
    for call in (
        run.post("renew"),
        run.call("effects/intent", name="refund"),
        run.call("checkpoint"),
        run.call("finish"),
    ):
        with refused(409, "run_finished"):
            await call
    await run.call("effects/result", name="order", value=1)
    await run.call("release")
    assert [(each.name, each.status) for each in (await world.sp.show("case")).effects] == [("order", "applied")]


async def test_a_release_says_so_when_a_cancel_has_lost_its_state(world, agent):
    run = await agent.open("case")
    await world.sp.cancel("case")
    for _ in ("first try", "retry"):
        with refused(409, "run_finished"):
            await run.post("release", seq=1, state={"account": "a-1"})


async def test_a_state_keeps_its_version_until_the_agent_replaces_it(agent):
    async with agent.run("case") as run:
        await run.call("checkpoint", state={"name": "old"})
    async with agent.run("case", version=2) as run:
        await run.call("effects/intent", name="order")
        assert run.opened["version"] == (await agent.get("case"))["version"] == 1
        await run.call("checkpoint", state={"names": ["old"]})
    with refused(409, "state_mismatch"):
        await agent.open("case")
    assert (await agent.open("case", version=2, wait=0)).opened["version"] == 2


async def test_contracts_hold_over_http():
    contracts = dict.fromkeys(("account_verified", "tool_called"), "state.account")
    async with World(Safepoint(policy=Policy(), contracts=contracts)) as world:
        run = await Agent([Copy(world.sp)], token()).open("case")
        for event in contracts:
            with refused(422, "contract_violation"):
                await run.call("checkpoint", event=event, state={})
            await run.call("checkpoint", event=event, state={"account": "a-1"})
        assert await events(world) == ["account_verified"]


async def test_an_address_is_looked_up_in_the_profiles_and_then_with_the_resolver(world):
    @world.sp.profiles.resolver
    async def owner(address):
        return {"+14155552671": "c-1", "+14155552672": None}[address]

    async def find(address, tenant="default"):
        agent = Agent([Copy(world.sp)], token(tenant))
        return (await agent.send("POST", "/v1/customers/find", {"address": address}))["customers"]

    await world.sp.profiles.put("c-2", addresses=["lee@example.com"])
    found = [await find(each) for each in ("tel:+1 415 555 2671", "Lee@example.com", "+14155552672")]
    assert (found, await find("+14155552671", "other")) == ([["c-1"], ["c-2"], []], [])
    with refused(503, "unavailable"):
        await find("+14155552673")


async def test_profiles_and_context(world, agent):
    fields = {"account_status": "active", "tenant": "a field like any other"}
    await agent.send("PUT", "/v1/profiles/c%2F42", {"addresses": ["+1 415 555 2671"], "fields": fields})
    await world.sp.contacts.send("call-1", address="+14155552671")
    await world.settle()
    staged = await agent.send("GET", "/v1/contexts/call-1")
    assert [staged[part] for part in ("customer", "verified", "profile", "staged")] == ["c/42", False, None, True]
    await world.sp.contacts.send("call-3", customer="c/42", source="ivr")
    await world.settle()
    named = await agent.send("GET", "/v1/contexts/call-3", source="ivr")
    assert (named["verified"], named["profile"]) == (True, fields)
    assert (await agent.send("GET", "/v1/contexts/call-3", source="chat"))["customer"] is None
    assert (await agent.send("GET", "/v1/contexts/call-2"))["customer"] is None

    run = await agent.open()
    assert "profile" in (await run.post("context"))["missing"]
    await run.call("identify", customer="c/42")
    assert (await run.post("context"))["profile"] == fields
    await run.call("finish", summary="Replaced a card.")
    context = await (await agent.open(customer="c/42")).post("context")
    assert [each["summary"] for each in context["recent"]] == ["Replaced a card."]


@pytest.mark.parametrize("run_id", ["a/state", "100%25", "Zoë ☎ 客?#"])
async def test_the_reads_see_every_acknowledged_boundary(world, agent, run_id):
    await world.stop("persister")
    state = {"text": "nul \0 and 😀", "large": 2**63, "half": 0.5, "whole": 1.0, "none": None}
    run = await agent.open(run_id, customer="c-42")
    await run.call("checkpoint", event="intent_confirmed", state={"n": 1})
    await run.call("checkpoint", state=state, steps=["verify"])
    await run.call("fail", reason="The caller hung up.")
    history = (await agent.get(run_id, "history"))["history"]
    assert [(each["event"], each["name"]) for each in history][1:] == [
        ("step_completed", "verify"),
        ("run_failed", None),
    ]
    assert repr((await agent.get(run_id, "state"))["state"]) == repr(await world.sp.state(run_id)) == repr(state)
    assert await agent.get(run_id, "state", at=history[0]["id"]) == {"state": {"n": 1}}
    assert (await agent.get(run_id))["result"] == "The caller hung up."
    await world.start("persister")
    assert [each["id"] for each in (await agent.send("GET", "/v1/runs", status="failed"))["runs"]] == [run_id]
    [listed] = (await agent.send("GET", "/v1/runs", outcome="failed", since="1h"))["runs"]
    for other in ({"after": listed["cursor"]}, {"label": "prompt=v2"}, {"until": "1h"}, {"since": "2999-01-01"}):
        assert await agent.send("GET", "/v1/runs", outcome="failed", **other) == {"runs": []}
    assert await agent.send("GET", "/v1/runs", having="no_person", forks=False) == {"runs": [listed]}
    for other in ({"having": "handoff"}, {"tool": "unused"}, {"slower_than": 0.5}):
        assert await agent.send("GET", "/v1/runs", **other) == {"runs": []}


async def test_usage_counts_once_for_a_request_that_is_sent_again_and_an_outcome_is_kept(world, agent):
    used = [{"model": "small", "input_tokens": 10, "output_tokens": 2, "cost": 0.5}]
    run = await agent.open("case")
    for seq, route, body in [
        (1, "checkpoint", {"event": "tool_called"}),
        (2, "checkpoint", {"state": {"a": 1}}),
        (3, "effects/intent", {"name": "order"}),
        (4, "effects/result", {"name": "order"}),
        (5, "effects/intent", {"name": "order"}),
        (7, "finish", {"outcome": "resolved"}),
    ]:
        for _ in range(2):
            await run.post(route, seq=seq, usage=used, **body)
        if seq == 5:
            for bad in ({"outcome": "All fine"}, {"usage": [{"model": "small", "input_tokens": -1}]}):
                with pytest.raises(Refusal, match="invalid_argument"):
                    await run.post("finish", seq=6, **bad)

    shown = await agent.get("case")
    assert shown["outcome"] == "resolved"
    assert shown["usage"] == {
        "small": {"calls": 6, "input_tokens": 60, "output_tokens": 12, "cached_tokens": 0, "cost": 3.0}
    }
