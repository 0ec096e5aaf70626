"""A routine batch is one statement that waits for no disk. Nothing that is acted on can be taken back by a crash."""

import asyncio
import contextlib

import psutil
import pytest

from safepoint.adapters.memory.tables import Tables
from safepoint.adapters.postgres.sessions import Session
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.admin.migrate import migrate
from safepoint.core.ports import Changes, Topic
from safepoint.local import temporary_stack
from safepoint.pipeline.persister.handler import Persister
from safepoint.testing import World
from tests.support.pgbouncer import behind_pgbouncer
from tests.support.pipeline import client, consumers
from tests.support.stores import count_rows, messages_of
from tests.support.waiting import until


async def save(sp, turns=1):
    async with sp.run("case") as run:
        for _ in range(turns):
            run.state["turns"] = run.state.get("turns", 0) + 1
            await run.checkpoint("step_completed")


async def finish(sp):
    async with sp.run("case") as run:
        await run.finish()


async def identify(sp):
    async with sp.run("case", customer="c-1") as run:
        await run.checkpoint("step_completed")


async def pay(sp):
    async def call(idempotency_key):
        return 1

    async with sp.run("case") as run:
        await run.effect("pay", call)


async def nothing(sp):
    pass


@pytest.mark.parametrize(
    ("before", "act", "is_routine"),
    [
        (nothing, save, False),  # A partition's first record.
        (save, save, True),
        (save, finish, True),
        (identify, save, True),
        (identify, finish, False),  # It changes the customer's context.
        (save, identify, False),
        (save, pay, False),
        (save, lambda sp: sp.signal("case", "go"), False),
        (save, lambda sp: sp.cancel("case"), False),
        (save, lambda sp: sp.delete("case"), False),
        (save, lambda sp: sp.place_hold(run="case"), False),
    ],
)
async def test_only_a_batch_that_nobody_acts_on_is_routine(monkeypatch, before, act, is_routine):
    found, commit = [], Tables.commit
    async with World() as world:
        await before(world.sp)
        await world.settle()
        monkeypatch.setattr(Tables, "commit", lambda self, each: found.append(each.is_routine) or commit(self, each))
        await act(world.sp)
        await world.settle()
    assert found
    assert all(found) == is_routine


@pytest.fixture(params=["direct", "pgbouncer"])
async def reached(request, settings):
    """Settings that lead to Postgres. Behind PgBouncer, every client has the same session."""
    if request.param == "direct":
        yield settings
    else:
        async with behind_pgbouncer(settings, sessions=1) as pooled:
            yield pooled


async def test_a_routine_batch_is_one_statement_that_leaves_its_session_as_it_was(sp, settings, reached, monkeypatch):
    await save(sp, turns=3)
    first, *rest = await messages_of(settings, Topic.CHECKPOINTS)
    backend, statements, execute = sp._connected().backend, [], Session.execute
    async with PostgresStore(reached) as store, contextlib.AsyncExitStack() as exits:
        monkeypatch.setattr(backend, "store", store)
        exits.push_async_callback((persister := Persister(backend)).close)
        await persister.handle([first])
        monkeypatch.setattr(Session, "execute", lambda self, *all_: statements.append(all_[0]) or execute(self, *all_))
        await persister.handle(rest)
        assert len([each for each in statements if not each.startswith("SELECT")]) == 1
        async with store.connection(20) as session:
            assert await session.fetchval("SHOW synchronous_commit") == "on"
    assert await count_rows(settings, "records") == len(rest) + 1


async def test_a_routine_batch_moves_all_of_its_offsets_or_none(settings):
    one, other = (Topic.CHECKPOINTS, 0), (Topic.CHECKPOINTS, 1)
    async with PostgresStore(settings) as store:
        assert await store.commit(Changes({one: (0, 2)}, is_routine=True))
        assert not await store.commit(Changes({one: (0, 3), other: (0, 3)}, is_routine=True))
        stored = await store.offsets()
    assert (stored[one], stored[other]) == (2, 0)


async def test_what_a_killed_postgres_takes_back_is_still_read_and_is_stored_again(settings):
    with temporary_stack(start=False) as scratch:
        postgres = scratch.postgres

        def restart():
            """Its log's writer is stopped, so that only a commit that waits for the disk gets there."""
            postgres.kill()
            postgres.start()
            writer = postgres.query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
            psutil.Process(int(writer)).suspend()

        await asyncio.to_thread(restart)
        moved = settings.model_copy(update={"postgres_url": postgres.url})
        await migrate(moved, sync=False)
        try:
            async with client(moved, lease_seconds=30, timeout_seconds=20) as sp:

                async def has_every_record():
                    return await count_rows(moved, "records") == len(await messages_of(moved, Topic.CHECKPOINTS))

                async with consumers(moved, "persister"):
                    await save(sp)
                    await sp.place_hold(run="case")
                    await until(has_every_record, 60)
                    synced = await count_rows(moved, "records")
                    await save(sp, turns=3)
                    await until(has_every_record, 60)
                await asyncio.to_thread(restart)
                assert await count_rows(moved, "records") == synced
                assert await sp.state("case") == {"turns": 4}

                async with consumers(moved, "persister"):
                    await until(has_every_record, 60)
                    await asyncio.to_thread(restart)  # Under a live persister, with no new traffic.
                    await until(has_every_record, 60)
                assert await sp.state("case") == {"turns": 4}
        finally:
            postgres.kill()
