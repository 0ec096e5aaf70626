import asyncio
import contextlib

import pytest

from safepoint import ConfigError, EffectInDoubt, OnHold, RunErased, Unavailable
from safepoint.core.ports import Topic
from safepoint.sdk.removal import calls, retention
from tests.privacy.common import CARD, EVIDENCE, time_out
from tests.retention.common import DAY, fail, finish


async def ids(sp, **where):
    return {run.id for run in await sp.runs(**where)}


async def test_each_tenant_and_outcome_has_its_period(world, operator):
    sp = world.sp
    for tenant in ("default", "acme"):
        await finish(sp, "done", tenant=tenant)
        await fail(sp, "failed", tenant=tenant)
        async with sp.run("canceled", tenant=tenant):
            pass
        await sp.cancel("canceled", tenant=tenant)
    acme = {"purge_after_days": "never", "canceled": {"purge_after_days": 1}}
    job = await operator(purge_after_days=30, failed={"purge_after_days": 7}, tenants={"acme": acme})

    assert (await job.apply_retention()).counts == []
    await world.advance(8 * DAY)
    planned = await job.apply_retention(dry_run=True)
    assert len(await ids(sp)) == 3
    assert (await job.apply_retention()).counts == planned.counts
    assert (await ids(sp), await ids(sp, tenant="acme")) == ({"done", "canceled"}, {"done", "failed"})
    await world.advance(23 * DAY)
    assert (await job.apply_retention()).purged == 2
    assert (await ids(sp), await ids(sp, tenant="acme")) == (set(), {"done", "failed"})


async def test_nothing_is_purged_while_the_policy_names_a_tenant_that_never_had_a_run(world, operator):
    for tenant in ("acme_bank", "zenith"):
        await finish(world.sp, "done", tenant=tenant)
    job = await operator(purge_after_days=0, tenants={"acme-bank": {"purge_after_days": 2555}})
    for dry_run in (True, False):
        with pytest.raises(ConfigError, match=r"'acme-bank'.* nearest tenant that has runs is 'acme_bank'"):
            await job.apply_retention(dry_run=dry_run)
    assert await ids(world.sp, tenant="acme_bank") == await ids(world.sp, tenant="zenith") == {"done"}


async def test_a_tenant_whose_runs_were_all_purged_does_not_stop_the_pass(world, operator):
    await finish(world.sp, "done", tenant="acme")
    job = await operator(purge_after_days=0, tenants={"acme": {"purge_after_days": 0}})
    await job.apply_retention()
    await finish(world.sp, "done")
    done = await job.apply_retention()
    assert (done.purged, done.unseen_tenants) == (1, ["acme"])


async def test_a_purged_id_never_starts_again_and_leaves_the_context(world, operator):
    sp, tables = world.sp, world._servers.postgres.tables
    await finish(sp, "done")
    await sp.contacts.send("call", customer="mira")
    assert (await sp.contacts.context("call", wait=5)).profile == {"last_resolution": "replaced in done"}
    past = [
        each for (topic, _), some in world._servers.kafka.messages.items() for each in some if topic == "checkpoints"
    ]
    await (await operator(purge_after_days=0)).apply_retention()

    for message in past:
        await sp._connected().backend.log.append(Topic.CHECKPOINTS, message.key, message.value)
    await sp.delete("done")
    await world.settle()
    assert CARD not in repr(tables)
    for call in (sp.state, sp.result, lambda run: sp.start("a", run), lambda run: finish(sp, run)):
        with pytest.raises(RunErased, match="was purged"):
            await call("done")
    async with sp.run(customer="mira") as run:
        context = await run.context()
    assert (context.profile, context.recent) == (None, [])


