import asyncio
import itertools
from datetime import timedelta
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from safepoint import EffectInDoubt, EffectRejected, Evidence, InvalidArgument, Policy, RunFinished, Safepoint
from safepoint.testing import crash_test, record
from tests.privacy.common import key


def order_card(account, *, idempotency_key):
    record("order", account, key=idempotency_key)
    return "card-1"


async def verify(run):
    run.state["account"] = "a-1"


async def order(run):
    run.state["card"] = await run.effect("order", order_card, run.state["account"])


async def replace_card(run, input=None):
    await run.step(verify)
    await run.claim("stolen", True, confidence=0.9, evidence=[Evidence(source="transcript:1", excerpt="stolen")])
    await run.step(order)
    return run.state["card"]


def in_a_run(work, run_id="case"):
    async def scenario(world):
        async with world.sp.run(run_id) as run:
            await work(run)

    return scenario


def summary(report):
    return [(problem.point.split(" (")[0], problem.kind, problem.detail) for problem in report.problems]


async def test_a_sound_agent_passes_at_every_point():
    sp = Safepoint(policy=Policy())

    async def scenario(world):
        async with sp, sp.run("case") as run:
            await run.finish(await replace_card(run))

    report = await crash_test(scenario, sp)
    report.check()
    assert [point.split(" (")[0] for point in report.points] == [
        "before run_started is saved",
        "after run_started is saved",
        "before step_completed 'verify' is saved",
        "after step_completed 'verify' is saved",
        "before claim_made 'stolen' is saved",
        "after claim_made 'stolen' is saved",
        "before the effect 'order' is begun",
        "just before the effect 'order' is called",
        "just after the effect 'order' was called",
        "after the result of the effect 'order' is saved",
        "before step_completed 'order' is saved",
        "after step_completed 'order' is saved",
        "before run_completed is saved",
        "after run_completed is saved",
        "before the run is let go",
    ]


@pytest.mark.parametrize("careless", [False, True])
async def test_a_hosted_agent_is_crashed_in_its_worker(careless):
    sp = Safepoint(policy=Policy())

    async def remind(run):
        record("reminder", key=None if careless else run.id)

    @sp.agent("cards")
    async def cards(run, input):
        card = await replace_card(run)
        await run.sleep(timedelta(days=2))
        await run.step(remind)
        return card

    async def scenario(world):
        await sp.start("cards", "case")
        await world.advance(1)
        await world.advance(timedelta(days=2))
        assert await sp.result("case") == "card-1"

    report = await crash_test(scenario, sp)
    assert any("run_parked" in point for point in report.points)
    repeat = ("before step_completed 'remind' is saved", "repeated", "reminder() happened 2 times, not 1")
    assert summary(report) == ([repeat] if careless else [])


async def test_a_side_effect_outside_run_effect_is_reported_with_its_point():
    async def email(run):
        record("email", "c-1")

    report = await crash_test(in_a_run(lambda run: run.step(email)))
    with pytest.raises(AssertionError, match=r"before step_completed 'email' is saved.*email\('c-1'\) happened 2"):
        report.check()
    assert len(report.problems) == 1
    with pytest.raises(InvalidArgument, match="check"):
        bool(report)


async def test_a_retry_at_a_provider_that_ignores_the_key_acts_twice():
    def pay(idempotency_key):
        record("pay")

    report = await crash_test(in_a_run(lambda run: run.effect("pay", pay, in_doubt="retry")))
    assert summary(report) == [("just after the effect 'pay' was called", "repeated", "pay() happened 2 times, not 1")]
    assert not report.needed_a_person


class Receipt(BaseModel):
    number: int = Field(alias="receiptNumber")


@pytest.mark.parametrize("hosted", [False, True])
async def test_a_doubt_that_the_crash_caused_is_settled_with_what_happened(hosted):
    sp, numbers = Safepoint(policy=Policy(), encryption_keys=key("k1")), itertools.count()

    def pay(amount, *, idempotency_key) -> Receipt:
        if amount > 100:
            record("refusal")
            raise EffectRejected("Over the limit.")
        record("pay", amount)
        issued.append(next(numbers))
        return Receipt(receiptNumber=issued[-1])

    @sp.agent("payer")
    async def payer(run, input):
        receipt = await run.effect("small", pay, 5)
        try:
            await run.effect("large", pay, 500)
        except EffectRejected as rejected:
            return [issued == [receipt.number], str(rejected)]

    async def scenario(world):
        if hosted:
            await sp.start("payer", "case")
            await world.advance(1)
        else:
            async with sp.run("case") as run:
                await run.finish(await payer(run, None))
        assert await sp.result("case") == [True, "Over the limit."]

    issued = []
    report = await crash_test(scenario, sp, reset=issued.clear)
    report.check()
    assert [point.split(" (")[0] for point in report.needed_a_person] == [
        "just before the effect 'small' is called",
        "just after the effect 'small' was called",
        "just before the effect 'large' is called",
        "just after the effect 'large' was called",
    ]


