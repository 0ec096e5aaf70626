"""A caller is cancelled, or an answer is lost, and a model asks again under a new name."""

import asyncio
import contextlib
import functools
import gc

import pytest

from safepoint import EffectInDoubt, EffectRejected, EffectUnseen, LeaseLost, RunBusy, RunFinished, Unavailable
from safepoint.core.state.callables import call_identity
from tests.sdk.bank import Bank, effects_of, reviews_of


@pytest.fixture
def bank():
    return Bank()


async def test_by_default_a_doubt_goes_to_a_person_and_is_not_retried(world, bank):
    bank.loses_answers = True
    for _ in range(2):
        async with world.sp.run("case") as run:
            with pytest.raises(EffectInDoubt, match="waits for a person"):
                await run.effect("pay", bank.pay, 5)
            assert await reviews_of(world) == [("effect", "pay")]
    assert bank.paid == [5]


@pytest.mark.parametrize("declared", [{"retry": 1}, {"in_doubt": "retry"}])
async def test_a_retry_must_be_declared_and_closes_the_review_that_leaving_opened(world, bank, declared):
    bank.loses_answers = True
    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("pay", bank.pay, 5, **declared)
        assert await reviews_of(world) == []
    assert await reviews_of(world) == [("effect", "pay")]
    bank.loses_answers = False
    async with world.sp.run("case") as run:
        assert await run.effect("pay", bank.pay, 5, **declared) == {"paid": 5}
    assert (len(set(bank.keys)), await reviews_of(world)) == (1, [])


async def test_an_effect_outlives_its_caller_and_the_same_call_under_a_new_name_gets_its_result(world, bank):
    async with world.sp.run("case") as run:
        await bank.interrupt(run.effect("turn-1", bank.pay, 5))
        assert await run.effect("block", bank.block_card) == "blocked"
        again = asyncio.create_task(run.effect("turn-2", bank.pay, 5))
        await world.settle()
        bank.may_answer.set()
        assert await again == {"paid": 5}
        assert bank.paid == [5]
        await run.effect("turn-3", bank.pay, 5)
    async with world.sp.run("case") as run:
        for name in ("turn-1", "turn-2", "turn-3"):
            await run.effect(name, bank.pay, 5)
    assert bank.paid == [5, 5], "a call after the result was seen is new, and a resume repeats none"


async def test_other_arguments_are_refused_until_the_code_has_heard_the_outcome(world, bank):
    async with world.sp.run("case") as run:
        await bank.interrupt(run.effect("turn-1", bank.pay, 5))
        bank.may_answer.set()
    async with world.sp.run("case") as run:
        with pytest.raises(EffectUnseen) as refused:
            await run.effect("turn-2", bank.pay, 7)
        assert (refused.value.name, refused.value.result, bank.paid) == ("turn-1", {"paid": 5}, [5])
        assert await run.effect("turn-2", bank.pay, 7) == {"paid": 7}


async def test_after_a_time_out_a_new_name_gets_the_old_key_and_other_arguments_wait_for_a_person(world, bank):
    bank.loses_answers = True
    async with world.sp.run("case") as run:
        for name, amount in (("turn-1", 5), ("turn-2", 5), ("turn-3", 7)):
            with pytest.raises(EffectInDoubt) as doubt:
                await run.effect(name, bank.pay, amount, in_doubt="retry")
            assert doubt.value.names == ["turn-1"]
        assert (bank.paid, len(set(bank.keys))) == ([5, 5], 1)
        assert await reviews_of(world) == [("effect", "turn-1")]
        assert await run.effect("block", bank.block_card) == "blocked"


async def test_a_rejection_that_nobody_heard_does_not_stop_another_call(world):
    may_answer, called = asyncio.Event(), asyncio.Event()

    async def book(guests, *, idempotency_key):
        called.set()
        await may_answer.wait()
        if guests > 4:
            raise EffectRejected("too many")
        return "booked"

    async with world.sp.run("case") as run:
        first = asyncio.create_task(run.effect("turn-1", book, 9))
        await called.wait()
        first.cancel()
        may_answer.set()
        assert await run.effect("turn-2", book, 2) == "booked"


async def test_equal_effects_that_the_code_waits_for_are_both_made(world, bank):
    async with world.sp.run("case") as run:
        await asyncio.gather(run.effect("a", bank.pay, 5), run.effect("b", bank.pay, 5))
        await run.effect("c", bank.pay, 5)
    async with world.sp.run("case") as run:
        await run.effect("d", bank.pay, 5)
    assert len(set(bank.keys)) == 4


