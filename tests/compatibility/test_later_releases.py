"""What this release does with data from a later one, as in a rolling upgrade or after a roll-back."""

import orjson
import pytest

from safepoint import BadRecord
from safepoint.core.names import RunRef, hash_of
from safepoint.core.ports import Topic
from safepoint.core.records import CONTENT_PREFIX
from tests.support.pipeline import consumers
from tests.support.stores import count_rows, sql
from tests.support.waiting import until
from tests.workers.hosting import events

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


async def test_a_worker_that_holds_such_a_run_does_not_blame_its_agent(world):
    @world.sp.agent("waiter", attempts=1)
    async def waiter(run, _):
        await world.sp._connected().backend.log.append(Topic.CHECKPOINTS, KEY, sealed(None, {}, kind="nudge"))
        await run.wait_for("go")

    await world.sp.start("waiter", "case")
    await world.settle()
    assert (await events(world.sp, "case"))[-1] == "run_interrupted"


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
