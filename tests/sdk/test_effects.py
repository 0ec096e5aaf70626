import asyncio
import math
import threading

import pytest
from pydantic import BaseModel

from safepoint import (
    AlreadyDecided,
    EffectConflict,
    EffectInDoubt,
    EffectRejected,
    InvalidArgument,
    RunBusy,
    UnstorableValue,
)
from tests.support.pipeline import cli
from tests.support.stores import crashing, wipe_redis
from tests.support.waiting import until


class Order(BaseModel):
    item: str


class Bank:
    def __init__(self):
        self.calls = []
        self.orders = {}
        self.hangs = False

    async def order(self, item, *, idempotency_key) -> Order:
        self.calls.append((item, idempotency_key))
        self.orders.setdefault(idempotency_key, {"item": item})
        if self.hangs:
            await asyncio.Event().wait()
        return self.orders[idempotency_key]

    def find(self, idempotency_key):
        return self.orders.get(idempotency_key)


@pytest.fixture
def bank():
    return Bank()


async def crash_in_effects(sp, bank, *items):
    """The bank takes each order, and the worker dies before it hears so."""
    bank.hangs = True
    async with crashing(sp, "case") as run:
        effects = asyncio.gather(*(run.effect(item, bank.order, item) for item in items))
        await until(lambda: len(bank.calls) == len(items))
        with pytest.raises(RunBusy):
            await sp.settle("case", items[0], "applied", None)
        effects.cancel()
        await asyncio.wait([effects])
        effects.exception()
    bank.hangs = False


async def test_a_recorded_effect_is_never_started_again(sp, settings, bank):
    for _ in range(3):
        async with crashing(sp, "case") as run:
            results = await asyncio.gather(*(run.effect("card", bank.order, "card") for _ in range(2)))
            assert results == [Order(item="card")] * 2
        await wipe_redis(settings)
    assert len(bank.calls) == 1


async def test_keys_differ_by_tenant_run_and_name_unless_given(sp, bank):
    for tenant, run_id in (("a", "one"), ("a", "two"), ("b", "one")):
        async with sp.run(run_id, tenant=tenant) as run:
            await run.effect("card", bank.order, "card")
            await run.effect("pin", lambda **given: bank.order(**given), kwargs={"item": "pin"})
            await run.effect("refund", bank.order, "refund", key="refund-17")
    assert len({key for item, key in bank.calls if item != "refund"}) == 6
    assert {key for item, key in bank.calls if item == "refund"} == {"refund-17"}


async def test_one_name_for_two_writes_is_a_conflict(sp, bank):
    async with sp.run("case") as run:
        await run.effect("call_1", bank.order, "card")
        with pytest.raises(EffectConflict):
            await run.effect("call_1", bank.order, "cheque book")
    assert len(bank.calls) == 1


async def test_a_rejection_is_recorded(sp):
    calls = []

    def refuse(idempotency_key):
        calls.append(idempotency_key)
        raise EffectRejected("account closed")

    for _ in range(2):
        async with crashing(sp, "case") as run:
            with pytest.raises(EffectRejected, match="account closed"):
                await run.effect("card", refuse, retry=3)
    assert len(calls) == 1


async def test_gathered_effects_resume_in_any_order_each_under_its_own_key(sp, bank):
    await crash_in_effects(sp, bank, "a", "b", "c")
    async with sp.run("case") as run:
        results = await asyncio.gather(*(run.effect(item, bank.order, item, retry=1) for item in "dcab"))
    assert [each.item for each in results] == list("dcab")
    assert len(bank.calls) == 7
    assert len(set(bank.calls)) == len(bank.orders) == 4


async def test_an_effect_in_doubt_holds_up_new_effects_and_the_finish(sp, bank):
    await crash_in_effects(sp, bank, "card")
    async with sp.run("case") as run:
        for call in (run.effect("other", lambda idempotency_key: None), run.finish()):
            with pytest.raises(EffectInDoubt) as refused:
                await call
            assert refused.value.names == ["card"]
        assert await run.effect("card", bank.order, "card", in_doubt=bank.find) == Order(item="card")
        await run.finish()
    assert len(bank.calls) == 1


async def test_a_timeout_is_looked_up_and_a_call_that_never_arrived_is_made_again(sp, bank):
    failures = [ConnectionError("card 4111")]

    async def flaky(item, idempotency_key):
        if failures:
            raise failures.pop()
        return await bank.order(item, idempotency_key=idempotency_key)

    async with sp.run("case") as run:
        with pytest.raises(EffectInDoubt) as doubt:
            await run.effect("pin", flaky, "pin", in_doubt=bank.find)
        assert isinstance(doubt.value.__cause__, ConnectionError)
        assert "4111" not in str(doubt.value)
        assert await run.effect("pin", flaky, "pin", in_doubt=bank.find) == {"item": "pin"}
        bank.hangs = True
        assert await run.effect("card", bank.order, "card", timeout=0.5, in_doubt=bank.find) == Order(item="card")
    assert [item for item, _ in bank.calls] == ["pin", "card"]


async def test_retries_share_one_key_and_are_bounded(sp, bank):
    bank.hangs = True
    async with sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("card", bank.order, "card", timeout=0.01, retry=2)
    assert (len(bank.calls), len(set(bank.calls))) == (3, 1)


