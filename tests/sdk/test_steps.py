import asyncio

import pytest
from pydantic import BaseModel

from safepoint import DuplicateStep, InvalidArgument, Unavailable, UnstorableValue
from tests.support.stores import crashing


async def add(run, word):
    run.state.setdefault("did", []).append(word)


async def do(run, *words, **options):
    for word in words:
        await run.step(add, word, name=word, **options)


async def test_steps_are_known_by_name_so_a_deploy_may_add_and_reorder_them(sp):
    async with crashing(sp, "case") as run:
        await do(run, "verify", "freeze")
        with pytest.raises(DuplicateStep):
            await do(run, "verify")
    async with sp.run("case") as run:
        await do(run, "greet", "freeze", "verify", "order")
        assert run.state["did"] == ["verify", "freeze", "greet", "order"]


async def test_a_step_that_fails_leaves_the_state_as_before_and_may_be_tried_again(sp):
    async def raises(run):
        await add(run, "half")
        await run.checkpoint("account_verified")
        raise KeyError

    async def returns(run):
        await add(run, "half")
        return 1

    async def unstorable(run):
        run.state["did"].append(object())

    async def hangs(run):
        await add(run, "half")
        await asyncio.Event().wait()

    async def nests(run):
        await do(run, "inner")

    async with sp.run("case") as run:
        state = run.state
        await do(run, "first")
        for fn, error in (
            (raises, KeyError),
            (returns, TypeError),
            (unstorable, UnstorableValue),
            (hangs, TimeoutError),
            (nests, InvalidArgument),
        ):
            with pytest.raises(error):
                await run.step(fn, name="second", timeout=0.01 if fn is hangs else None)
            assert state == run.state == await sp.state("case") == {"did": ["first"]}
        await do(run, "second")
    assert await sp.state("case") == {"did": ["first", "second"]}


async def test_each_retry_starts_from_the_same_state(sp):
    tries = []

    async def flaky(run):
        await add(run, "once")
        tries.append(list(run.state["did"]))
        if len(tries) < 3:
            raise ConnectionError

    async with sp.run("case") as run:
        with pytest.raises(ConnectionError):
            await run.step(flaky)
        await run.step(flaky, retry=1)
    assert tries == [["once"]] * 3


async def test_an_ephemeral_step_is_saved_by_the_next_boundary_or_else_runs_again(sp):
    async with crashing(sp, "case") as run:
        await do(run, "saved", event="tool_called")
        await run.checkpoint("intent_confirmed")
        await do(run, "again", event="tool_called")
    async with sp.run("case") as run:
        assert run.state["did"] == ["saved"]
        await do(run, "saved", "again", event="tool_called")
    assert await sp.state("case") == {"did": ["saved", "again"]}


async def test_leaving_by_an_exception_saves_completed_steps_and_nothing_half_made(sp):
    with pytest.raises(KeyError):
        async with sp.run("case") as run:
            await do(run, "done", event="tool_called")
            await add(run, "half")
            raise KeyError
    async with sp.run("case", wait=0) as run:
        await do(run, "done")
        assert run.state["did"] == ["done"]


async def test_gathered_steps_run_one_at_a_time(sp):
    async def increment(run):
        count = run.state.get("count", 0)
        await run.checkpoint("intent_confirmed")
        run.state["count"] = count + 1

    async with sp.run("case") as run:
        await asyncio.gather(*(run.step(increment, name=str(number)) for number in range(5)))
    assert await sp.state("case") == {"count": 5}


class Basket(BaseModel):
    cart: list[dict] = []
    other: list = []


@pytest.mark.parametrize("declared", [{"cart": [], "other": []}, Basket])
async def test_references_into_the_state_survive_a_failed_step_and_other_objects_are_untouched(sp, declared):
    catalogue, failures = ["not", "state"], [ConnectionError()]

    async with sp.run("case", state=declared) as run:
        fields = run.state if isinstance(run.state, dict) else vars(run.state)
        cart, item = fields["cart"], {"count": 0}
        cart.append(item)

        async def flaky(run):
            cart.append({"count": 5})
            item["count"] += 1
            if failures:
                fields["other"] = catalogue
                raise failures.pop()

        await run.step(flaky, retry=1)
    assert await sp.state("case") == {"cart": [{"count": 1}, {"count": 5}], "other": []}
    assert catalogue == ["not", "state"]


async def test_a_checkpoint_beside_a_step_saves_the_callers_change(sp):
    async def slow(run):
        await run.checkpoint("intent_confirmed")

    async def beside(run):
        run.state["verified"] = True
        await run.checkpoint("account_verified")
        return await sp.state("case", (await sp.history("case"))[-1])

    async with sp.run("case") as run:
        _, saved = await asyncio.gather(run.step(slow, event="tool_called"), beside(run))
    assert saved == {"verified": True}


async def test_an_ephemeral_step_needs_no_kafka_even_after_a_failed_boundary(sp, monkeypatch):
    async def down(*_):
        raise Unavailable

    async with sp.run("case") as run:
        with monkeypatch.context() as patch:
            patch.setattr(sp._connected().backend.log, "append", down)
            with pytest.raises(Unavailable):
                await do(run, "durable")
            await do(run, "cheap", event="tool_called")
        await do(run, "durable")
    assert await sp.state("case") == {"did": ["durable", "cheap"]}