async def test_an_effect_that_is_in_mid_call_at_the_crash_is_settled_once_it_has_ended():
    async def pay(amount, *, idempotency_key):
        record("debit", amount)
        for _ in range(amount):
            await asyncio.sleep(0)
        record("credit", amount)
        return amount

    async def pay_both(run):
        await run.finish(await asyncio.gather(run.effect("quick", pay, 1), run.effect("slow", pay, 500)))

    (await crash_test(in_a_run(pay_both))).check()


async def test_a_doubt_that_the_scenario_causes_is_left_to_it():
    async def lose_the_reply(*, idempotency_key):
        record("pay")
        raise ConnectionError

    async def scenario(world):
        async with world.sp.run("case") as run:
            try:
                receipt = await run.effect("pay", lose_the_reply)
            except EffectInDoubt:
                await world.sp.settle("case", "pay", "applied", "found by hand")
                receipt = await run.effect("pay", lose_the_reply)
            await run.finish(receipt)

    report = await crash_test(scenario)
    report.check()
    assert [point.split(" (")[0] for point in report.needed_a_person] == ["just before the effect 'pay' is called"]


async def test_a_run_without_an_id_repeats_its_effects_and_needs_no_recorder_to_show_it():
    report = await crash_test(in_a_run(lambda run: run.effect("pay", lambda idempotency_key: None), run_id=None))
    assert "the effect 'pay' happened 2 times, not 1" in {problem.detail for problem in report.problems}


async def test_state_that_is_changed_outside_a_step_differs():
    async def count(run):
        run.state["fees"] = run.state.get("fees", 0) + 1
        await run.checkpoint("intent_confirmed")

    report = await crash_test(in_a_run(count))
    assert summary(report)[0] == ("after intent_confirmed is saved", "different", "state.fees is 2, not 1")


async def test_work_after_the_end_goes_missing():
    async def finish_then_email(run):
        await run.finish()
        record("email")

    report = await crash_test(in_a_run(finish_then_email))
    assert summary(report) == [("after run_completed is saved", "missing", "email() happened 0 times, not 1")]


async def test_no_clean_up_gets_through():
    async def tidy(run):
        try:
            await run.step(verify)
        except BaseException:
            record("apology")
            run.state["apologised"] = True
            await run.checkpoint("intent_confirmed")
            raise

    report = await crash_test(in_a_run(tidy))
    assert report.points
    report.check()


async def test_an_error_or_a_hang_after_a_crash_is_a_problem(monkeypatch):
    def look_up(idempotency_key):
        raise ConnectionError

    stuck = await crash_test(in_a_run(lambda run: run.effect("order", order_card, "a-1", in_doubt=look_up)))
    assert [(problem.kind, "EffectInDoubt" in problem.detail) for problem in stuck.problems] == [("failed", True)] * 2

    real_clock = SimpleNamespace(seconds=0, monotonic=lambda: real_clock.seconds)
    monkeypatch.setattr("safepoint.testing.crashes.time", real_clock)

    async def hang_once_ended(world):
        try:
            await in_a_run(lambda run: run.finish())(world)
        except RunFinished:
            real_clock.seconds += 61
            await world.advance(61)
            await asyncio.Event().wait()

    hung = await crash_test(hang_once_ended, timeout=60)
    assert [(problem.kind, "had not ended" in problem.detail) for problem in hung.problems] == [("failed", True)] * 2


async def test_a_scenario_that_varies_by_itself_is_refused_until_reset_or_ignored():
    numbers = [itertools.count()]

    async def number(run):
        run.state["ticket"] = {"number": next(numbers[0])}

    scenario = in_a_run(lambda run: run.step(number))
    with pytest.raises(InvalidArgument, match=r"state\.ticket\.number is 1, not 0"):
        await crash_test(scenario)
    (await crash_test(scenario, ignore=["number"])).check()
    report = await crash_test(scenario, reset=lambda: numbers.insert(0, itertools.count()))
    assert [problem.detail for problem in report.problems] == ["state.ticket.number is 1, not 0"]


async def test_a_scenario_that_fails_or_does_nothing_is_not_a_pass():
    with pytest.raises(InvalidArgument, match="wrote no checkpoint"):
        await crash_test(lambda world: world.settle())
    with pytest.raises(KeyError):
        await crash_test(in_a_run(order))
