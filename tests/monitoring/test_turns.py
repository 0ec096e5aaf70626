"""The persister counts turns, and measures the messages that wait."""

import asyncio

import pytest
from prometheus_client import generate_latest

from safepoint import metrics
from safepoint.adapters.postgres.probes import Probes
from tests.conversations.desk import Chat, decide
from tests.monitoring.reading import from_now, value
from tests.support.pipeline import consumers
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def no_names_yet(monkeypatch):
    monkeypatch.setattr(metrics, "_conversations", set())


async def test_turns_attempts_and_tools_are_counted_by_outcome(world):
    grown, chat = from_now(), Chat(world.sp, "private-id")

    @world.sp.tool(approve=lambda amount: amount > 100)
    async def private_refund(amount: int) -> None:
        await asyncio.sleep(0)

    @world.sp.tool(read_only=True)
    async def private_orders(customer: str) -> int:
        return {"known": 2}[customer]

    @world.sp.conversation("support", attempts=2)
    async def support(turn):
        if turn.message == "fail":
            raise ValueError
        if turn.message == "refund":
            for amount in (5, "private", 500):
                await private_refund(amount)
            for customer in ("known", "unknown"):
                await private_orders(customer)
        await asyncio.sleep({"slow": 20, "talk": 1000}.get(turn.message, 0))

    for message in ("slow", "refund"):
        await chat.say(message, wait=0, labels={"private": "private"})
        await world.advance(10)
    await decide(world.sp)
    await chat.say("fail", wait=0)
    await world.advance(1)
    await chat.say("talk", wait=0)
    await world.settle()
    await chat.interrupt()
    await world.crash("persister")
    await world.settle()

    def by(name, label, *values):
        return [grown(name, conversation="support", **{label: each}) for each in values]

    assert by("turns_total", "outcome", "answered", "failed", "interrupted") == [3, 1, 1]
    assert by("reply_seconds_count", "outcome", "answered", "failed", "interrupted") == [2, 1, 1]
    assert by("reply_seconds_sum", "outcome", "answered") == [pytest.approx(30, abs=2)]  # One waited behind the other.
    assert by("failed_attempts_total", "cause", "raised", "process_died") == [2, 0]
    outcomes = "applied", "awaiting_approval", "blocked", "read", "read_failed", "in_doubt"
    assert by("tool_calls_total", "outcome", *outcomes) == [2, 1, 1, 1, 1, 0]
    assert (grown("takeovers_total"), grown("agent_crashes_total")) == (0, 0)
    assert b"private" not in generate_latest()


@pytest.mark.parametrize("has_written", [False, True])
async def test_only_a_death_in_a_turn_is_a_takeover(world, has_written):
    grown, chat = from_now(), Chat(world.sp)

    @world.sp.conversation("support", idle=3600)
    async def support(turn):
        if has_written:
            await turn.call(asyncio.sleep, 0)
        await asyncio.sleep(turn.message == "stuck" and turn.attempt == 1 and 1000)

    for part in (world.sp, "redis", "worker"):
        await chat.say("Hello.")
        await world.settle()
        await world.crash(part)
    await world.advance(10)
    assert grown("takeovers_total") == 0
    await chat.say("stuck", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(10)
    await world.advance(3601)
    assert grown("takeovers_total") == 1
    assert grown("failed_attempts_total", conversation="support", cause="process_died") == 1
    assert [grown("runs_ended_total", status=each) for each in ("completed", "failed")] == [1, 0]


def test_the_number_of_names_is_bounded(monkeypatch):
    monkeypatch.setattr(metrics, "CONVERSATION_NAMES_MAX", 2)
    assert list(map(metrics.conversation_label, ["a", "b", "c", "d", "a"])) == ["a", "b", "(other)", "(other)", "a"]
    assert [value("turns_total", conversation=each, outcome="failed") for each in "bc"] == [0, None]


async def test_only_unanswered_messages_are_in_the_backlog(sp, settings):
    backend = sp._connected().backend
    async with consumers(settings, "persister"), Probes(settings) as probes:

        async def counts_are(expected, limit=10):
            found = await probes.messages_waiting(backend.now(), limit)
            return {name: count for name, (count, _) in found.items()} == expected

        began = backend.now()
        for number, (name, chat) in enumerate([("support", "a"), ("support", "a"), ("support", "b"), ("sales", "a")]):
            reply = await sp.send(name, chat, "Hello?", message_id=str(number), wait=0)
        await until(lambda: counts_are({"support": 3, "sales": 1}))
        assert await counts_are({"support": 3}, limit=1)
        ended = backend.now()
        _, age = (await probes.messages_waiting(ended + 60_000_000, 10))["support"]
        assert 60 < age <= 60 + (ended - began) / 1e6

        await sp.cancel(reply.run)

        @sp.conversation("support")
        async def support(turn):
            return "Hello."

        for chat in "ab":
            await sp.send("support", chat, "Hello?", message_id="last")
        await until(lambda: counts_are({}))


async def test_outcomes_handoffs_approvals_and_usage_are_counted_under_capped_names(world, monkeypatch):
    for name, value_ in {"_outcomes": set(), "_models": set(), "OUTCOME_NAMES_MAX": 1, "MODEL_NAMES_MAX": 1}.items():
        monkeypatch.setattr(metrics, name, value_)
    grown = from_now()

    for outcome, model, cost in (("resolved", "small", 0.5), ("another", "large", None), (None, "small", 0.25)):
        async with world.sp.run() as run:
            run.usage(model=model, input_tokens=10, output_tokens=1, cost=cost)
            await run.propose("refund", "Fair")
            await run.handoff("desk", "Help")
            await run.finish(outcome=outcome)
        await world.settle()

    assert [grown("run_outcomes_total", outcome=each) for each in ("resolved", "(other)", "completed")] == [1, 1, 1]
    assert (grown("handoffs_total", cause="asked"), grown("approvals_requested_total")) == (3, 3)
    assert grown("model_tokens_total", model="small", type="input") == 20
    assert grown("model_cost_total", model="small") == pytest.approx(0.75)
    assert grown("unpriced_model_calls_total", model="(other)") == 1
