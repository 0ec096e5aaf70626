"""Calls that are repeated, signals that are not read, and ids that are not as new as their caller thinks."""

import asyncio
import contextlib
import threading

import pytest

from safepoint import AlreadyDecided, ConfigError, EffectInDoubt, Policy, RunErased, RunExists, RunFinished, Unavailable
from safepoint.core.ports import Topic
from safepoint.sdk.client import setup_of
from tests.sdk.bank import Bank, reviews_of
from tests.support.stores import redis_of


@contextlib.contextmanager
def losing_the_acknowledgement(sp, monkeypatch):
    """The next record reaches the log, and its writer gets `Unavailable`."""
    log = setup_of(sp).connected().backend.log

    async def append(*message):
        monkeypatch.undo()
        await log.append(*message)
        raise Unavailable("Kafka did not answer.")

    monkeypatch.setattr(log, "append", append)
    with pytest.raises(Unavailable) as failure:
        yield failure


async def test_a_repeated_settlement_does_not_settle_the_effects_next_try(world, monkeypatch):
    bank = Bank()
    bank.loses_answers = True

    async def pay():
        async with world.sp.run("case") as run:
            with pytest.raises(EffectInDoubt):
                await run.effect("pay", bank.pay, 5)

    await pay()
    with losing_the_acknowledgement(world.sp, monkeypatch):
        await world.sp.settle("case", "pay", "not_applied", actor="operator")
    await pay()
    with pytest.raises(AlreadyDecided, match="tried again since"):
        await world.sp.settle("case", "pay", "not_applied", actor="operator")
    await pay()
    assert bank.paid == [5, 5]
    await world.sp.settle("case", "pay", "not_applied", actor="operator")  # A new account, of the second try.
    await pay()
    assert bank.paid == [5, 5, 5]


async def test_a_start_with_no_id_may_be_repeated(world, monkeypatch):
    with losing_the_acknowledgement(world.sp, monkeypatch) as failure:
        await world.sp.start("refund", input="A-1")
    repeated = await world.sp.start("refund", input="A-1")
    assert repeated in str(failure.value)
    another = await world.sp.start("refund", input="A-1")
    assert {each.id for each in await world.sp.runs()} == {repeated, another}


async def test_a_signal_with_no_id_may_be_repeated(world, monkeypatch):
    await world.sp.start("a", "case")
    with losing_the_acknowledgement(world.sp, monkeypatch):
        await world.sp.signal("case", "message", "yes")
    for value in ("no", "yes", "yes"):
        await world.sp.signal("case", "message", value)
    assert (await world.sp.show("case")).unread_signals == {"message": ["yes", "no", "yes"]}


@pytest.mark.parametrize("new_id", [None, "copy"])
async def test_a_fork_may_be_repeated(world, monkeypatch, new_id):
    await world.sp.start("a", "case")
    with losing_the_acknowledgement(world.sp, monkeypatch):
        await world.sp.fork("case", new_id=new_id)
    fork = await world.sp.fork("case", new_id=new_id)
    assert {each.id for each in await world.sp.runs()} == {"case", fork}


async def test_an_opening_with_new_may_be_repeated(world, monkeypatch):
    with losing_the_acknowledgement(world.sp, monkeypatch):
        async with world.sp.run("case", new=True):
            pass
    async with world.sp.run("case", new=True):
        pass
    with pytest.raises(RunExists):
        async with world.sp.run("case", new=True):
            pass


async def test_without_postgres_a_used_id_is_still_known(world):
    sp = world.sp
    async with sp.run("finished") as run:
        await run.finish()
    await sp.start("a", "started", 1)
    for run_id in ("deleted", "freed"):
        await sp.start("a", run_id)
        await sp.delete(run_id, free_id=run_id == "freed")
    await world.stop("postgres")

    with pytest.raises(RunExists):
        async with sp.run("finished", new=True):
            pass
    with pytest.raises(RunExists, match="another input"):
        await sp.start("a", "started", 2)
    with pytest.raises(RunErased):
        await sp.start("a", "deleted")
    for run_id in ("freed", "unused"):
        await sp.start("a", run_id, "anew")
    await world.start("postgres")
    assert [(await sp.show(run_id)).input for run_id in ("freed", "unused")] == ["anew"] * 2


