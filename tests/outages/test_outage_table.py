"""The rows of the outage table in docs/design/guarantees.md that are about a server."""

import asyncio
import contextlib

import pytest

from safepoint import Evidence, LeaseLost, RunBusy, RunExists, Unavailable
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Topic
from safepoint.sdk import ephemeral
from tests.support.pipeline import client, consumers
from tests.support.stores import count_rows, crashing, messages_of, redis_keys, redis_of, trim_log
from tests.support.waiting import until


async def turn(run):
    run.state["turns"] = run.state.get("turns", 0) + 1
    await run.checkpoint("step_completed")


async def eventually(call):
    """A server that has just come back may need a moment."""

    async def works():
        with contextlib.suppress(Unavailable):
            return [await call()]

    return (await until(works, 60))[0]


async def test_without_postgres_runs_go_on_and_the_persister_catches_up(stack, settings, down):
    async with client(settings, timeout_seconds=2) as sp, consumers(settings, "persister", "gate"):
        async with crashing(sp, "trimmed") as run:
            await turn(run)
        async with sp.run("released") as run:
            await turn(run)

        async def stored(count):
            return await count_rows(settings, "runs") == count and await count_rows(settings, "records") >= 4

        await until(lambda: stored(2))
        await trim_log(settings, Topic.CHECKPOINTS)
        async with crashing(sp, "in the log") as run:
            await turn(run)

        async with sp.run("open", customer="c-1") as open_run, down(stack.postgres):
            await turn(open_run)
            verdict = await open_run.claim("f", 1, confidence=1, evidence=[Evidence(source="s")], wait=30)
            assert verdict.status == "committed"
            assert (await open_run.context()).missing == ["profile", "recent", "session"]
            for options in ({}, {"id": "new", "new": True}):
                async with sp.run(**options) as run:
                    await turn(run)
            with pytest.raises(RunExists):
                await sp.run("released", new=True).__aenter__()
            for run_id in ("released", "in the log"):
                async with sp.run(run_id) as run:
                    assert run.state == {"turns": 1}
            with pytest.raises(Unavailable, match="SAFEPOINT_POSTGRES_URL"):
                await sp.run("trimmed").__aenter__()

        await until(lambda: stored(6), 60)
        assert await eventually(lambda: sp.state("trimmed")) == {"turns": 1}
        assert await read_dead_letters(sp._connected().backend) == []


async def test_without_redis_boundaries_are_confirmed_against_the_log(stack, settings, down):
    async with client(settings) as sp, client(settings) as other:
        frozen = sp.run("taken")
        loser = await frozen.__aenter__()
        loser._opened._writer.backend.hot.abandon(loser._opened._writer._lease)
        async with other.run("taken", wait=30) as winner:
            await turn(winner)

        async with sp.run("case") as run:
            async with down(stack.redis):
                await turn(run)
                assert await run.effect("order", lambda idempotency_key: 7) == 7
                assert await other.state("case") == {"turns": 1}
                with pytest.raises(LeaseLost):
                    await loser.checkpoint("account_verified")
                with pytest.raises(Unavailable, match="SAFEPOINT_REDIS_URL"):
                    await other.run("another").__aenter__()

            async def held_again():
                return await eventually(
                    lambda: other._connected().backend.hot.owned([run._opened._writer.ref.key])
                ) == [True]

            await until(held_again)
            with pytest.raises(RunBusy):
                await other.run("case", wait=0).__aenter__()
            await turn(run)
        assert await sp.state("case") == {"turns": 2}


async def test_a_redis_restarted_from_an_old_dump_is_believed_about_nothing(stack, settings):
    async with client(settings, lease_seconds=60) as sp:
        async with sp.run("released") as run:
            await turn(run)
        frozen = sp.run("held")
        zombie = await frozen.__aenter__()
        async with redis_of(settings) as redis:
            await redis.save()
        async with sp.run("released") as run:
            await turn(run)
        zombie._opened._writer.backend.hot.abandon(zombie._opened._writer._lease)
        async with redis_of(settings) as redis:
            await redis.delete(*await redis_keys(settings))
        async with sp.run("held") as run:
            await turn(run)

        await asyncio.to_thread(stack.redis.kill)
        await asyncio.to_thread(stack.redis.start)
        (stack.redis.data_dir / "dump.rdb").unlink()
        restored = sorted(key.rpartition(b":")[2] for key in await redis_keys(settings))
        assert restored == [b"hot", b"lease", b"used", b"used"], "the old hot copy and the zombie's lease are back"
        with pytest.raises(LeaseLost):
            await turn(zombie)
        async with sp.run("released") as run:
            assert run.state == {"turns": 2}


async def test_without_kafka_nothing_is_called_durable_and_the_same_run_carries_on(stack, settings, down, monkeypatch):
    monkeypatch.setattr(ephemeral, "EPHEMERAL_QUEUE_MAX", 10)
    calls = []

    def order(idempotency_key):
        calls.append(idempotency_key)

    async with client(settings, timeout_seconds=2) as sp, consumers(settings, "persister"):
        async with sp.run("released") as run:
            await turn(run)
        leaving = await client(settings, timeout_seconds=2).__aenter__()
        left = leaving.run("left")
        left_run = await left.__aenter__()

        async with sp.run("case") as run:
            async with down(stack.brokers[0]):
                for _ in range(15):
                    await run.checkpoint("tool_called")
                assert sp.shed_events == 5
                await left_run.checkpoint("tool_called")
                failures = await asyncio.gather(
                    run.effect("order", order, in_doubt="review"),
                    turn(run),
                    turn(left_run),
                    sp.run("another").__aenter__(),
                    return_exceptions=True,
                )
                assert [type(each) for each in failures] == [Unavailable] * 4
                async with client(settings) as newcomer, newcomer.run("released") as released:
                    assert released.state == {"turns": 1}
                await left.__aexit__(Unavailable, failures[2], None)
                await leaving.__aexit__()
                assert (leaving.shed_events, calls) == (1, [])

            await eventually(lambda: run.checkpoint("account_verified"))
            await eventually(lambda: run.effect("order", order, in_doubt="review"))
            await eventually(run.finish)
        assert (len(calls), await sp.state("case")) == (1, {"turns": 1})
        await until(lambda: eventually(lambda: sp.runs(status="completed")), 90)
    ours = {each.value for each in await messages_of(settings, Topic.STEPS) if b'"run":"case"' in each.value}
    assert len(ours) == 10


async def test_a_run_hears_signals_though_every_wait_is_shorter_than_the_timeout_of_postgres(stack, settings, down):
    async with client(settings, timeout_seconds=2) as sp, sp.run() as run:
        for _ in range(250):  # So many that it would ask Postgres what it has missed.
            await turn(run)
        await sp.signal(run.id, "go")

        async def heard():
            return (await run.wait_for("go")).status == "received"

        async with down(stack.postgres):
            await until(heard)