@pytest.mark.parametrize("why", ["the caller asked", "the key is a day old"])
async def test_an_effect_waits_for_a_person(sp, settings, pipeline, bank, why):
    await crash_in_effects(sp, bank, "card")
    in_doubt = "review" if why == "the caller asked" else "retry"
    if in_doubt == "retry":
        backend = sp._connected().backend
        backend.now = lambda now=backend.now: now() + 24 * 3600 * 10**6
    for _ in range(2):
        async with sp.run("case") as run:
            with pytest.raises(EffectInDoubt, match="waits for a person"):
                await run.effect("card", bank.order, "card", in_doubt=in_doubt)
    assert await sp.status("case") == "input-required"
    assert [(each.kind, each.name) for each in await until(sp.reviews.list)] == [("effect", "card")]

    with pytest.raises(InvalidArgument, match="Give the result"):
        await sp.settle("case", "card", "applied")
    await sp.settle("case", "card", "applied", {"item": "settled"})
    await sp.settle("case", "card", "applied", {"item": "settled"})
    async with sp.run("case") as run:
        assert await run.effect("card", bank.order, "card", in_doubt=in_doubt) == Order(item="settled")
    with pytest.raises(AlreadyDecided):
        await sp.settle("case", "card", "not_applied")
    assert len(bank.calls) == 1


async def test_an_operator_finds_and_settles_what_a_dead_worker_left(sp, settings, pipeline, bank):
    await crash_in_effects(sp, bank, "card", "pin")
    async with sp.run("untroubled") as run:
        await run.effect("card", bank.order, "other")
    await until(lambda: sp.runs(in_doubt=True))
    listed = (await cli(settings, "runs", "list", "--in-doubt", "--json")).json()
    assert [(each["id"], each["in_doubt"]) for each in listed] == [("case", ["card", "pin"])]
    assert (await cli(settings, "runs", "settle", "case", "card", "not_applied")).status == 0
    await sp.settle("case", "pin", "rejected", note="the bank has no such order")
    async with sp.run("case") as run:
        await run.effect("card", bank.order, "card", in_doubt="review")
        with pytest.raises(EffectRejected, match="no such order"):
            await run.effect("pin", bank.order, "pin")
    assert [item for item, _ in bank.calls] == ["card", "pin", "other", "card"]


async def test_mistakes_are_caught_before_the_intent_and_a_bad_result_is_left_in_doubt(sp, bank):
    async with sp.run("case") as run:
        for call in (
            run.effect("card", lambda: None),
            run.effect("card", bank.order, object()),
            run.effect("card", bank.order, "card", in_doubt="ignore"),
            run.effect("card", bank.order, "card", in_doubt=lambda item: None),
            run.effect("card", bank.order, "card", timeout=-1),
        ):
            with pytest.raises(InvalidArgument):
                await call
        assert await sp.history("case") == []
        with pytest.raises(UnstorableValue, match=r"'score'.* did run"):
            await run.effect("rate", lambda idempotency_key: {"score": math.nan})
    assert (await sp.show("case")).in_doubt == ["rate"]


async def test_results_that_outgrow_a_snapshot_together_do_not_stop_the_run(sp):
    async with crashing(sp, "case") as run:
        for number in range(5):
            await run.effect(str(number), lambda idempotency_key: "x" * 2_000_000)
        run.state["done"] = True
        await run.checkpoint("step_completed")
    assert await sp.state("case") == {"done": True}


async def test_sync_effects_do_not_queue_for_a_thread(sp):
    all_running = threading.Barrier(50, timeout=60)
    async with sp.run("case") as run:
        calls = [run.effect(str(number), lambda idempotency_key: all_running.wait()) for number in range(50)]
        assert sorted(await asyncio.gather(*calls)) == list(range(50))


@pytest.mark.parametrize("answer", [False, True, "yes"])
async def test_a_look_up_that_only_says_yes_or_no_settles_nothing(world, bank, answer):
    async def says(key):
        return answer

    bank.hangs = True
    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt, match="not the effect's return type"):
            await run.effect("card", bank.order, "card", timeout=0.01, in_doubt=says)
        assert await run.effect("card", bank.order, "card", in_doubt=bank.find) == Order(item="card")


async def test_a_look_up_may_find_false_only_for_an_effect_that_returns_a_bool(world):
    async def unannotated(*, idempotency_key):
        raise TimeoutError

    async def is_blocked(*, idempotency_key) -> bool:
        raise TimeoutError

    async def flags(*, idempotency_key) -> dict[str, bool]:
        raise TimeoutError

    async def count(*, idempotency_key) -> int:
        raise TimeoutError

    async def notify(*, idempotency_key) -> None:
        raise TimeoutError

    async with world.sp.run("case") as run:
        assert await run.effect("asked", is_blocked, in_doubt=lambda key: False) is False
        assert await run.effect("told", notify, in_doubt=lambda key: True) is None
        for fn in (unannotated, flags, count, notify):
            with pytest.raises(EffectInDoubt, match="returned a bool"):
                await run.effect(fn.__name__, fn, in_doubt=lambda key: False)


async def test_arguments_that_the_call_could_not_have_are_refused_before_the_intent(world, bank):
    items = iter(["card", "pin"])
    async with world.sp.run("case") as run:
        with pytest.raises(UnstorableValue, match=r"args of effect 'card'\[0\].*use it up"):
            await run.effect("card", bank.order, items)
        with pytest.raises(InvalidArgument, match="`key=`"):
            await run.effect("card", bank.order, "card", kwargs={"idempotency_key": "mine"})
        with pytest.raises(InvalidArgument, match=r"json\.loads"):
            await run.effect("card", bank.order, kwargs='{"item": "card"}')
        for call in (run.effect("card", bank.find("card")), run.step(bank.find("card"))):
            with pytest.raises(InvalidArgument, match="not a call of it"):
                await call
    assert (list(items), bank.calls, await world.sp.history("case")) == (["card", "pin"], [], [])