async def test_a_step_is_durable_unless_its_event_is_listed_as_ephemeral(world):
    sp = await world.client(policy=Policy(tiers={"looked_round": "ephemeral"}))
    async with sp.run("case") as run:
        await run.checkpoint("unlisted")
        for event in ("looked_round", "tool_called", "identity_verified"):
            await run.step(lambda run: None, name=event, event=event)
        assert [each.event for each in await sp.history("case")] == ["identity_verified"]


async def test_a_signal_that_a_completed_run_never_read_goes_to_a_person(world):
    async with world.sp.run("case") as run:
        for text in ("Thanks", "Wait, my card was stolen"):
            await world.sp.signal("case", "message", text)
        await run.wait_for("message")
        await run.finish()
    unread = {"message": ["Wait, my card was stolen"]}
    assert (await world.sp.show("case")).unread_signals == unread
    assert await reviews_of(world) == [("checkpoint", "signals_unread")]
    (review,) = await world.sp.reviews.list()
    assert (await world.sp.reviews.show(review.id)).details == {"unread_signals": unread}


@pytest.mark.parametrize("turns", range(0, 24, 2))
async def test_a_signal_that_races_the_end_is_refused_or_reviewed(world, turns):
    async def finish(run):
        for _ in range(turns):
            await asyncio.sleep(0)
        await run.finish()

    async with world.sp.run("case") as run:
        sent, _ = await asyncio.gather(world.sp.signal("case", "message"), finish(run), return_exceptions=True)
    assert (type(sent), len(await reviews_of(world))) in [(type(None), 1), (RunFinished, 0)]


async def test_a_late_copy_of_an_outcome_changes_nothing(world):
    async with world.sp.run("case") as run:
        await run.claim("card", "lost", confidence=1, evidence=[])
    for correct in (False, True):
        await world.sp.outcome("case", "card", correct=correct)
    log, ref = setup_of(world.sp).connected().backend.log, setup_of(world.sp).ref("case")
    key = ref.key.encode()
    page = await log.read(Topic.CHECKPOINTS, await log.partition_of(Topic.CHECKPOINTS, key), 0, key)
    await log.append(Topic.CHECKPOINTS, key, page.messages[-2].value)
    history = await world.sp.history("case", everything=True)
    assert [each.outcome for each in history if each.event == "outcome_recorded"] == ["incorrect", "correct"]


async def test_a_cancel_holds_when_redis_evicts_its_mark(sp, settings):
    bank = Bank()
    async with sp.run("case") as run:
        await sp.cancel("case")
        async with redis_of(settings) as redis:
            assert await redis.delete(*await redis.keys(f"{settings.namespace}:*:watch"))
        with pytest.raises(RunFinished):
            await run.effect("pay", bank.pay, 5)
    with pytest.raises(RunFinished):
        async with sp.run("case"):
            pass
    assert bank.paid == []


async def test_a_client_works_on_each_event_loop_that_enters_it_and_is_refused_on_others(sp):
    all_inside = threading.Barrier(3, timeout=60)

    async def request(run_id):
        async with sp, sp.run(run_id) as run:
            await asyncio.to_thread(all_inside.wait)
            run.state["by"] = run_id

    await asyncio.gather(request("here"), *(asyncio.to_thread(asyncio.run, request(name)) for name in "ab"))
    assert [await sp.state(name) for name in ("here", "a", "b")] == [{"by": "here"}, {"by": "a"}, {"by": "b"}]
    with pytest.raises(ConfigError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, sp.status("a"))
