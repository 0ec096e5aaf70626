import itertools
from datetime import datetime, timedelta

import pytest
from prometheus_client import REGISTRY

from safepoint import Context, InvalidArgument, Unavailable
from safepoint.adapters.memory.contexts import MemoryContexts

NOBODY = (None, None, ["profile", "recent", "session"])
UNHEARD_OF = (None, None, ["customer", *NOBODY[2]])


async def who(world, contact="call", **options):
    context = await world.sp.contacts.context(contact, **options)
    return context.customer, context.profile, context.missing


async def test_an_address_gives_only_a_hint_and_the_content_comes_after_verification(world, ring, verified):
    calls = []

    @world.sp.profiles.loader("crm")
    async def crm(customer):
        calls.append(customer)
        return {"balance": 5}

    async with world.sp.run("done", customer="mira") as run:
        await run.finish(summary="Sent a card")
    async with world.sp.run("open", customer="mira") as run:
        await run.checkpoint("account_verified")
    await world.settle()
    await ring()
    hint = Context(customer="mira", verified=False, staged=True, missing=[*NOBODY[2], "crm"])
    assert await world.sp.contacts.context("call") == hint

    await world.advance(540)  # A queue, and a code that is slow to arrive.
    context = await verified()
    assert (context.verified, context.staged, context.missing, calls) == (True, True, [], ["mira"])
    assert (context.profile["balance"], context.recent[0].id, context.session.id) == (5, "done", "open")

    await world.settle()
    assert await world.sp.contacts.context("call") == hint.model_copy(update={"staged": False})
    await world.advance(3600)
    assert (await who(world))[0] is None


async def test_a_contact_that_names_its_customer_gives_the_content_and_never_an_identity(world, ring):
    await ring(customer="mira")
    context = await world.sp.contacts.context("call")
    assert (context.verified, context.profile, context.staged) == (True, {"account_status": "active"}, True)
    assert await who(world, tenant="other") == UNHEARD_OF
    async with world.sp.run("call") as run:
        assert (run.customer, await run.context()) == (None, Context(missing=NOBODY[2]))

    await world.advance(121)
    assert await world.sp.contacts.context("call") == context.model_copy(update={"staged": False})


async def test_an_agent_may_wait_for_the_hydrator(world):
    await world.sp.contacts.send("call", customer="mira")
    assert (await who(world, wait=30))[0] == "mira"
    assert await who(world, "never sent", wait=0.03) == UNHEARD_OF


@pytest.mark.parametrize("write", ["link", "stage"])
async def test_a_contact_is_tried_again_if_either_of_its_writes_fails(world, ring, monkeypatch, write):
    real, failures = getattr(MemoryContexts, write), [Unavailable("Redis is away.")]

    async def fails_once(*arguments):
        if failures:
            raise failures.pop()
        return await real(*arguments)

    await world.stop("hydrator")
    await ring()
    monkeypatch.setattr(MemoryContexts, write, fails_once)
    await world.start("hydrator")
    assert not failures
    await world.advance(2)
    context = await world.sp.contacts.context("call")
    assert (context.customer, context.staged) == ("mira", True)


async def test_withheld_unknown_shared_and_other_tenants_addresses_stage_nobody(world, ring):
    await world.sp.profiles.put("mother", addresses=["020 7946 0001", "anonymous"])
    await world.sp.profiles.put("son", addresses=["+442079460001"])
    for number, address in enumerate([None, "", "Anonymous", "+442079460001", "+442079460002"]):
        await ring(str(number), address)
        assert await who(world, str(number)) == NOBODY
    await ring(tenant="other")
    assert await who(world, tenant="other") == NOBODY
    assert not world._servers.redis.context_tables.staged.items


async def test_a_contacts_events_may_repeat_and_come_in_any_order(world, ring):
    await world.sp.profiles.put("sam", addresses=["sam@x.example"])
    mira, sam, named = {}, {"address": "sam@x.example"}, {"customer": "named"}
    cases = [([mira, mira, {"address": None}], "mira"), ([mira, sam], None), ([mira, sam, named], "named")]
    ids = map(str, itertools.count())
    for events, customer in cases:
        for order in itertools.permutations(events):
            contact = next(ids)
            for event in order:
                await ring(contact, **event)
            assert (await who(world, contact))[0] == customer


async def test_old_contacts_are_skipped_by_the_senders_time_or_the_brokers(world, ring):
    await ring("late retry", at=world.now - timedelta(seconds=121))
    await world.stop("hydrator")
    await ring("backlog", at=world.now + timedelta(days=1))
    await world.advance(121)
    await ring("ringing", at=world.now - timedelta(seconds=100))
    await world.start("hydrator")
    assert [(await who(world, each))[0] for each in ("late retry", "backlog", "ringing")] == [None, None, "mira"]


async def test_hits_misses_and_wasted_stagings_are_counted(world, ring):
    series = [("context_reads", "hit"), ("context_reads", "miss")]
    series += [("stagings", "made"), ("stagings", "wasted"), ("stagings", "skipped")]

    def counts():
        return [REGISTRY.get_sample_value(f"safepoint_{name}_total", {"result": each}) or 0 for name, each in series]

    before = counts()
    await ring(customer="mira")
    await ring("hung up", customer="sam")
    await ring("withheld", None)
    for _ in range(3):
        await who(world)
    await world.advance(121)
    await who(world)
    await world.advance(2)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 1, 2, 1, 1]


async def test_bad_arguments_are_refused(world):
    for addresses in ("+447700900123", [7700900123], None, map(str, range(1001))):
        with pytest.raises(InvalidArgument, match="address"):
            await world.sp.profiles.put("mira", addresses=addresses)
    with pytest.raises(InvalidArgument, match="time zone"):
        await world.sp.contacts.send("call", at=datetime.now().replace(tzinfo=None))


async def test_a_profile_given_as_a_dict_may_have_fields_of_any_name(world):
    row = {"tenant": "Bob Smith", "address": "1 High Street", "addresses": 2}
    await world.sp.profiles.put("mira", row, tier="gold")
    async with world.sp.run(customer="mira") as run:
        assert (await run.context()).profile == row | {"tier": "gold"}
    with pytest.raises(InvalidArgument, match="use `addresses="):
        await world.sp.profiles.put("mira", address="+447700900123")
    with pytest.raises(InvalidArgument, match="by position"):
        await world.sp.profiles.put("mira", profile=row)
    with pytest.raises(InvalidArgument, match="must be a dict"):
        await world.sp.profiles.put("mira", ["+447700900123"])
