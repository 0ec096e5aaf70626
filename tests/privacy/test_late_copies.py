"""A late copy of a hold, an erasure or a profile changes nothing, however the persister batches the log."""

from dataclasses import replace

import orjson
import pytest

from safepoint import OnHold, RunErased, Unavailable
from safepoint.adapters.memory.servers import MemoryServers
from safepoint.common.dead_letters import retry_dead_letter
from safepoint.core.customers.profiles import customer_key, seal_profile
from safepoint.core.log.dead_letters import dead_letter
from safepoint.core.ports import Topic
from safepoint.pipeline.persister.handler import Persister
from safepoint.testing.process import Process
from tests.privacy.common import messages, replay

KEY = customer_key("default", "mira")
TARGETS = [({"customer": "mira"}, Topic.PROFILES), ({"run": "case"}, Topic.CHECKPOINTS)]


@pytest.fixture
async def sp(world):
    async with world.sp.run("case", customer="mira"):
        pass
    yield world.sp
    # The whole topic, folded in one batch, must give what the persister stored bit by bit.
    await world.settle()
    fresh = MemoryServers(world._clock)
    await Persister(fresh.backend(Process())).handle(messages(world, Topic.PROFILES))
    live, rebuilt = world._servers.postgres.tables, fresh.postgres.tables
    assert (rebuilt.marks, rebuilt.profiles) == (live.marks, live.profiles)


async def tier(sp):
    async with sp.run(customer="mira") as run:
        return (await run.context()).profile["tier"]


@pytest.mark.parametrize(("target", "topic"), TARGETS, ids=["customer", "run"])
async def test_a_late_copy_neither_lifts_a_hold_nor_places_one(world, sp, target, topic):
    for change in (sp.place_hold, sp.lift_hold, sp.place_hold):
        await change(**target)
    placed, lifted, _ = messages(world, topic)[-3:]
    await replay(world, topic, [lifted])
    with pytest.raises(OnHold):
        await sp.delete("case")
    await sp.lift_hold(**target)
    await replay(world, topic, [placed])
    assert (await sp.erase("mira")).runs == 1


@pytest.mark.parametrize(("target", "topic"), TARGETS, ids=["customer", "run"])
async def test_a_lift_that_timed_out_does_not_lift_a_later_hold(world, sp, target, topic):
    log, in_flight = sp._connected().backend.log, []

    async def time_out(*arguments, append=log.append):
        log.append = append
        in_flight.extend(arguments)
        raise Unavailable("Kafka did not answer.")

    log.append = time_out
    with pytest.raises(Unavailable):
        await sp.lift_hold(**target)
    await sp.place_hold(**target)
    await log.append(*in_flight)
    with pytest.raises(OnHold):
        await sp.delete("case")


async def test_a_late_copy_of_an_erasure_leaves_the_profile_of_a_customer_who_returned(world, sp):
    await sp.erase("mira")
    mark = messages(world, Topic.PROFILES)[-1]
    await world.advance(1)
    await sp.profiles.put("mira", tier="gold")
    await replay(world, Topic.PROFILES, [mark])
    without_order = orjson.dumps(orjson.loads(mark.value) | {"seen": None})
    await replay(world, Topic.PROFILES, [replace(mark, value=without_order)])
    assert await tier(sp) == "gold"


@pytest.mark.parametrize("later_versions", [1, 40])
async def test_a_late_copy_of_a_profile_does_not_replace_a_later_one(world, sp, later_versions):
    for number in range(1 + later_versions):
        await sp.profiles.put("mira", tier=number)
    await replay(world, Topic.PROFILES, messages(world, Topic.PROFILES)[:1])
    assert await tier(sp) == later_versions


async def test_a_new_profile_counts_though_its_senders_clock_is_behind(world, sp):
    backend = sp._connected().backend
    await sp.profiles.put("mira", tier="silver")
    behind = seal_profile(backend.keys, "default", "mira", backend.now() - 3_600_000_000, [], {"tier": "gold"})
    await backend.log.append(Topic.PROFILES, KEY.encode(), behind)
    await world.settle()
    assert await tier(sp) == "gold"


async def test_a_retried_dead_letter_does_not_replace_a_later_profile(world, sp):
    backend = sp._connected().backend
    old = seal_profile(backend.keys, "default", "mira", backend.now() - 1, [], {"tier": "silver"})
    await sp.profiles.put("mira", tier="gold")
    refused = replace(messages(world, Topic.PROFILES)[-1], value=old)
    await retry_dead_letter(backend, dead_letter(refused, "persister", "unknown_version", backend.now()))
    await world.settle()
    assert await tier(sp) == "gold"


async def test_a_late_copy_of_a_freeing_does_not_lift_a_later_tombstone(world, sp):
    await sp.delete("case")
    await sp.delete("case", free_id=True)
    freeing = messages(world, Topic.CHECKPOINTS)[-1]
    async with sp.run("case"):
        pass
    await sp.delete("case")
    await replay(world, Topic.CHECKPOINTS, [freeing])
    with pytest.raises(RunErased):
        await sp.status("case")
