"""What this release does with data from a later one, as in a rolling upgrade or after a roll-back."""

import asyncio

import orjson
import pytest

from safepoint import BadRecord, ConfigError
from safepoint.admin.recovery.scanning import readable, record_pages
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.codec import read_record
from safepoint.core.log.records import CONTENT_PREFIX
from safepoint.core.names import RunRef, hash_of
from safepoint.core.ports import Topic
from safepoint.pipeline.persister.handler import Persister
from tests.privacy.common import messages
from tests.support.pipeline import consumers
from tests.support.stores import count_rows, sql
from tests.support.waiting import until

KEY = RunRef("default", "case").key.encode()


def sealed(parent, content, **fields):
    body = orjson.dumps({"salt": "0", **content})
    header = {"v": 1, "kind": "checkpoint", "tenant": "default", "run": "case", "at": 1, "event": "later"}
    line = orjson.dumps(header | {"parent": parent, "digest": hash_of(body)} | fields)[1:-1]
    return b'{"id":"%b",%b%b%b}' % (hash_of(line).encode(), line, CONTENT_PREFIX, body)


async def reopened_after(world, make_record):
    await world.stop("persister")
    async with world.sp.run("case") as run:
        run.state["turns"] = 1
    (last,) = await world.sp.history("case")
    await world.sp._connected().backend.log.append(Topic.CHECKPOINTS, KEY, make_record(last.id))
    await world.crash("redis")
    async with world.sp.run("case") as run:
        return run.state


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ({}, {"v": 2}),
        ({}, {"kind": "lock"}),
        ({}, {"outcome": "deferred"}),
        ({"snapshot": {"state": {}, "journal": {"locks": ["account"]}}}, {"snapshot": True}),
    ],
)
async def test_a_run_with_something_new_is_refused_and_not_opened_without_it(world, content, fields):
    with pytest.raises(BadRecord, match="Upgrade safepoint"):
        await reopened_after(world, lambda parent: sealed(parent, content, **fields))


async def test_a_new_optional_field_is_ignored(world):
    patch = [{"op": "replace", "path": "/turns", "value": 2}]
    assert await reopened_after(world, lambda parent: sealed(parent, {"patch": patch, "x": 1}, x=1)) == {"turns": 2}


async def test_a_damaged_record_is_skipped_though_it_looks_new(world):
    assert await reopened_after(world, lambda parent: sealed(parent, {}).replace(b'"v":1', b'"v":2')) == {"turns": 1}


@pytest.mark.parametrize("fields", [{"v": 2}, {"kind": "lock"}, {"outcome": "deferred"}])
async def test_neither_the_persister_nor_a_recovery_goes_past_something_new(world, fields):
    await world.stop("persister")
    await world.stop("tracer")
    backend = world.sp._connected().backend
    partition = Topic.CHECKPOINTS, await backend.log.partition_of(Topic.CHECKPOINTS, KEY)
    await backend.log.append(Topic.CHECKPOINTS, KEY, sealed(None, {}, **fields))
    batch = messages(world, Topic.CHECKPOINTS)

    with pytest.raises(ConfigError, match=f"checkpoints:{partition[1]}:0 .* later release"):
        await Persister(backend).handle(batch)
    assert ((await backend.store.offsets())[partition], await read_dead_letters(backend)) == (0, [])
    with pytest.raises(ConfigError, match="later release"):
        readable(batch)
    with pytest.raises(ConfigError, match="later release"):
        await anext(record_pages(backend.log, partition, 0, 1))


async def test_the_persister_goes_past_a_damaged_record_though_it_looks_new(world):
    backend = world.sp._connected().backend
    await backend.log.append(Topic.CHECKPOINTS, KEY, sealed(None, {}).replace(b'"v":1', b'"v":2'))
    await world.settle()
    assert sum((await backend.store.offsets()).values()) == 1
    assert "persister" in (await read_dead_letters(backend))[0].consumer


async def test_a_worker_that_holds_such_a_run_does_not_blame_its_agent(world):
    persister_stopped = asyncio.Event()

    @world.sp.agent("waiter", attempts=1)
    async def waiter(run, _):
        await persister_stopped.wait()
        await world.sp._connected().backend.log.append(Topic.CHECKPOINTS, KEY, sealed(None, {}, kind="nudge"))
        await run.wait_for("go")

    await world.sp.start("waiter", "case")
    await world.settle()
    await world.stop("persister")
    persister_stopped.set()
    await world.settle()
    assert read_record(messages(world, Topic.CHECKPOINTS)[-1]).header.event == "run_interrupted"


async def test_a_row_with_something_new_is_refused_and_keeps_no_other_run_from_a_worker(sp, settings):
    async def stored():
        return await count_rows(settings, "runs") == 2

    for run_id in ("newer", "ours"):
        await sp.start("agent", run_id)
    async with consumers(settings, "persister"):
        await until(stored)
    ((head,),) = await sql(settings, "SELECT head FROM runs WHERE id = 'newer'")
    newer = orjson.dumps(orjson.loads(head) | {"ended": "paused"})
    await sql(settings, "UPDATE runs SET head = $1 WHERE id = 'newer'", newer)

    backend = sp._connected().backend
    assert [each.ref.id for each in await backend.store.runnable(["agent"], backend.now(), None, 1)] == ["ours"]
    with pytest.raises(BadRecord, match="Upgrade safepoint"):
        await sp.status("newer")
