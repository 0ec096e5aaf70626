"""A run's outcome, and its model calls' tokens and cost."""

import asyncio
from decimal import Decimal

import pytest

from safepoint import InvalidArgument, Safepoint
from safepoint.core.log.usage import MODELS_MAX
from safepoint.core.policy.model import Policy
from safepoint.testing import World

POLICY = Policy.model_validate({"prices": {"small": {"input": 2, "output": 10, "cached_input": 1}}})


@pytest.fixture
async def world():
    async with World(Safepoint(policy=POLICY)) as world:
        yield world


async def completion(model="small"):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    return {"object": "chat.completion", "model": model, "usage": usage}


async def usage_of(world, run):
    await world.settle()
    usage = (await world.sp.show(run)).usage
    return {model: (each.calls, each.input_tokens, each.output_tokens, each.cost) for model, each in usage.items()}


async def test_usage_adds_up_by_model_and_a_model_with_no_price_has_no_cost(world):
    async with world.sp.run("r") as run:
        run.usage(model="small", input_tokens=1000, output_tokens=100, cached_tokens=400)
        await run.checkpoint("step_completed")
        await run.usage(model="small", input_tokens=1, cost=Decimal("0.5"))
        run.usage(model="new", input_tokens=7, output_tokens=8)
    async with world.sp.run("r") as run:
        run.usage(model="new", input_tokens=1, cost=1)
        await run.finish()

    assert await usage_of(world, "r") == {"small": (2, 1001, 100, 0.5026), "new": (2, 8, 8, None)}


async def test_usage_writes_no_record_of_its_own_when_another_follows(world):
    for name, calls in (("without", 0), ("with", 500)):
        async with world.sp.run(name) as run:
            for number in range(calls):
                run.usage(model=f"model-{number % 40}", input_tokens=1)
            await run.finish()

    usage = await usage_of(world, "with")
    assert len(usage) == MODELS_MAX + 1
    assert sum(tokens for _, tokens, _, _ in usage.values()) == 500
    lengths = [len(await world.sp.history(name, everything=True)) for name in ("without", "with")]
    assert lengths[0] == lengths[1]


async def test_a_step_that_raises_has_used_its_tokens(world):
    def ask(run):
        run.usage(model="small", input_tokens=5)
        raise ValueError

    with pytest.raises(ValueError):
        async with world.sp.run("r") as run:
            await run.step(ask)

    assert (await usage_of(world, "r"))["small"][:2] == (1, 5)


@pytest.mark.parametrize(
    "bad",
    [
        {"model": ""},
        {"model": "m" * 201},
        {"input_tokens": -1},
        {"output_tokens": 1.5},
        {"input_tokens": None},
        {"cached_tokens": 1},
        {"cost": float("nan")},
        {"cost": "1"},
        {"cost": -1},
    ],
)
async def test_bad_usage_is_refused(world, bad):
    async with world.sp.run("r") as run:
        with pytest.raises(InvalidArgument, match=next(iter(bad))):
            run.usage(**{"model": "small"} | bad)
    assert await usage_of(world, "r") == {}


async def by_itself(turn):
    await turn.call(completion)


async def also_by_hand(turn):
    await turn.call(completion)
    turn.usage(model="small", input_tokens=1000, output_tokens=100)


async def inside_the_call(turn):
    async def ask():
        turn.usage(model="small", input_tokens=1000, output_tokens=100, cached_tokens=400)
        return await completion()

    await turn.call(ask)


async def after_the_call(turn):
    await turn.call(asyncio.sleep, 0)
    turn.usage(model="small", input_tokens=1000, output_tokens=100, cached_tokens=400)


@pytest.mark.parametrize("ask", [by_itself, also_by_hand, inside_the_call, after_the_call])
@pytest.mark.parametrize("fault", ["crash", "exception"])
async def test_a_recorded_call_counts_once_when_its_turn_runs_again(world, ask, fault):
    @world.sp.conversation("support")
    async def support(turn):
        await ask(turn)
        if turn.attempt == 1 and fault == "crash":
            await turn.checkpoint("step_completed")
            await world.crash("worker")
        if turn.attempt == 1:
            raise ValueError
        return turn.attempt

    sender = await world.client()
    for number in (1, 2):
        await sender.send("support", "chat", "Hello", message_id=f"m{number}", wait=0)
        await world.advance(60)
        reply = await sender.send("support", "chat", "Hello", message_id=f"m{number}")
        assert reply.value == 2
        assert await usage_of(world, reply.run) == {"small": (number, 1000 * number, 100 * number, 0.0026 * number)}


