import asyncio
import signal

import asyncpg
import pytest

from safepoint import BadRecord, LogGap
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.ports import Topic
from tests.support.pipeline import consumers, process
from tests.support.stores import count_rows, messages_of, sql, trim_log, wipe_redis
from tests.support.waiting import until

TABLES = ("offsets", "runs", "records", "reviews", "claims", "profiles", "addresses")


async def work(sp, runs, turns):
    async def one(run_id):
        async with sp.run(run_id, wait=30) as run:
            for _ in range(turns):
                run.state["turns"] = run.state.get("turns", 0) + 1
                await run.checkpoint("step_completed")

    await asyncio.gather(*(one(f"case-{number}") for number in range(runs)))


async def until_stored(settings):
    expected = len({each.value for each in await messages_of(settings, Topic.CHECKPOINTS)})

    async def stored():
        return await count_rows(settings, "records") + await count_rows(settings, "rejected") == expected

    await until(stored, 60)


async def contents(settings):
    return {table: sorted(map(repr, await sql(settings, f"SELECT * FROM {table}"))) for table in TABLES}


async def test_repeats_and_a_second_copy_leave_one_row_a_record(sp, settings):
    async with consumers(settings, "persister"):
        working = asyncio.create_task(work(sp, runs=10, turns=50))
        await until(lambda: count_rows(settings, "records"))
        async with consumers(settings, "persister"):
            await working
            repeats = [(each.key, each.value) for each in await messages_of(settings, Topic.CHECKPOINTS)]
            await sp._connected().backend.log.append_all(Topic.CHECKPOINTS, repeats)
            await work(sp, runs=10, turns=1)
            await until_stored(settings)
    assert await count_rows(settings, "rejected") == 0
    assert [await sp.state(f"case-{number}") for number in range(10)] == [{"turns": 51}] * 10


@pytest.mark.parametrize("fault", ["kill -9", "SIGTERM", "session ended"])
async def test_no_offset_passes_a_record_when_an_insert_is_interrupted(sp, settings, fault):
    await work(sp, runs=3, turns=5)
    blocker = await asyncpg.connect(settings.postgres_url)
    await blocker.execute(f'BEGIN; LOCK "{settings.namespace}".records IN EXCLUSIVE MODE')
    blocked = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1) > 0"
    async with process(settings, "-m", "safepoint", "serve", "persister") as persister:
        ((pid,),) = await until(lambda: sql(settings, blocked, f'INTO "{settings.namespace}".records'), 60)
        if fault == "session ended":
            await sql(settings, "SELECT pg_terminate_backend($1)", pid)
        else:
            persister.send_signal(signal.SIGKILL if fault == "kill -9" else signal.SIGTERM)
            assert await persister.wait() == (-9 if fault == "kill -9" else 0)
        assert (await sql(settings, "SELECT sum(next_offset) FROM offsets"))[0][0] == 0
        await blocker.close()
        async with consumers(settings, *([] if fault == "session ended" else ["persister"])):
            await until_stored(settings)
    assert await read_dead_letters(sp._connected().backend) == []


async def roll_back(settings):
    restore = "; ".join(f"DELETE FROM {table}; INSERT INTO {table} SELECT * FROM old_{table}" for table in TABLES)
    await sql(settings, f"DO $$ BEGIN {restore}; END $$")


async def take_snapshot(settings):
    for table in TABLES:
        await sql(settings, f"CREATE TABLE old_{table} AS SELECT * FROM {table}")


async def test_a_restored_postgres_heals_from_the_log_with_no_new_traffic(sp, settings, pipeline):
    await work(sp, runs=3, turns=2)
    await until_stored(settings)
    await take_snapshot(settings)
    await work(sp, runs=6, turns=2)
    await sp.profiles.put("c-1", addresses=["+447700900123"])
    async with sp.run("case-0") as run:
        await run.claim("intent", "lost", confidence=0.1, evidence=[], wait=30)
    await until_stored(settings)
    await until(lambda: count_rows(settings, "profiles"))
    whole = await contents(settings)

    await roll_back(settings)
    assert await sp.state("case-0") == {"turns": 4}

    async def healed():
        return await contents(settings) == whole

    await until(healed)


async def test_a_snapshot_older_than_the_log_fails_loudly_and_is_never_an_empty_run(sp, settings, caplog):
    await take_snapshot(settings)
    async with consumers(settings, "persister"):
        await work(sp, runs=1, turns=2)
        await until_stored(settings)
    await trim_log(settings, Topic.CHECKPOINTS)
    await wipe_redis(settings)
    await work(sp, runs=1, turns=1)
    assert await sp.state("case-0") == {"turns": 3}

    await roll_back(settings)
    await wipe_redis(settings)
    for call in (sp.run("case-0").__aenter__(), sp.status("case-0")):
        with pytest.raises(LogGap, match="Restore a Postgres snapshot"):
            await call
    async with consumers(settings, "persister"):
        await until(lambda: "it would have holes" in caplog.text)
    assert await count_rows(settings, "rejected") == 0


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM records WHERE depth = 3",
        "DELETE FROM records WHERE depth = 6",
        "UPDATE records SET body = overlay(body PLACING '\\x00ff' FROM length(body) - 9) WHERE depth = 3",
        "UPDATE records SET body = (SELECT body FROM records WHERE depth = 4) WHERE depth = 3",
    ],
)
async def test_verify_finds_a_changed_or_missing_record(sp, settings, pipeline, damage):
    await work(sp, runs=1, turns=5)
    await until_stored(settings)
    assert await sp.verify("case-0") == 6
    await sql(settings, damage)
    with pytest.raises(BadRecord):
        await sp.verify("case-0")
    if "DELETE" in damage:
        await wipe_redis(settings)
        with pytest.raises(BadRecord):
            await sp.run("case-0").__aenter__()
