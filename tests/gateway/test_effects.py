"""An effect happens once over HTTP, whatever it is named, whichever copy answers and whichever reply is lost."""

import pytest

from safepoint import AlreadyDecided, InvalidArgument
from tests.gateway.copies import refused

pytestmark = pytest.mark.usefixtures("any_network")


def pay(name, amount=39, **more):
    return {"name": name, "function": "pay", "args": [amount], **more}


async def paid(run, name, amount=39, **result):
    intent = await run.call("effects/intent", **pay(name, amount))
    assert intent["status"] == "start"
    await run.call("effects/result", name=name, value=f"receipt of {name}", **result)
    return intent["idempotency_key"]


async def after_a_crash(world, agent):
    await world.advance(4)
    return await agent.open("case", wait=0)


async def reviews(world):
    await world.settle()
    return [each.name for each in await world.sp.reviews.list()]


async def test_a_doubt_waits_for_a_person_under_any_name(world, agent):
    await agent.send("PUT", "/v1/profiles/c-42", {})
    await (await agent.open("case", customer="c-42")).call("effects/intent", **pay("first"))
    run = await after_a_crash(world, agent)
    others = [pay("second", 40), {"name": "unnamed"}, pay("renamed"), pay("first"), pay("first", in_doubt="retry")]
    for route, body in [("finish", {}), *(("effects/intent", each) for each in others)]:
        with refused(409, "effect_in_doubt") as caught:
            await run.call(route, **body)
        assert (caught.value.details, await reviews(world)) == ({"names": ["first"]}, ["first"])
    assert (await (await agent.open(customer="c-42")).post("context"))["session"]["in_doubt"] == ["first"]
    await world.sp.settle("case", "first", "applied", "by hand")
    assert (await run.call("effects/intent", **pay("renamed")))["value"] == "by hand"
    await run.call("finish")


@pytest.mark.parametrize("route", ["release", "fail", "effects/result"])
async def test_a_doubt_that_the_agent_reports_or_leaves_has_a_review(world, agent, route):
    run = await agent.open("case")
    await run.call("effects/intent", **pay("first"))
    bodies = {"release": {}, "fail": {"reason": "no"}, "effects/result": {"name": "first", "outcome": "in_doubt"}}
    await run.call(route, **bodies[route])
    assert await reviews(world) == ["first"]


async def test_a_renamed_retry_has_the_first_key_and_closes_the_review(world, agent):
    run = await agent.open("case")
    first = await run.call("effects/intent", **pay("first", in_doubt="retry"))
    with refused(409, "effect_in_doubt"):  # The agent has not said that it gave up on the first.
        await run.call("effects/intent", **pay("second", in_doubt="retry"))
    await run.call("effects/result", name="first", outcome="in_doubt")
    with refused(409, "effect_in_doubt"):
        await run.call("effects/intent", **pay("another", 40))
    assert await run.call("effects/intent", **pay("second", in_doubt="retry")) == first
    await run.call("effects/result", name="second", value="receipt")
    assert await reviews(world) == []
    assert [(each.name, each.status) for each in (await world.sp.show("case")).effects] == [("first", "applied")]


async def test_effects_may_run_side_by_side_and_be_wanted_twice(agent):
    run = await agent.open("case")
    await run.call("effects/intent", **pay("slow", 5))
    assert await paid(run, "first") != await paid(run, "second")
    await run.call("effects/result", name="slow", value="receipt")
    await run.call("release", state={})
    await paid(await agent.open("case", wait=0), "third")


