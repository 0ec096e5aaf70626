"""An effect in a graph happens once, whatever cuts its task short and whatever the next call is named."""

import asyncio
import contextlib
import datetime as dt
import functools
import itertools
import threading
from decimal import Decimal

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import BaseModel

from safepoint import EffectInDoubt, EffectUnseen, InvalidArgument, StateMismatch
from safepoint.integrations.langgraph import SafepointSaver, current_run
from tests.langgraph_saver.graphs import Log, line, thread
from tests.support.exactly import exactly
from tests.support.waiting import until

durabilities = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


class Bank:
    """Ignores idempotency keys. Its replies wait while `open` is clear."""

    __slots__ = ("_names", "open", "paid")

    def __init__(self):
        self.paid, self.open, self._names = [], threading.Event(), itertools.count()
        self.open.set()

    def name(self):
        """A new name for each call, as a model's tool-call ids are."""
        return f"call-{next(self._names)}"

    async def pay(self, amount, *, idempotency_key):
        self.paid.append(amount)
        await until(self.open.is_set)
        return f"receipt-{len(self.paid)}"

    def pay_blocking(self, amount, *, idempotency_key):
        self.paid.append(amount)
        assert self.open.wait(30)
        return f"receipt-{len(self.paid)}"

    async def node(self, state):
        return {"log": [await current_run().effect(self.name(), self.pay, 39)]}

    def blocking_node(self, state):
        return {"log": [current_run().sync.effect(self.name(), self.pay_blocking, 39)]}


@pytest.fixture
def bank():
    made = Bank()
    yield made
    made.open.set()


async def cancelled(invocation, when):
    turn = asyncio.create_task(invocation)
    await until(when)
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn


def side_by_side(saver, **nodes):
    builder = StateGraph(Log)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile(checkpointer=saver)


@durabilities
@pytest.mark.parametrize("kind", ["node", "blocking_node"])
@pytest.mark.parametrize("block", [False, True], ids=["bare", "in a block"])
async def test_the_turn_after_a_barge_in_gets_the_payment_that_is_under_way(
    world, saver, bank, durability, kind, block
):
    graph = line(saver, pay=getattr(bank, kind))

    async def turn():
        async with saver.thread("t") if block else contextlib.nullcontext():
            return await graph.ainvoke({"log": []}, thread(), durability=durability)

    async def has_joined():
        assert bank.paid == [39]
        return "effect_joined" in [each.event for each in await world.sp.history("t")]

    bank.open.clear()
    await cancelled(turn(), lambda: bank.paid)
    second = asyncio.create_task(turn())
    await until(has_joined)
    bank.open.set()
    assert (await second, bank.paid) == ({"log": ["receipt-1"]}, [39])
    assert await turn() == {"log": ["receipt-1", "receipt-2"]}  # The thread has the first, so this one is wanted.


async def test_a_barge_in_on_another_event_loop_pays_once(saver, bank):
    graph = line(saver, pay=bank.node)

    async def call():
        bank.open.clear()
        await cancelled(graph.ainvoke({"log": []}, thread()), lambda: bank.paid)
        bank.open.set()
        return await graph.ainvoke({"log": []}, thread())

    assert (await asyncio.to_thread(asyncio.run, call()), bank.paid) == ({"log": ["receipt-1"]}, [39])


async def test_an_effect_whose_event_loop_ends_goes_to_a_person(world, saver, bank):
    graph = line(saver, pay=bank.node)
    bank.open.clear()
    await asyncio.to_thread(asyncio.run, cancelled(graph.ainvoke({"log": []}, thread()), lambda: bank.paid))
    assert [each.name for each in await until(world.sp.reviews.list)] == ["call-0"]
    with pytest.raises(EffectInDoubt):
        await graph.ainvoke({"log": []}, thread())
    assert bank.paid == [39]


@durabilities
@pytest.mark.parametrize("lost", ["cancelled", "in a subgraph", "beside a cancelled task", "failed", "interrupted"])
async def test_an_outcome_that_the_thread_lost_with_its_task_is_not_paid_again(
    world, saver, other, bank, durability, lost
):
    stopped = asyncio.Event()

    async def stop(state):
        async def is_recorded():
            return "effect_completed" in [each.event for each in await world.sp.history("t")]

        await until(lambda: bank.paid)
        await until(is_recorded)
        await world.advance(1)  # Long enough for the run to be released.
        stopped.set()
        if lost == "failed":
            raise ConnectionError
        if lost == "interrupted":
            interrupt("?")
        await asyncio.Event().wait()

    async def pay_and_stop(state):
        await bank.node(state)
        await stop(state)

    if lost == "in a subgraph":
        graph = line(saver, inner=line(None, pay=bank.node, stop=stop))
    elif lost == "beside a cancelled task":
        graph = side_by_side(saver, pay=bank.node, stop=stop)
    else:
        graph = line(saver, pay=pay_and_stop)
    first = graph.ainvoke({"log": []}, thread(), durability=durability)
    with contextlib.suppress(ConnectionError):
        await (first if lost in ("failed", "interrupted") else cancelled(first, stopped.is_set))
    await world.advance(1)
    await line(other, greet=lambda state: None).ainvoke({"log": []}, thread(), durability=durability)
    assert await line(other, pay=bank.node).ainvoke({"log": []}, thread()) == {"log": ["receipt-1"]}
    assert bank.paid == [39]


