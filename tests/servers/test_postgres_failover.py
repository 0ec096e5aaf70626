"""Live processes across failovers of a real primary and its streaming standby. Kafka and Redis are the shared ones."""

import asyncio
import contextlib
import secrets

import psutil
import pytest

from safepoint import Unavailable, metrics
from safepoint.adapters.postgres.database import Database
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Changes, Topic
from safepoint.local import temporary_stack
from safepoint.settings import Settings
from safepoint.tools.doctor.postgres import check_postgres
from tests.chaos.proxy import running_proxy
from tests.support.pipeline import client, consumers
from tests.support.waiting import until

PORT = "SELECT inet_server_port()"


@pytest.fixture(scope="module")
def servers():
    with temporary_stack(start=False) as scratch:
        scratch.postgres.start()
        yield [scratch.postgres, scratch.postgres.add_standby()]


@pytest.fixture
def pair(servers):
    """A primary and its standby. A test may swap them, kill the primary, or make it read-only."""
    if servers[0].pid is None:
        servers.reverse()
        servers[1].follow(servers[0])
    return tuple(servers)


def url_of(pair, *ports):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return pair[0].url.replace(f"127.0.0.1:{pair[0].port}", hosts)


async def migrated(settings, pair):
    """Give the namespace, which has its topics, its tables on the pair."""
    moved = settings.model_copy(update={"postgres_url": url_of(pair, pair[0].port, pair[1].port)})
    await migrate(moved, sync=False)
    await asyncio.to_thread(pair[1].catch_up, pair[0])
    return moved


async def finish_runs(sp, *names):
    for name in names:
        async with sp.run(name, new=True) as run:
            run.state["name"] = name
            await run.checkpoint("step_completed")
            await run.finish(name)


async def stored(server, settings, count):
    query = f"SELECT count(*) = {count} FROM {settings.namespace}.runs WHERE status = 'completed'"

    async def has_them():
        return await asyncio.to_thread(server.query, query) == "t"

    await until(has_them, 60)


async def value(database, query=PORT, seconds=60):
    async with database.connection(seconds) as session:
        return await session.fetchval(query)


async def test_the_doctor_knows_a_standby_and_a_url_with_both_leads_to_the_primary(pair):
    primary, standby = pair
    (finding, _) = await check_postgres(Settings(postgres_url=standby.url))
    assert (finding.level, "is a standby" in finding.message) == ("problem", True)
    both = url_of(pair, standby.port, primary.port)
    (finding, _) = await check_postgres(Settings(postgres_url=both))
    assert (finding.level, str(primary.port) in finding.message) == ("ok", True)
    (finding, _) = await check_postgres(Settings(postgres_url=f"{primary.url}?default_transaction_read_only=on"))
    assert (finding.level, "read-only" in finding.message) == ("warning", True)

    async with Database(Settings(postgres_url=f"{both}?target_session_attrs=standby")) as database:
        assert await value(database) == standby.port
    with pytest.raises(Unavailable, match="is not `read-write`"):
        await check_postgres(Settings(postgres_url=f"{standby.url}?target_session_attrs=read-write"))


async def test_a_reader_leaves_a_demoted_writer_and_what_it_read_there_is_not_stored(settings, pair):
    primary, standby = pair
    moved = await migrated(settings, pair)
    async with (
        running_proxy(standby.port) as name,  # As a name does that has yet to follow the failover.
        PostgresStore(moved.model_copy(update={"postgres_url": url_of(pair, name.port)})) as store,
    ):
        assert await value(store) == standby.port
        name.server_port = primary.port

        async def is_on_the_primary():
            return await value(store) == primary.port

        await until(is_on_the_primary)
        changes = Changes(offsets={(Topic.CHECKPOINTS, 0): (0, 1)})
        assert [await store.commit(changes), await store.commit(changes)] == [False, True]


async def test_the_persister_outlasts_a_read_only_spell(settings, pair):
    primary, user = pair[0], f"test_{secrets.token_hex(6)}"
    moved = await migrated(settings, pair)
    # A user's setting stays with the sessions that began under it.
    primary.query(f"CREATE ROLE {user} SUPERUSER LOGIN PASSWORD 'x'")
    primary.query(f"ALTER ROLE {user} SET default_transaction_read_only = on")
    moved = moved.model_copy(update={"postgres_url": f"postgresql://{user}:x@127.0.0.1:{primary.port}/safepoint"})
    retries = metrics.RETRIES.labels("persister")._value
    before = retries.get()
    async with consumers(moved, "persister"), client(moved, timeout_seconds=20) as sp:
        await finish_runs(sp, "during")
        await until(lambda: retries.get() > before)
        primary.query(f"ALTER ROLE {user} RESET default_transaction_read_only")
        await stored(primary, moved, 1)


async def test_connections_that_were_dropped_in_silence_fail_no_call(pair, monkeypatch):
    monkeypatch.setattr(Database, "query", lambda _, name: name)
    async with (
        running_proxy(pair[0].port) as proxy,
        Database(Settings(postgres_url=url_of(pair, proxy.port), timeout_seconds=30)) as database,
    ):
        await asyncio.gather(*(database.fetch("SELECT pg_sleep(0.2)") for _ in range(8)))
        for link in (dropped := set(proxy.links)):
            link.hold_requests()
        for session in database._pool._sessions:
            session.idle_since -= 60
        assert await database.value("SELECT 1") == 1
        assert sum(b"SELECT" in b"".join(link.requests) for link in dropped) == 1
        await until(lambda: not any(link.is_open for link in dropped))


async def test_a_call_that_waits_on_a_frozen_primary_goes_to_its_successor(pair, monkeypatch):
    primary, standby = pair
    monkeypatch.setattr(Database, "query", lambda _, name: name)
    settings = Settings(postgres_url=url_of(pair, primary.port, standby.port), timeout_seconds=600)
    async with Database(settings) as database:
        assert await database.value(PORT) == primary.port
        try:
            for each in (postmaster := psutil.Process(primary.pid), *postmaster.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.suspend()
            call = asyncio.create_task(database.value(PORT))
            await asyncio.to_thread(standby.promote)
            assert await asyncio.wait_for(call, 30) == standby.port
        finally:
            primary.kill()


async def test_a_promoted_standby_that_is_behind_is_refilled_with_no_restart_and_no_new_traffic(settings, pair):
    primary, standby = pair
    moved = await migrated(settings, pair)
    rows = f"SELECT count(*), md5(string_agg(r::text, '' ORDER BY r::text)) FROM {moved.namespace}.records r"
    async with consumers(moved, "persister"), client(moved, timeout_seconds=20) as sp:
        await finish_runs(sp, "a", "b")
        await stored(standby, moved, 2)
        await asyncio.to_thread(standby.stop_streaming)
        await finish_runs(sp, "c", "d", "e")
        await stored(primary, moved, 5)
        whole = primary.query(rows)
        assert standby.query(rows) != whole

        await asyncio.to_thread(primary.kill)
        assert await sp.result("e") == "e"  # From the standby, and the log after it.
        await asyncio.to_thread(standby.promote)
        await stored(standby, moved, 5)
        assert standby.query(rows) == whole

        await finish_runs(sp, "f")
        await stored(standby, moved, 6)
        assert len(await sp.runs(status="completed")) == 6
