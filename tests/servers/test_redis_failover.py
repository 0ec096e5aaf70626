"""A primary with a replica, behind one address or behind Sentinels."""

import asyncio

import pytest

from safepoint.adapters.redis.topology import Mode
from safepoint.core.errors import ConfigError, LeaseLost, RunBusy, Unavailable
from safepoint.core.ports import Grant, LeaseState
from safepoint.local import temporary_stack
from safepoint.tools.doctor.examine import examine
from tests.support.pipeline import client
from tests.support.redis import (
    MovableAddress,
    eventually,
    hears_hints,
    hot_tiers,
    key_name,
    lease_on,
    leave_hot_copy,
    new_tls,
    stage,
)
from tests.support.redis_groups import ReplicatedRedis
from tests.support.waiting import until


@pytest.fixture
def pair():
    with temporary_stack(start=False) as scratch, ReplicatedRedis(scratch) as group:
        yield group


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """With TLS and a password on every server."""
    tls = new_tls(tmp_path_factory.mktemp("tls"))
    with temporary_stack(start=False) as scratch, ReplicatedRedis(scratch, sentinels=3, tls=tls) as group:
        yield group


async def redis_findings(settings, url):
    findings = await examine(settings.model_copy(update={"redis_url": url}))
    return [f"{each.level} {each.message}" for each in findings if each.check == "redis"]


async def is_renewed(server, hot, run):
    """Return once the run's lease has been renewed on this server."""
    assert server.command("PEXPIRE", key_name(hot, run, "lease"), 25_000)
    await until(lambda: server.command("PTTL", key_name(hot, run, "lease")) > 25_000)


async def split(pair):
    """Promote the replica, and leave the old primary answering. Return both."""
    old = pair.primary
    (new,) = pair.replicas_of(old)
    await until(lambda: new.replication()["master_repl_offset"] == old.replication()["master_repl_offset"])
    new.command("REPLICAOF", "NO", "ONE")
    await until(lambda: old.replication()["connected_slaves"] == 0)
    return old, new


async def test_commands_renewals_and_hints_follow_the_address_to_the_new_primary(pair):
    async with MovableAddress(pair.primary) as address, hot_tiers(address.url, 3) as (hot, speaker, listener):
        lease, reports, heard = lease_on("live"), [], []
        lease.on_change = reports.append
        await hot.acquire(lease)
        listener.listen(heard.append)
        await hears_hints(speaker, heard)

        old, new = await split(pair)
        old.command("REPLICAOF", "127.0.0.1", old.bus_port)  # Nothing listens there, so no hint reaches it.
        with pytest.raises(Unavailable, match=r"is a replica, so it is read-only") as refusal:
            await hot.check(lease)
        assert "dev up" not in str(refusal.value)
        address.target = new

        assert await hot.acquire(lease_on("new")) == Grant(None)
        await until(lambda: LeaseState.GONE in reports)
        await until(lambda: new.command("PUBSUB", "NUMSUB", hot._commands.channel)[1] == 1)
        await hears_hints(speaker, heard)


@pytest.mark.slow
async def test_connections_that_died_in_silence_are_replaced(pair):
    async with MovableAddress(pair.primary) as address, hot_tiers(address.url) as (hot, listener):
        lease, heard = lease_on("live"), []
        await hot.acquire(lease)
        listener.listen(heard.append)
        await asyncio.gather(is_renewed(pair.primary, hot, "live"), hears_hints(hot, heard))
        address.silence()
        await asyncio.gather(is_renewed(pair.primary, hot, "live"), hears_hints(hot, heard))


async def test_a_live_run_stays_with_its_owner_through_a_failover(pair, settings):
    async with MovableAddress(pair.primary) as address:
        options = {"redis_url": address.url, "lease_seconds": 30, "timeout_seconds": 20}
        async with client(settings, **options) as sp, client(settings, **options) as other, sp.run("live") as run:
            await run.checkpoint("account_verified")
            address.target = await asyncio.to_thread(pair.fail_over)
            with pytest.raises(RunBusy):
                await other.run("live", wait=0).__aenter__()
            await run.checkpoint("step_completed")
            writer = run._opened._writer
            assert await writer.backend.hot.check(writer._lease) is LeaseState.OWNED


async def test_two_primaries_that_both_answer_never_confirm_two_writers(pair, settings):
    options = {"lease_seconds": 30, "timeout_seconds": 20}
    async with client(settings, redis_url=pair.url, **options) as first:
        opening = first.run("case")
        stale = await opening.__aenter__()
        _, new = await split(pair)
        new.command("FLUSHALL")  # As when the lease has run out there.
        url = f"redis://:{new.password}@127.0.0.1:{new.port}"
        assert "warning It has lost touch with a replica" in (await redis_findings(settings, url))[1]
        async with client(settings, redis_url=url, **options) as second, second.run("case") as run:
            await run.checkpoint("account_verified")
            with pytest.raises(LeaseLost):
                await stale.checkpoint("step_completed")