@durabilities
@pytest.mark.parametrize("where", ["in an earlier step", "in a subgraph", "beside it", "in a functional task"])
async def test_an_outcome_that_the_thread_kept_over_an_interrupt_does_not_answer_a_new_call(
    world, saver, other, bank, durability, where
):
    async def ask(state):
        interrupt("?")

    def build(saver):
        async def flow(state):
            await task(bank.node)(state)
            await ask(state)

        if where == "in a functional task":
            return entrypoint(saver)(flow)
        if where == "in a subgraph":
            return line(saver, inner=line(None, pay=bank.node, ask=ask))
        return (side_by_side if where == "beside it" else line)(saver, pay=bank.node, ask=ask)

    await build(saver).ainvoke({"log": []}, thread(), durability=durability)
    await world.advance(1)
    await build(other).ainvoke(Command(resume="yes"), thread(), durability=durability)
    assert bank.paid == [39]
    await line(other, pay=bank.node).ainvoke({"log": []}, thread())
    assert bank.paid == [39, 39]


@durabilities
async def test_one_invocation_may_make_the_same_payment_as_often_as_it_asks(world, saver, bank, durability):
    async def thrice(state):
        await asyncio.gather(bank.node(state), bank.node(state))
        await world.advance(1)
        await bank.node(state)

    async def ask(state):
        interrupt("?")

    graph = line(saver, first=thrice, inner=line(None, pay=bank.node, ask=ask, again=bank.node))
    await graph.ainvoke({"log": []}, thread(), durability=durability)
    await graph.ainvoke(Command(resume="yes"), thread(), durability=durability)
    assert bank.paid == [39] * 5


async def test_a_node_that_is_retried_gets_the_payment_of_its_first_try(saver, bank):
    failures = [ConnectionError()]

    async def flaky(state):
        update = await bank.node(state)
        if failures:
            raise failures.pop()
        return update

    builder = StateGraph(Log).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = builder.add_edge(START, "flaky").compile(checkpointer=saver)
    assert (await graph.ainvoke({"log": []}, thread()), bank.paid) == ({"log": ["receipt-1"]}, [39])


FORMS = {
    "method": lambda bank, amount: (bank.pay, amount),
    "sync method": lambda bank, amount: (bank.pay_blocking, amount),
    "partial": lambda bank, amount: (functools.partial(bank.pay, amount),),
    "sync partial": lambda bank, amount: (functools.partial(bank.pay_blocking, amount=amount),),
    "lambda": lambda bank, amount: (lambda idempotency_key: bank.pay(amount, idempotency_key=idempotency_key),),
}


@pytest.mark.parametrize("form", FORMS)
async def test_a_renamed_call_is_the_same_with_the_same_arguments_and_refused_with_others(saver, bank, form):
    def paying(amount, *, catch=False):
        async def node(state):
            fn, *args = FORMS[form](bank, amount)
            if catch:
                with pytest.raises(EffectUnseen):
                    await current_run().effect(bank.name(), fn, *args)
            return {"log": [await current_run().effect(bank.name(), fn, *args)]}

        return line(saver, pay=node)

    for number, (amount, catch, receipt) in enumerate([(39, False, "receipt-1"), (40, True, "receipt-2")]):
        bank.paid.clear()
        bank.open.clear()
        await cancelled(paying(39).ainvoke({"log": []}, thread(str(number))), lambda: bank.paid)
        bank.open.set()
        for _ in range(2):  # An error that ends the task has told the thread nothing.
            with pytest.raises(EffectUnseen) as caught:
                await paying(40).ainvoke({"log": []}, thread(str(number)))
            assert caught.value.result == "receipt-1"
        assert await paying(amount, catch=catch).ainvoke({"log": []}, thread(str(number))) == {"log": [receipt]}
        assert bank.paid == ([39, 40] if catch else [39])


class Order(BaseModel):
    id: str


async def test_a_doubt_waits_for_a_person_whose_settlement_must_fit(world, saver):
    calls = []

    async def order(card, *, idempotency_key) -> Order:
        calls.append(idempotency_key)
        raise TimeoutError

    async def node(state):
        return {"log": [(await current_run().effect(f"order-{len(calls)}", order, "visa")).id]}

    graph = line(saver, node=node)
    for given in ({"log": []}, None, {"log": []}):
        with pytest.raises(EffectInDoubt):
            await graph.ainvoke(given, thread())
    async with saver.thread("t") as run:
        with pytest.raises(EffectInDoubt):
            await run.finish()
    await world.settle()
    assert [each.name for each in await world.sp.reviews.list()] == ["order-0"]
    with pytest.raises(InvalidArgument, match="not what effect"):
        await world.sp.settle("t", "order-0", "applied", "ORD-1")
    for order_id in ("ORD-7", "ORD-1"):
        await world.sp.settle("t", "order-0", "applied", {"id": order_id})
    assert (await graph.ainvoke(None, thread()), len(calls)) == ({"log": ["ORD-1"]}, 1)


async def test_a_result_keeps_its_types_or_is_refused(world, saver, other):
    result = {"amount": Decimal("39.00"), "on": dt.date(2026, 3, 2), "pair": (1, 2)}

    def quote(idempotency_key):
        return result

    async def node(state):
        with pytest.raises(StateMismatch, match="return annotation"):
            await current_run().effect("untyped", lambda idempotency_key: Order(id="ORD-1"))
        return {"log": [await current_run().effect("typed", quote)]}

    async def typed(state):
        async def order(*, idempotency_key) -> Order:
            raise AssertionError("This was recorded.")

        return {"log": [(await current_run().effect("untyped", order)).id]}

    for each in (saver, SafepointSaver(await world.client())):
        assert exactly((await line(each, node=node).ainvoke({"log": []}, thread()))["log"][-1]) == exactly(result)
        await world.advance(1)
    assert (await line(other, node=typed).ainvoke({"log": []}, thread()))["log"][-1] == "ORD-1"
