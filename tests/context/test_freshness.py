"""Context from before a change is never served after it, whoever is late."""

import asyncio

import pytest

from tests.support.waiting import until


async def context_of(world):
    async with world.sp.run(customer="mira") as run:
        return await run.context()


async def close_account(world):
    await world.sp.profiles.put("mira", account_status="closed")


async def finish_case(world):
    async with world.sp.run("case") as run:
        await run.finish(summary="Sent a card")


async def cancel_case(world):
    await world.sp.cancel("case")


# Each change, the parts that it outdates, and how to tell that a context has it.
CHANGES = {
    "profile": (close_account, ["profile"], lambda context: context.profile == {"account_status": "closed"}),
    "finish": (finish_case, ["recent", "session"], lambda context: context.profile.get("last_resolution")),
    "cancel": (cancel_case, ["recent", "session"], lambda context: context.session is None),
}
each_change = pytest.mark.parametrize(("change", "parts", "shows"), CHANGES.values(), ids=CHANGES)


@pytest.fixture(autouse=True)
async def open_case(world):
    async with world.sp.run("case", customer="mira") as run:
        await run.checkpoint("account_verified")
    await world.settle()


async def hurried(world, work):
    """Let the waits for a stopped persister run out."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await world.advance(0.2)
    return task.result()


@each_change
async def test_a_change_drops_what_was_staged(world, ring, change, parts, shows):
    await ring(customer="mira")
    before = await world.sp.contacts.context("call")
    await change(world)
    after = await world.sp.contacts.context("call")
    assert (before.staged, after.staged, after.missing) == (True, False, [])
    assert shows(after) and not shows(before)


@each_change
async def test_a_staging_that_read_before_the_change_is_refused(world, ring, change, parts, shows):
    has_read, may_stage = asyncio.Event(), asyncio.Event()

    @world.sp.profiles.loader("crm", timeout=10)
    async def slow(customer):
        has_read.set()
        await may_stage.wait()

    await ring(customer="mira")
    assert has_read.is_set()
    await change(world)
    await world.settle()
    may_stage.set()
    await world.settle()
    context = await world.sp.contacts.context("call")
    assert shows(context) and not context.staged


@each_change
async def test_nothing_is_staged_or_shown_from_a_postgres_that_lacks_the_change(world, ring, change, parts, shows):
    await world.stop("persister")
    await hurried(world, change(world))
    await ring(customer="mira")
    await ring("another's", customer="sam")
    await world.advance(1)
    await world.advance(1)
    behind = await hurried(world, world.sp.contacts.context("call"))
    assert (behind.staged, behind.missing) == (False, parts)
    assert not any(getattr(behind, part) for part in parts)
    assert (await world.sp.contacts.context("another's")).staged

    await world.start("persister")
    await ring(customer="mira")
    context = await world.sp.contacts.context("call")
    assert shows(context) and context.staged


async def test_an_address_that_was_given_up_leads_nowhere_while_the_persister_lags(world, ring):
    await world.stop("persister")
    await hurried(world, close_account(world))
    await ring()
    await world.advance(1)
    assert (await world.sp.contacts.context("call")).customer is None


async def test_the_persister_reports_a_change_for_a_writer_that_could_not(world, ring, monkeypatch):
    async def died(changes):
        """Between Kafka's ack and Redis."""

    await ring()
    monkeypatch.setattr(world.sp._connected().backend.hot.contexts, "invalidate", died)
    await finish_case(world)
    await world.settle()
    assert (await context_of(world)).profile["last_resolution"] == "Sent a card"


async def test_redis_hears_of_a_change_that_it_was_cut_off_from(world, ring):
    await ring(customer="mira")
    other = await world.client()
    world._servers.redis.up = False  # With its data, unlike `world.stop`.
    await close_account(world)
    await world.settle()
    world._servers.redis.up = True
    assert (await world.sp.contacts.context("call")).profile == {"account_status": "closed"}

    async def dropped():
        return not (await other.contacts.context("call")).staged

    await until(dropped, timeout=20)


async def test_a_new_run_is_not_its_own_session_even_if_it_was_staged_so(world, ring):
    async with world.sp.run("new", customer="mira") as run:
        await run.checkpoint("account_verified")
        await world.settle()
        await ring(customer="mira")
        assert (await world.sp.contacts.context("call")).session.id == "new"
        context = await run.context()
    assert (context.staged, context.session.id) == (True, "case")
