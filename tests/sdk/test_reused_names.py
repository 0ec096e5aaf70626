"""A name or id that comes again with other content is an error, unless resumed code has only reworded it."""

import asyncio
import contextlib
import functools
import itertools

import pytest

from safepoint import AlreadyDecided, HandoffConflict, ProposalConflict, StepConflict
from tests.sdk.bank import reviews_of

GROUNDS = {"confidence": 0.9, "evidence": []}


async def take(run, text, client=None):
    run.state.setdefault("messages", []).append(text)


def model():
    """Return a function that words the same thing differently each time."""
    return map("Wording {}".format, itertools.count()).__next__


async def hand_back(world):
    await world.settle()
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.hand_back(review.id, "a subscription", reviewer="desk-1")
    await world.settle()


@pytest.mark.parametrize("bind", [False, True])
async def test_a_step_with_other_arguments_is_refused(world, bind):
    async def turn(text):
        async with world.sp.run("case") as run:
            fn, args = (functools.partial(take, text=text), ()) if bind else (take, (text, object()))
            await run.step(fn, *args, name="take")

    await turn("My balance?")
    await turn("My balance?")
    with pytest.raises(StepConflict):
        await turn("My card was stolen")
    assert await world.sp.state("case") == {"messages": ["My balance?"]}


async def test_a_hosted_agent_may_reword_its_steps_and_handoffs_on_each_resume(world):
    words = model()

    @world.sp.agent("a")
    async def agent(run, _):
        await run.step(take, words())
        answer = await run.handoff("fraud", words())
        await run.sleep(60)
        return answer.value

    await world.sp.start("a", "case")
    await hand_back(world)
    await world.advance(61)
    assert await world.sp.result("case", wait=0) == "a subscription"


@pytest.mark.parametrize("error", ["StepConflict", "HandoffConflict"])
async def test_a_hosted_agent_may_not_reuse_a_name_for_a_later_message(world, error):
    @world.sp.agent("a")
    async def agent(run, _):
        while True:
            if not run.state.get("text"):
                run.state["text"] = (await run.wait_for("message")).value
            await (
                run.step(take, run.state["text"]) if error == "StepConflict" else run.handoff("q", run.state["text"])
            )
            run.state["text"] = None

    await world.sp.start("a", "case")
    await world.sp.signal("case", "message", "A charge that I do not know")
    await (world.settle() if error == "StepConflict" else hand_back(world))
    await world.sp.signal("case", "message", "My card was stolen")
    for _ in range(8):
        await world.advance(60)
    assert (await world.sp.show("case")).last_error.startswith(error)


@pytest.mark.parametrize("reopened", [False, True])
async def test_a_handoff_about_something_else_after_the_hand_back_is_refused(world, reopened):
    async with contextlib.AsyncExitStack() as opening:
        run = await opening.enter_async_context(world.sp.run("case"))
        await run.handoff("fraud", "An unknown charge")
        assert (await run.handoff("fraud", "A charge that is unknown")).status == "pending"
        await hand_back(world)
        if reopened:
            await opening.aclose()
            run = await opening.enter_async_context(world.sp.run("case"))
        with pytest.raises(HandoffConflict):
            await run.handoff("fraud", "The card was stolen")
        assert (await run.handoff("fraud", "An unknown charge")).value == "a subscription"
        assert (await run.handoff("fraud", "The card was stolen", name="stolen")).status == "pending"


async def test_a_handoff_that_a_crash_cut_off_may_be_reworded(world):
    with contextlib.suppress(asyncio.CancelledError):
        async with world.sp.run("case") as run:
            await run.handoff("fraud", "An unknown charge")
            await world.crash()
    await hand_back(world)
    await world.advance(10)
    async with world.sp.run("case") as run:
        assert (await run.handoff("fraud", "A charge that is unknown")).value == "a subscription"


async def test_with_no_action_a_decision_is_bound_to_the_conclusion(world):
    async with world.sp.run("case") as run:
        await run.propose("cover", "Pay 200", **GROUNDS)
        with pytest.raises(ProposalConflict, match="conclusion"):
            await run.propose("cover", "Pay 20,000", **GROUNDS)
        first = await run.propose("refund", "Charged twice", action=49, **GROUNDS)
        assert (await run.propose("refund", "A double charge", action=49, **GROUNDS)).id == first.id


@pytest.mark.parametrize("end", ["finish", "fail"])
async def test_a_run_that_ends_withdraws_its_proposals_and_handoffs(world, end):
    async with world.sp.run("case") as run:
        proposal = await run.propose("refund", "Charged twice", action=49, **GROUNDS)
        await run.handoff("fraud", "An unknown charge")
        await getattr(run, end)("over")
    assert await reviews_of(world) == []
    with pytest.raises(AlreadyDecided, match="withdrawn"):
        await world.sp.reviews.assess(proposal.id, "Charged twice", reviewer="desk-1")


async def test_a_failed_run_that_is_retried_asks_again(world):
    async with world.sp.run("case") as run:
        await run.propose("refund", "Charged twice", action=49, **GROUNDS)
        await run.fail("over")
    await world.sp.retry("case")
    for _ in range(2):
        async with world.sp.run("case") as run:
            await run.propose("refund", "Charged twice", action=49, **GROUNDS)
    assert await reviews_of(world) == [("proposal", "refund")]
