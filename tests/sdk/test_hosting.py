"""The places that safepoint is run in: poolers, other servers, many runs, and bad settings."""

import asyncio
import socket

import asyncpg
import pytest

from safepoint import Evidence
from safepoint.adapters.postgres.schema import migration_names
from safepoint.admin.migrate import migrate
from safepoint.local import temporary_stack
from tests.support.pgbouncer import behind_pgbouncer
from tests.support.pipeline import cli, client, consumers, process
from tests.support.stores import count_rows, crashing, sql
from tests.support.waiting import until


async def card_flow(settings):
    async with client(settings) as sp, consumers(settings, "persister", "gate", "hydrator"):

        async def one(number):
            async with crashing(sp, f"case-{number}", customer="c-1") as run:
                run.state["number"] = number
                await run.claim("intent", "new card", confidence=1, evidence=[Evidence(source="t:1")], wait=30)
            async with sp.run(f"case-{number}") as run:
                assert (await run.context()).missing == []
            async with sp.run(f"case-{number}") as run:
                await run.finish([run.state["number"], run.facts["intent"]])

        async def stored():
            return len(await sp.runs(status="completed")) == 20

        await asyncio.gather(*map(one, range(20)))
        await until(stored)
        assert await sp.result("case-7") == [7, "new card"]


async def test_everything_works_through_pgbouncer_in_transaction_mode(settings):
    async with behind_pgbouncer(settings, sessions=2) as pooled:
        assert await migrate(pooled, sync=False) == []
        await card_flow(pooled)


async def test_everything_works_on_valkey(settings):
    with temporary_stack(start=False) as scratch:
        scratch.redis.program = scratch.tools.extra("valkey-server") / "valkey-server"
        await asyncio.to_thread(scratch.redis.start)
        await card_flow(settings.model_copy(update={"redis_url": scratch.redis.url}))


async def test_a_thousand_runs_at_once_on_one_client(settings, pipeline):
    everyone_is_open = asyncio.Barrier(1000)
    async with client(settings, lease_seconds=10, timeout_seconds=60) as sp:

        async def one(number):
            async with sp.run(f"case-{number}") as run:
                await everyone_is_open.wait()
                run.state["number"] = number
                await run.finish(number)

        async with asyncio.TaskGroup() as group:
            for number in range(1000):
                group.create_task(one(number))

    async def stored():
        return await count_rows(settings, "records") == 2000

    await until(stored)


async def test_the_pool_is_whole_after_cancelled_calls_and_ended_sessions(settings):
    named = settings.model_copy(
        update={"postgres_url": f"{settings.postgres_url}?application_name={settings.namespace}"}
    )
    async with client(named) as sp:
        async with sp.run("case") as run:
            run.state["n"] = 1
        blocker = await asyncpg.connect(settings.postgres_url)
        await blocker.execute(f'BEGIN; LOCK "{settings.namespace}".runs')
        sessions = "FROM pg_stat_activity WHERE application_name = $1"
        calls = [asyncio.create_task(sp.status("case")) for _ in range(100)]
        await until(lambda: sql(settings, f"SELECT {sessions} AND wait_event_type = 'Lock'", settings.namespace))
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await blocker.close()

        store = sp._connected().backend.store
        for _ in range(2):
            assert all(await asyncio.gather(*(store.offsets() for _ in range(100))))
            await sql(settings, f"SELECT pg_terminate_backend(pid, 5000) {sessions}", settings.namespace)


async def test_five_processes_migrate_an_empty_database_and_one_is_killed(settings):
    await sql(settings, f'DROP SCHEMA "{settings.namespace}" CASCADE')
    # Holds the first migrator in the middle of its transaction.
    blocker = await asyncpg.connect(settings.postgres_url)
    await blocker.execute(f'BEGIN; CREATE SCHEMA "{settings.namespace}"')
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1) > 0"

    async def all_waiting():
        return len(await sql(settings, waiting, settings.namespace)) == 5

    async with process(settings, "-m", "safepoint", "migrate") as victim:
        await until(lambda: sql(settings, waiting, settings.namespace), 60)
        others = asyncio.gather(*(cli(settings, "migrate", "--json") for _ in range(4)))
        await until(all_waiting, 90)
        victim.kill()
    await blocker.close()
    migrations = [f"migration {name}" for name in migration_names()]
    assert sorted(each.json()["created"] for each in await others) == [[], [], [], migrations]
    assert await count_rows(settings, "offsets") == 6


@pytest.mark.parametrize(
    ("setting", "template", "command"),
    [
        ("SAFEPOINT_KAFKA", "127.0.0.1:{}", ["runs", "show", "case"]),
        ("SAFEPOINT_KAFKA", "127.0.0.1:{}", ["serve", "gate"]),
        ("SAFEPOINT_POSTGRES_URL", "postgresql://me:hunter2@127.0.0.1:{}/db", ["runs", "list"]),
        ("SAFEPOINT_POSTGRES_URL", "postgresql://me:hunter2@127.0.0.1:{}/db", ["migrate"]),
        ("SAFEPOINT_REDIS_URL", "http://:hunter2@127.0.0.1:{}", ["runs", "list"]),
        ("SAFEPOINT_NAMESPACE", "never_migrated", ["runs", "show", "case"]),
    ],
)
async def test_a_wrong_setting_is_named_with_no_traceback_and_no_password(settings, setting, template, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        output = await cli(settings, *command, env={setting: template.format(closed.getsockname()[1])})
    assert output.status == 1
    assert setting in output.err
    assert output.err.count("\n") == 1
    assert "hunter2" not in output.err


async def test_uvloops_error_for_a_closed_connection_is_an_outage_like_any_other(sp, monkeypatch):
    def closed_once(owner, method):
        def closed(*_, **__):
            monkeypatch.delattr(owner, method)
            raise RuntimeError("the handler is closed")

        monkeypatch.setattr(owner, method, closed)

    backend = sp._connected().backend
    async with sp.run("case") as run:
        for connection in backend.log._writes._client._connections:
            closed_once(connection, "produce")
        (link,) = backend.hot._check_wire._links.values()
        closed_once(link._replies, "exchange")
        await run.checkpoint("account_verified")
    assert [each.event for each in await sp.history("case")] == ["account_verified"]
