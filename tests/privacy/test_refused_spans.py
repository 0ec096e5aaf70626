"""The tracer's dead letters are copies of records that the persister has accepted."""

import contextlib
from unittest import mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess

from safepoint import Safepoint
from safepoint.common.dead_letters import read_dead_letters, retry_dead_letter, waiting_dead_letters
from safepoint.core.ports import Topic
from safepoint.testing import World
from tests.privacy.common import CARD, key


@contextlib.asynccontextmanager
async def spans_dropped(world):
    await world.settle()
    with mock.patch.object(world._collector, "export", return_value=ExportTracePartialSuccess(rejected_spans=1000)):
        yield
        await world.settle()


async def retry_all(world):
    backend = world.sp._connected().backend
    letters = await waiting_dead_letters(backend)
    for letter in letters:
        await retry_dead_letter(backend, letter)
    await world.settle()
    return [letter.consumer for letter in letters]


async def test_a_retry_makes_the_span_and_lifts_no_hold_again(world):
    async with world.sp.run("case") as run:
        await run.finish()
    async with spans_dropped(world):
        await world.sp.lift_hold(run="case")
    await world.sp.place_hold(run="case")
    assert await retry_all(world) == ["tracer"]
    assert (await world.sp.show("case")).on_hold
    assert [span.name for span in await world.spans()].count("hold_lifted") == 1
    assert await retry_all(world) == []


async def test_a_retry_for_the_tracer_does_not_stand_for_a_persister_that_lags(world):
    await world.stop("persister")
    await world.sp._connected().backend.log.append(Topic.CHECKPOINTS, b"\xff", b"broken")
    await world.settle()
    await world.stop("tracer")
    assert await retry_all(world) == ["tracer"]
    await world.start("persister")
    assert await retry_all(world) == ["persister"]


@pytest.mark.parametrize("keys", [None, key("a")], ids=["plain", "encrypted"])
async def test_what_a_lagging_tracer_refuses_after_an_erasure_cannot_be_retried(keys):
    async with World(Safepoint(encryption_keys=keys)) as world:
        await world.stop("tracer")
        for customer in ("mira", "noor"):
            async with world.sp.run(customer, customer=customer) as run:
                run.state["card"] = CARD
        await world.sp.erase("mira")
        async with spans_dropped(world):
            await world.start("tracer")
        backend = world.sp._connected().backend
        mira, noor = (world.sp._ref(each, None).key.encode() for each in ("mira", "noor"))
        assert {each.decrypted(backend.keys).key for each in await read_dead_letters(backend)} == {mira, noor}
        assert {each.decrypted(backend.keys).key for each in await waiting_dead_letters(backend)} == {noor}