async def test_what_is_parked_held_or_waiting_for_a_person_stays(world, operator):
    sp = world.sp

    @sp.agent("waiter")
    async def waiter(run, _):
        await run.wait_for("upload")

    await sp.start("waiter", "parked")
    async with sp.run("in-doubt") as run:
        with contextlib.suppress(EffectInDoubt):
            await run.effect("freeze", time_out, CARD)
        await run.fail("gave up")
    async with sp.run("in-review") as run:
        await run.claim("card", CARD, confidence=0.1, evidence=EVIDENCE, wait=30)
        await run.finish()
    await finish(sp, "held-run")
    await finish(sp, "held-customer", customer="noor")
    await sp.place_hold(run="held-run")
    await sp.place_hold(customer="noor")
    await world.advance(400 * DAY)

    job = await operator(purge_after_days=1)
    done = await job.apply_retention()
    assert [(each.status, each.purged, each.on_hold, each.waiting) for each in done.counts] == [
        ("completed", 0, 2, 1),
        ("failed", 0, 0, 1),
        ("input-required", 0, 0, 1),
    ]
    await sp.lift_hold(run="held-run")
    await sp.lift_hold(customer="noor")
    await sp.settle("in-doubt", "freeze", "not_applied")
    await job.apply_retention()
    assert await ids(sp) == {"parked", "in-review"}


async def test_a_fork_that_does_not_name_its_customer_stays_within_reach(world, operator):
    sp = world.sp
    async with sp.run("call") as run:
        await run.checkpoint("intent_confirmed")
        await sp.fork("call", new_id="early")
        await run.identify("mira")
        await run.finish()
    await finish(sp, "done")
    await sp.fork("done", new_id="named")
    job = await operator(purge_after_days=0, open={"purge_after_days": "never"})
    await job.apply_retention()
    assert await ids(sp) == {"call", "early", "named"}

    await sp.cancel("early")
    await sp.place_hold(customer="mira")
    assert (await job.apply_retention()).purged == 0
    await sp.lift_hold(customer="mira")
    await job.apply_retention()
    await job.apply_retention()
    assert await ids(sp) == {"named"}


@pytest.mark.parametrize("meanwhile", ["retried", "ended again", "held"])
async def test_a_run_that_changes_during_the_pass_is_not_purged(world, operator, meanwhile):
    sp, job = world.sp, await operator(purge_after_days=1)
    await fail(sp, "case")
    await world.advance(2 * DAY)
    log = job._connected().backend.log

    async def append_late(*arguments, append_all=log.append_all):
        await (sp.place_hold(run="case") if meanwhile == "held" else sp.retry("case"))
        if meanwhile == "ended again":
            await finish(sp, "case")
        await append_all(*arguments)

    log.append_all = append_late
    assert (await job.apply_retention()).purged == 0
    assert await ids(sp) == {"case"}


async def test_two_passes_at_once_share_the_work_in_bounded_batches(world, operator, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_RUNS", 3)
    for number in range(10):
        await finish(world.sp, f"run-{number}")
    await world.sp.place_hold(run="run-0")
    jobs, sizes = [await operator(purge_after_days=0) for _ in range(2)], []
    for log in (job._connected().backend.log for job in jobs):
        log.append_all = lambda topic, batch, send=log.append_all: sizes.append(len(batch)) or send(topic, batch)
    reports = await asyncio.gather(*(job.apply_retention() for job in jobs))
    assert (sum(each.purged for each in reports), max(sizes), await ids(world.sp)) == (9, 3, {"run-0"})


@pytest.mark.parametrize("removal", ["purge", "erase", "delete"])
async def test_nothing_is_removed_after_a_customers_hold_has_returned(world, operator, removal):
    sp, job = world.sp, await operator(purge_after_days=0)
    await finish(sp, "case")
    log, method = job._connected().backend.log, "append_all" if removal == "purge" else "append"
    send, holds = getattr(log, method), []

    async def hold():
        await sp.place_hold(customer="mira")
        return await ids(sp)

    async def send_late(topic, *arguments):
        if topic is Topic.CHECKPOINTS:
            holds.append(asyncio.create_task(hold()))
            await world.advance(1)
        return await send(topic, *arguments)

    setattr(log, method, send_late)
    with contextlib.suppress(OnHold):
        await {"purge": job.apply_retention, "erase": lambda: job.erase("mira"), "delete": lambda: job.delete("case")}[
            removal
        ]()
    await world.settle()
    assert await holds[0] == await ids(sp) == set()


async def test_a_hold_says_so_if_an_earlier_removal_does_not_end(world, monkeypatch):
    monkeypatch.setattr(calls, "_CATCH_UP_SECONDS", 1)
    await finish(world.sp, "case")
    async with world.sp._connected().backend.store.removing("default"):
        with pytest.raises(Unavailable, match="The hold is stored, but"):
            await world.sp.place_hold(customer="mira")
    with pytest.raises(OnHold):
        await world.sp.delete("case")
