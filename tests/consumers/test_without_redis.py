"""The persister stores on while Redis is away, and tells it what it missed."""

import asyncio

import pytest

from safepoint.adapters.memory.hot import MemoryHotTier
from safepoint.core.customers.profiles import customer_key
from safepoint.core.errors import Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic


@pytest.mark.parametrize("restarts", [False, True], ids=["same persister", "next persister"])
@pytest.mark.parametrize("fault", ["refuses", "hangs"])
async def test_a_late_run_is_erased_without_redis_which_then_keeps_nothing_of_it(world, monkeypatch, fault, restarts):
    sp, backend, back = world.sp, world.sp._connected().backend, asyncio.Event()
    customer, watched, watch = customer_key("default", "c-42"), [], MemoryHotTier.watch
    invalidate = type(backend.hot.contexts).invalidate

    def away(call):
        async def faulty(self, argument):
            if not back.is_set() and fault == "refuses":
                raise Unavailable("Redis is read-only.")
            await back.wait()
            watched.append(argument)
            await call(self, argument)

        return faulty

    async with sp.run("call") as call:
        await call.checkpoint("step_completed")
        await sp.erase(customer="c-42")
        await world.stop("persister")
        await call.identify("c-42")
    async with sp.run("other", tenant="b") as other:
        await other.checkpoint("step_completed")
    await world.advance(200)  # Redis no longer refuses to stage this customer.
    (ticket,) = await backend.hot.contexts.tickets([customer])
    assert await backend.hot.contexts.stage([(ticket, b"with the call's session")], 600) == 1
    monkeypatch.setattr(MemoryHotTier, "watch", away(watch))
    monkeypatch.setattr(type(backend.hot.contexts), "invalidate", away(invalidate))

    await world.start("persister")
    await world.advance(1)
    key, stored = RunRef("default", "call").key, await backend.store.offsets()
    assert (await backend.store.heads([key]))[1][key].removed == "erased"
    assert all(
        stored[Topic.CHECKPOINTS, each] == end for each, end in (await backend.log.ends(Topic.CHECKPOINTS)).items()
    )
    assert await backend.hot.contexts.staged(customer)

    if restarts:
        await world.crash("persister")
    back.set()
    await world.advance(1)
    assert key in watched
    assert await backend.hot.contexts.staged(customer) is None