@pytest.mark.parametrize("cut", ["cancelled", "crashed", "step timed out"])
async def test_a_result_that_no_saved_state_took_in_is_not_paid_again(world, bank, cut):
    async def pay_then_think(run):
        await run.effect("turn-1", bank.pay, 5)
        await asyncio.Event().wait()

    async def turn():
        async with world.sp.run("case") as run:
            if cut == "step timed out":
                with pytest.raises(TimeoutError):
                    await run.step(pay_then_think, timeout=30)
            else:
                await pay_then_think(run)

    task = asyncio.create_task(turn())
    await world.settle()
    if cut == "crashed":
        await world.crash()
    if cut != "step timed out":
        task.cancel()
    await world.advance(31)
    await asyncio.wait([task])
    async with world.sp.run("case") as run:
        assert await run.effect("turn-2", bank.pay, 5) == {"paid": 5}
    assert bank.paid == [5]


async def test_a_cancelled_block_returns_at_once_and_the_run_is_released_when_its_effect_ends(world, bank):
    async def turn():
        async with world.sp.run("case") as run:
            await run.effect("pay", bank.pay, 5)

    await bank.interrupt(turn())
    with pytest.raises(RunBusy):
        async with world.sp.run("case", wait=0):
            pass
    bank.may_answer.set()
    await world.settle()
    async with world.sp.run("case", wait=0):
        assert await effects_of(world.sp) == {"pay": "applied"}


@pytest.mark.parametrize("turns", range(1, 40))
async def test_wherever_a_turn_is_cancelled_it_leaves_no_lease_and_no_false_doubt(world, bank, turns):
    async def turn():
        async with world.sp.run("case") as run:
            await run.effect("turn-1", bank.pay, 5)

    task = asyncio.create_task(turn())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await world.settle()
    async with world.sp.run("case", wait=0):
        recorded = (await effects_of(world.sp)).get("turn-1")
    assert recorded in (["applied"] if bank.paid else [None, "not_applied"])


async def test_an_intent_whose_write_failed_is_recorded_as_never_started(world, bank):
    async with world.sp.run("case") as run:
        await world.stop("kafka")
        with pytest.raises(Unavailable):
            await run.effect("pay", bank.pay, 5)
        await world.start("kafka")
    assert (await effects_of(world.sp), bank.paid) == ({"pay": "not_applied"}, [])


async def test_finish_waits_for_an_effect_in_flight_and_never_hides_a_doubt(world, bank):
    async with world.sp.run("case") as run:
        await bank.interrupt(run.effect("pay", bank.pay, 5, in_doubt="retry"))
        finishing = asyncio.create_task(run.finish())
        await world.settle()
        assert not finishing.done()
        bank.loses_answers = True
        bank.may_answer.set()
        with pytest.raises(EffectInDoubt, match="may finish"):
            await finishing
        assert await reviews_of(world) == [("effect", "pay")]
        await world.sp.settle("case", "pay", "applied", {"paid": 5})
        await run.finish()


@pytest.mark.parametrize("end", ["fail", "cancel"])
async def test_a_run_that_ends_otherwise_leaves_its_doubt_with_a_person(world, bank, end):
    bank.loses_answers = True
    async with world.sp.run("case") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("pay", bank.pay, 5, in_doubt="retry")
        await (run.fail("no answer") if end == "fail" else world.sp.cancel("case"))
    assert await reviews_of(world) == [("effect", "pay")]


async def test_a_worker_lets_an_effect_end_after_a_cancel_however_long_it_takes(world, bank):
    @world.sp.agent("payer")
    async def payer(run, _):
        await run.effect("pay", bank.pay, 5)

    bank.may_answer.clear()
    await world.sp.start("payer", "case")
    await world.settle()
    await world.sp.cancel("case")
    for _ in range(3):
        await world.advance(30)
    bank.may_answer.set()
    await world.settle()
    assert await effects_of(world.sp) == {"pay": "applied"}