async def test_neither_of_two_primaries_serves_what_the_other_may_have_outdated(pair):
    async with hot_tiers(pair.url, 1, namespace="both") as (behind,):
        await leave_hot_copy(behind, "run", b"old")
        await stage(behind, "customer")
        assert await behind.contexts.staged("customer") == b"context"
        _, new = await split(pair)
        async with hot_tiers(f"redis://:{new.password}@127.0.0.1:{new.port}", 1, namespace="both") as (ahead,):
            for hot in (behind, ahead):
                assert await hot.contexts.staged("customer") is None
                assert await hot.acquire(lease := lease_on("run")) == Grant(None)
                assert await hot.check(lease) is LeaseState.WATCHED


async def test_a_replaced_primary_that_is_never_demoted_is_left_for_the_one_at_the_address(pair):
    async with MovableAddress(pair.primary) as address, hot_tiers(address.url, 1) as (hot,):
        await hot.acquire(lease_on("before"))
        await is_renewed(pair.primary, hot, "before")
        _, address.target = await split(pair)
        for link in hot._wire._links.values():
            link._opened_at -= 60

        assert await eventually(lambda: hot.acquire(lease_on("after")))
        await is_renewed(address.target, hot, "after")


async def test_an_invalidation_that_the_replica_missed_does_not_bring_the_context_back(pair):
    async with MovableAddress(pair.primary) as address, hot_tiers(address.url) as (before, after):
        await stage(before, "customer")
        (early,) = await before.contexts.tickets(["customer"])
        old, address.target = await split(pair)
        old.command("DEL", key_name(before, "customer", "guard"), key_name(before, "customer", "context"))
        old.command("REPLICAOF", "127.0.0.1", address.target.port)
        await asyncio.to_thread(pair.wait_until_settled)

        assert address.target.command("EXISTS", key_name(after, "customer", "context"))
        assert await after.contexts.staged("customer") is None
        assert await after.contexts.stage([(early, b"late")], 60) == 0
        await after.contexts.tickets(["customer"])
        assert await after.contexts.staged("customer") is None
        assert await stage(after, "customer", b"new") == 1
        assert await after.contexts.staged("customer") == b"new"


async def test_sentinels_lead_every_connection_to_the_new_primary(watched, settings):
    (found,) = await redis_findings(settings, watched.url)
    assert f"127.0.0.1:{watched.primary.port}, the primary that the Sentinels at" in found
    async with hot_tiers(watched.url) as (hot, other):
        lease, reports, heard = lease_on("live"), [], []
        lease.on_change = reports.append
        await hot.acquire(lease)
        other.listen(heard.append)
        await hears_hints(hot, heard)

        new = await asyncio.to_thread(watched.fail_over)
        await until(lambda: LeaseState.GONE in reports)
        assert await eventually(lambda: other.owned(["live"])) == [True]
        assert await other.acquire(lease_on("live")) is None
        assert await eventually(lambda: hot.acquire(lease_on("live")))
        assert new.command("EXISTS", key_name(hot, "live", "lease"))
        await hears_hints(hot, heard)


async def test_a_replaced_primary_grants_nothing_once_the_sentinels_name_another(watched, monkeypatch):
    monkeypatch.setattr("safepoint.adapters.redis.topology._SENTINEL_POLL_SECONDS", 3600)
    async with hot_tiers(watched.url, 1) as (hot,):
        await hot.probe()
        assert hot._topology.mode is Mode.SENTINEL
        new = await asyncio.to_thread(watched.fail_over, demote=False)
        assert await hot.acquire(lease_on("run"))
        assert new.command("EXISTS", key_name(hot, "run", "lease"))
        await asyncio.to_thread(watched.demote_others)


@pytest.mark.slow
async def test_a_killed_primary_and_a_killed_sentinel_heal_with_no_restart(watched):
    async with hot_tiers(watched.url) as (hot, other):
        other.listen((heard := []).append)
        await hears_hints(hot, heard)
        killed = [watched.primary, watched.sentinels[0]]
        for node in killed:
            node.kill()
        assert await eventually(lambda: hot.acquire(lease_on("run")), 90)
        await hears_hints(hot, heard)
        for node in killed:
            await asyncio.to_thread(node.start)
        await asyncio.to_thread(watched.wait_until_settled)


async def test_a_wrong_url_for_sentinels_is_explained(watched):
    url, primary = watched.url, watched.primary
    hosts = url.partition("@")[2].partition("/")[0]
    cases = [
        (url.replace("/safepoint?", "/other?"), Unavailable, "knows no primary called 'other'"),
        (f"{url}&sentinel_password=wrong", Unavailable, "Sentinel at .* refused the user name or password"),
        (url.replace(hosts, f"127.0.0.1:{primary.port}"), Unavailable, "is no Sentinel"),
        (url.replace(hosts, f"127.0.0.1:{primary.bus_port}"), Unavailable, "Sentinel at .* did not answer"),
        (url.replace("+sentinel", "").replace("/safepoint?", "?"), ConfigError, r"is a Sentinel.*redis\+sentinel://"),
    ]
    for wrong, error, message in cases:
        async with hot_tiers(wrong, 1) as (hot,):
            with pytest.raises(error, match=message) as caught:
                await hot.probe()
            assert primary.password not in str(caught.value)
