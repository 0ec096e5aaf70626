"""Facts, proposals, handoffs and signals keep the SDK's rules, whichever copy answers and whichever reply is lost."""

import pytest

from tests.gateway.copies import refused

pytestmark = pytest.mark.usefixtures("any_network")

EVIDENCE = [{"source": "transcript:12"}]


async def claim(run, value, confidence=0.99):
    return await run.call("claim", field="city", value=value, confidence=confidence, evidence=EVIDENCE, wait=30)


async def decide(world, review, *decision, **details):
    await world.settle()
    await world.sp.reviews.assess(review, "Checked.", reviewer="senior")
    await world.sp.reviews.decide(review, *decision, reviewer="senior", **details)


async def reviews(world):
    await world.settle()
    return await world.sp.reviews.list()


async def signal(agent, signal_id, value):
    await agent.send("POST", "/v1/runs/case/signal", {"signal": "reply", "signal_id": signal_id, "value": value})


async def test_a_claim_neither_escapes_its_review_nor_replaces_the_decision(world, agent):
    run = await agent.open("case")
    assert (await claim(run, "Leeds"))["facts"] == {"city": "Leeds"}
    assert (await claim(run, "York", 0.5))["facts"] == {}
    again = await claim(run, "York")
    assert (again["verdict"]["reasons"], again["facts"]) == (["already_under_review"], {})
    await decide(world, again["verdict"]["id"], "override", value="Hull", note="On the bill.")
    assert (await claim(run, "Bath"))["verdict"]["reasons"] == ["contradicts_reviewer"]


@pytest.mark.parametrize("reopened", [False, True])
async def test_going_back_to_a_value_ends_at_it(agent, reopened):
    run = await agent.open("case")
    for value in ("Leeds", "York", "Leeds"):
        facts = (await claim(run, value))["facts"]
        if reopened:
            await run.call("release")
            run = await agent.open("case", wait=0)
    assert facts == {"city": "Leeds"}


async def test_a_resumed_agent_repeats_no_claim_unless_it_goes_back_to_an_earlier_one(agent):
    async def claims(*made):
        async with agent.run("case", wait=0) as run:
            return [await claim(run, *each) for each in made]

    first, held = await claims(["Leeds"], ["York", 0.5])
    assert await claims(["York", 0.5]) == [held]
    (back,) = await claims(["Leeds"])
    assert (back["verdict"]["id"] != first["verdict"]["id"], back["facts"]) == (True, {"city": "Leeds"})


async def test_a_proposal_with_no_action_is_bound_to_its_conclusion(world, agent):
    run, asked = await agent.open("case"), {"name": "refund", "confidence": 0.7, "evidence": EVIDENCE}
    await decide(world, (await run.call("propose", conclusion={"refund": 39.0}, **asked))["id"], "approve")
    assert (await run.call("propose", conclusion={"refund": 39}, **asked))["status"] == "approved"
    with refused(409, "proposal_conflict"):
        await run.call("propose", conclusion={"refund": 3900}, **asked)
    asked |= {"name": "credit", "conclusion": "Late"}
    assert await run.call("propose", action=5.0, **asked) == await run.call("propose", action=5, **asked)


@pytest.mark.parametrize("ending", [("finish", {}), ("fail", {"reason": "no"})], ids=["finish", "fail"])
async def test_a_run_that_ends_withdraws_what_it_asked_of_people(world, agent, ending):
    run = await agent.open("case")
    await run.call("propose", name="refund", conclusion="Faulty", confidence=0.7, evidence=EVIDENCE)
    await run.call("handoff", queue="fraud", summary="A stolen card.")
    assert len(await reviews(world)) == 2
    await run.call(ending[0], **ending[1])
    assert await reviews(world) == []


@pytest.mark.parametrize("then", ["nothing", "a release", "a crash"])
async def test_a_second_handoff_is_refused_and_a_resumed_one_may_be_reworded(world, agent, then):
    run, summary = await agent.open("case"), "A stolen card."
    handoff = await run.call("handoff", queue="fraud", summary=summary)
    await world.settle()
    await world.sp.reviews.hand_back(handoff["id"], reviewer="senior", value="Blocked.")
    if then != "nothing":
        await (run.call("release") if then == "a release" else world.advance(4))
        run = await agent.open("case", wait=0)
    summary = "The card was stolen." if then == "a crash" else summary
    for _ in range(2):
        assert (await run.call("handoff", queue="fraud", summary=summary))["value"] == "Blocked."
    with refused(409, "handoff_conflict"):
        await run.call("handoff", queue="fraud", summary="A disputed transfer.")


async def test_a_signal_is_neither_replaced_nor_left_unread_in_silence(world, agent):
    run = await agent.open("case")
    await signal(agent, "1", "Cancel the order.")
    with refused(409, "signal_conflict"):
        await signal(agent, "1", "Go ahead.")
    await run.call("wait-for", signal="reply")  # The agent never saves its ack.
    await run.call("finish")
    assert len(await reviews(world)) == 1
    assert (await agent.get("case"))["unread_signals"] == {"reply": ["Cancel the order."]}


async def test_a_step_with_an_unlisted_event_is_saved(world, agent):
    run = await agent.open("case")
    assert (await run.call("checkpoint", event="my_event", state={"n": 1}, steps=["verify"]))["saved"]
    assert not (await run.call("checkpoint", event="my_event", state={"n": 2}))["saved"]
    await world.advance(4)
    assert ((again := await agent.open("case")).state, again.steps) == ({"n": 1}, {"verify"})


async def test_a_run_whose_opening_was_never_heard_is_not_the_customers_session(world, agent):
    async with agent.run("case", customer="c-42") as run:
        await run.call("checkpoint", state={"n": 1})
    await world.advance(1)
    await agent.open(customer="c-42")
    await world.settle()
    assert (await (await agent.open(customer="c-42")).post("context"))["session"]["id"] == "case"


async def test_an_empty_state_is_saved_with_its_version(agent):
    await (await agent.open("case", version=2)).call("release", state={})
    reopened = (await agent.open("case", version=3)).opened
    assert (reopened["resumed"], reopened["version"]) == (True, 2)