async def test_a_hosted_agent_that_ignores_the_refusal_fails_and_goes_on_only_when_retried(world, bank):
    async def interrupted(run):
        await bank.interrupt(run.effect("turn-1", bank.pay, 5))
        bank.may_answer.set()

    @world.sp.agent("payer", attempts=2)
    async def payer(run, _):
        await run.step(interrupted)
        return await run.effect("turn-2", bank.pay, 7)

    await world.sp.start("payer", "case")
    for _ in range(3):
        await world.advance(10)
    with pytest.raises(RunFinished, match="failed"):
        await world.sp.result("case", wait=0)
    assert bank.paid == [5]
    await world.sp.retry("case")
    await world.settle()
    assert await world.sp.result("case", wait=0) == {"paid": 7}


class Account:
    def __init__(self, number):
        self.number, self.sent = number, []

    def debit(self, amount=0, *, idempotency_key):
        self.sent.append(amount)


def identity(fn, *args, key=None):
    return call_identity(fn, {"args": list(args), "kwargs": {}}, key)


def closure_over(arguments):
    return lambda idempotency_key: print(arguments)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (identity(Account("a").debit, 5), identity(Account("b").debit, 5)),
        (identity(functools.partial(Account("a").debit, 5)), identity(functools.partial(Account("a").debit, 7))),
        (identity(closure_over(5)), identity(closure_over(7))),
        (identity(closure_over({"amount": 5})), identity(closure_over({"amount": 7}))),
        (identity(lambda idempotency_key: print("pay")), identity(lambda idempotency_key: print("block"))),
        (identity(Account("a").debit, 5, key="k1"), identity(Account("a").debit, 5, key="k2")),
    ],
)
def test_calls_that_differ_only_in_what_their_function_has_bound_are_not_the_same(one, other):
    assert one.function == other.function
    assert one.call != other.call


def test_a_call_is_the_same_whatever_its_client_has_done_meanwhile():
    used = Account("a")
    used.debit(5, idempotency_key="k")
    assert identity(used.debit, 5) == identity(Account("a").debit, 5)
    assert identity(closure_over({"amount": 5})) == identity(closure_over({"amount": 5}))


def test_a_wrapper_around_a_decorated_method_keeps_its_object():
    def traced(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    class Traced(Account):
        debit = traced(Account.debit)

    assert identity(traced(Traced("a").debit), 5) != identity(traced(Traced("b").debit), 5)


async def test_a_handoff_shows_an_effect_that_starts_beside_it_as_running(world, bank):
    bank.may_answer.clear()
    async with world.sp.run("case") as run:
        handoff = asyncio.create_task(run.handoff("billing", "Wants a refund."))
        paying = asyncio.create_task(run.effect("pay", bank.pay, 5))
        review = (await handoff).id
        await world.settle()
        briefing = (await world.sp.reviews.show(review)).details
        bank.may_answer.set()
        await paying
    assert (briefing["open_effects"], briefing["in_doubt_effects"]) == (["pay"], [])


@pytest.mark.parametrize("call", ["identify", "finish", "fail"])
async def test_leaving_does_not_raise_a_lost_lease_that_a_call_has_raised(world, call):
    other = await world.client()
    async with world.sp.run("case") as run:
        await world.crash("redis")
        async with other.run("case") as successor:
            successor.state["owner"] = "other"
        with pytest.raises(LeaseLost):
            await getattr(run, call)("text")
    assert await world.sp.state("case") == {"owner": "other"}


async def test_an_exception_that_follows_parking_does_not_reach_the_event_loops_log(world):
    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context["message"]))

    @world.sp.agent("a")
    async def agent(run, _):
        try:
            await asyncio.gather(run.wait_for("reply"), asyncio.Event().wait())
        finally:
            await asyncio.sleep(0.01)
            raise ValueError("card 4111")

    await world.sp.start("a", "case")
    await world.advance(3)
    await world.advance(3)
    await world.stop("worker")
    gc.collect()
    assert (await world.sp.status("case"), logged) == ("input-required", [])


@pytest.mark.parametrize("ending", [TimeoutError, ValueError, "fail"])
async def test_a_result_that_is_dropped_with_the_unsaved_state_is_not_paid_again(world, bank, ending):
    with contextlib.suppress(TimeoutError, ValueError):
        async with world.sp.run("case") as run:
            run.state["paid"] = await run.effect("turn-1", bank.pay, 5)
            if ending != "fail":
                raise ending
            await run.fail("The model is down.")
    if ending == "fail":
        await world.sp.retry("case")
    async with world.sp.run("case") as run:
        assert (run.state, await run.effect("turn-2", bank.pay, 5)) == ({}, {"paid": 5})
    assert bank.paid == [5]