@pytest.mark.parametrize("then", ["crash", "another effect", "release", "checkpoint"])
async def test_an_outcome_that_no_saved_state_has_answers_the_same_call_after_every_crash(world, agent, then):
    run = await agent.open("case")
    key = await paid(run, "first")
    if then == "another effect":
        await run.call("effects/intent", name="text", function="text")
        await run.call("effects/result", name="text")
    elif then != "crash":
        await run.call(then)
    for name in ("second", "third"):
        run = await after_a_crash(world, agent)
        # This state is from before the answer.
        intent = await run.call("effects/intent", **pay(name, 39.0), state={"asked": name})
        assert intent == {"status": "applied", "idempotency_key": key, "value": "receipt of first"}
    await paid(run, "wanted again")
    await run.call("checkpoint", steps=["paid"])
    await paid(await after_a_crash(world, agent), "and again")


@pytest.mark.parametrize("lost_by", ["a crash", "a cancelled caller"])
async def test_other_arguments_are_refused_until_the_agent_has_heard_of_the_first_payment(world, agent, lost_by):
    run = await agent.open("case")
    await paid(run, "first", unseen=lost_by != "a crash")
    run = await after_a_crash(world, agent) if lost_by == "a crash" else run
    await run.call("checkpoint", state={"n": 1})
    for number in range(2):  # The second agent has heard nothing, as the first saved nothing after the error.
        run = await after_a_crash(world, agent) if number else run
        with refused(409, "effect_unseen") as caught:
            await run.call("effects/intent", **pay("second", 40), state={"n": 2})
        assert caught.value.details == {"name": "first", "result": "receipt of first"}
    await paid(run, "second", 40)


async def test_without_a_function_the_same_arguments_are_refused(world, agent):
    run = await agent.open("case")
    await run.call("effects/intent", name="first", args=[39])
    await run.call("effects/result", name="first", value="receipt")
    with refused(409, "effect_unseen"):
        await (await after_a_crash(world, agent)).call("effects/intent", name="second", args=[39])


async def test_what_the_agent_has_seen_outlasts_a_snapshot(agent):
    run = await agent.open("case")
    await paid(run, "first")
    for number in range(3):  # Large records that save no state, one of which carries a snapshot.
        await run.call("effects/intent", name=f"upload {number}", function="upload", args=[str(number) * 20_000])
        await run.call("effects/result", name=f"upload {number}")
    await paid(run, "second")


async def test_a_settlement_must_fit_and_can_be_corrected_until_the_agent_has_it(world, agent):
    run, asked = await agent.open("case"), pay("first", result_schema={"type": "object", "required": ["id"]})
    with refused(422, "invalid_argument"):
        await run.call("effects/intent", **pay("first", result_schema={"type": "dict"}))
    await run.call("effects/intent", **asked)
    await run.call("effects/result", name="first", outcome="in_doubt")
    with pytest.raises(InvalidArgument, match="not what effect"):
        await world.sp.settle("case", "first", "applied", "ORD-1")
    for order in ("ORD-7", "ORD-1"):
        await world.sp.settle("case", "first", "applied", {"id": order})
    assert (await run.call("effects/intent", **asked))["value"] == {"id": "ORD-1"}
    with pytest.raises(AlreadyDecided):
        await world.sp.settle("case", "first", "applied", {"id": "ORD-2"})


async def test_the_providers_late_answer_resolves_a_held_doubt(world, agent):
    run = await agent.open("case")
    await run.call("effects/intent", **pay("first"))
    with refused(409, "effect_in_doubt"):
        await run.call("effects/intent", **pay("first"))
    await run.call("effects/result", name="first", value="receipt")
    assert await reviews(world) == []
    assert (await run.call("effects/intent", **pay("first")))["value"] == "receipt"


async def test_a_whole_number_is_the_same_argument_however_it_is_written(world, agent):
    async with world.sp.run("case") as held:
        await held.effect("first", lambda amount, idempotency_key: "receipt", {"amount": 1.0})
    run = await agent.open("case")
    assert (await run.call("effects/intent", name="first", args=[{"amount": 1}]))["value"] == "receipt"
    for amount in (True, 1.5, "1"):
        with refused(409, "effect_conflict"):
            await run.call("effects/intent", name="first", args=[{"amount": amount}])