async def another_model(turn):
    await turn.call(completion)
    turn.usage(model="judge", input_tokens=1000, output_tokens=100)


async def twice_inside_a_call(turn):
    def vote():
        for _ in range(2):
            turn.usage(model="small", input_tokens=1000, output_tokens=100)

    await turn.call(completion)
    await turn.call(vote)


async def outside_any_call(turn):
    await turn.call(completion)
    turn.usage(model="small", input_tokens=7, output_tokens=1)


async def estimated_and_outside(turn):
    await after_the_call(turn)
    turn.usage(model="small", input_tokens=1000, output_tokens=100)


async def under_a_dated_name(turn):
    await turn.call(completion, "small-2026-01-01")
    turn.usage(model="small", input_tokens=1000, output_tokens=100)


@pytest.mark.parametrize(
    ("ask", "calls"),
    [
        (another_model, 3),
        (twice_inside_a_call, 3),
        (outside_any_call, 3),
        (estimated_and_outside, 3),
        (under_a_dated_name, 1),
    ],
)
async def test_separate_calls_with_the_same_counts_all_count_over_two_attempts(world, ask, calls):
    @world.sp.conversation("support")
    async def support(turn):
        await ask(turn)
        if turn.attempt == 1:
            raise ValueError

    reply = await world.sp.send("support", "chat", "Hello", message_id="m1", wait=0)
    await world.advance(60)

    assert sum(each[0] for each in (await usage_of(world, reply.run)).values()) == calls


async def test_a_model_that_is_asked_again_counts_again_even_if_the_turn_is_interrupted(world):
    asked_twice = asyncio.Event()

    @world.sp.conversation("support")
    async def support(turn):
        turn.usage(model="small", input_tokens=10)
        if turn.attempt == 1:
            raise ValueError
        asked_twice.set()
        await asyncio.Event().wait()

    reply = await world.sp.send("support", "chat", "Hello", message_id="m1", wait=0)
    await world.advance(5)
    await asked_twice.wait()
    await world.sp.interrupt("support", "chat")

    assert (await usage_of(world, reply.run))["small"][:2] == (2, 20)


async def test_the_handler_can_give_a_cost_to_a_call_that_has_no_price(world):
    @world.sp.conversation("support")
    async def support(turn):
        await turn.call(completion, "new")
        turn.usage(model="new", input_tokens=1000, output_tokens=100, cost=0.25)

    reply = await world.sp.send("support", "chat", "Hello", message_id="m1")

    assert await usage_of(world, reply.run) == {"new": (1, 1000, 100, 0.25)}


async def test_an_outcome_is_in_lists_and_in_the_customers_context(world):
    sp = world.sp

    @sp.conversation("support")
    async def support(turn):
        await turn.finish("card replaced", outcome="resolved")

    async with sp.run("plain", customer="c") as run:
        for bad in ("Resolved", "the card was blocked", "x" * 33, "", 1, "failed", "idle"):
            with pytest.raises(InvalidArgument, match="outcome"):
                await run.finish(outcome=bad)
        await run.finish(outcome="not-eligible")
    await world.advance(1)
    reply = await sp.send("support", "chat", "Hello", message_id="m1", customer="c")
    await world.settle()

    assert [(each.id, each.status) for each in await sp.runs(outcome="resolved")] == [(reply.run, "completed")]
    async with sp.run(customer="c") as run:
        context = await run.context()
    assert [each.outcome for each in context.recent] == ["resolved", "not-eligible"]
    assert context.profile["last_resolution"] == "card replaced"


async def test_usage_read_from_an_effects_recorded_result_counts_once(world):
    async def ask(idempotency_key):
        return await completion()

    for _ in range(2):
        async with world.sp.run("r") as run:
            usage = (await run.effect("ask", ask))["usage"]
            run.usage(model="small", input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])
            run.usage(model="asked-each-time", input_tokens=1000, output_tokens=100, cost=0)

    assert await usage_of(world, "r") == {"small": (1, 1000, 100, 0.003), "asked-each-time": (2, 2000, 200, 0)}
