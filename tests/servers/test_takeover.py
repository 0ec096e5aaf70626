"""Owners are real processes, whose leases outlast any test. So a run that is taken over was taken before they ended."""

import asyncio
import contextlib
import secrets
import signal
from pathlib import Path
from urllib.parse import quote

import pytest
import redis

from safepoint.adapters.redis import commands
from safepoint.core.ports import Grant, LeaseState
from safepoint.core.ports.hot import Loss
from safepoint.local import temporary_stack
from safepoint.sdk import due_runs
from safepoint.sdk.client import setup_of
from safepoint.settings import Settings
from tests.secure.rights import grant_redis
from tests.secure.servers import password_of
from tests.support.owner import RUNS
from tests.support.pipeline import client, consumers, process
from tests.support.redis import eventually, hot_tiers, key_name, lease_on
from tests.support.redis_groups import ClusteredRedis, ReplicatedRedis
from tests.support.waiting import until
from tests.workers.hosting import hosting

LEASE_SECONDS = 600
EARLY = Grant(None, is_early=True)


@contextlib.asynccontextmanager
async def owner(settings, what, lease_seconds=LEASE_SECONDS):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    options = {"env": {"SAFEPOINT_LEASE_SECONDS": str(lease_seconds)}, "cwd": Path(__file__).parents[2]}
    async with process(settings, "-m", "tests.support.owner", what, **pipes, **options) as child:
        try:
            while (line := await child.stdout.readline()) != b"owned\n":
                assert line, "The owner has ended."
            yield child
        finally:
            child.stdin.close()  # Which ends the child that it forked.


@contextlib.asynccontextmanager
async def contest(url, namespace="", **options):
    """Yield a process that owns `RUNS`, and a rival's hot tier."""
    settings = Settings(redis_url=url, namespace=namespace or f"test_{secrets.token_hex(6)}")
    async with (
        owner(settings, "leases", **options) as child,
        hot_tiers(url, 1, namespace=settings.namespace) as (hot,),
    ):
        yield child, hot


@pytest.fixture
def local():
    with temporary_stack(start=False) as scratch:
        scratch.redis.start()
        yield scratch.redis


@pytest.fixture
def server(local):
    with redis.Redis.from_url(local.url) as connection:
        yield connection


async def is_registered(command, hot):
    """Return once the owner is registered as connected, which may be after its first lease on a loaded machine."""
    await until(lambda: any(not each.endswith(b"-") for each in command("HVALS", key_name(hot, "owners", "owners"))))


async def stays_owned(hot):
    """Ask until the register has been read several times, as a death takes two readings."""
    key, readings = key_name(hot, "owners", "losses"), set()

    async def has_been_read():
        await hot._losses.dead_owners()
        assert await hot.acquire(lease_on(RUNS[0])) is None
        assert all(await hot.owned(RUNS))
        readings.add(await hot._wire.call(("HGET", key, "at")))
        return len(readings) > 4

    await eventually(has_been_read)


async def takes_every_run(hot):
    async def all_are_free():
        return not any(await hot.owned(RUNS))

    await eventually(all_are_free)
    assert [await hot.acquire(lease_on(key)) for key in RUNS] == [EARLY] * len(RUNS)


async def test_a_death_frees_the_leases_but_a_remote_agents_with_the_documented_rights(local, server):
    grant_redis(local.url)
    url, losses = f"redis://agent:{quote(password_of('agent'), safe='')}@127.0.0.1:{local.port}", []
    async with contest(url, "safepoint") as (child, hot):
        await is_registered(server.execute_command, hot)
        with hot.following_losses(losses.append):
            await stays_owned(hot)
            child.kill()
            await until(lambda: losses)
        await takes_every_run(hot)
        assert (losses, await hot.owned(["remote"])) == ([Loss.OWNER], [True])
        assert await hot.acquire(lease_on("remote")) is None
    assert not server.acl_log()
    assert all(server.pttl(key) != -1 for key in server.scan_iter())


async def test_a_freeze_or_a_reset_is_no_death(local, server, monkeypatch):
    async with contest(local.url) as (child, hot):
        await is_registered(server.execute_command, hot)
        (channel,) = server.pubsub_channels()
        child.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
        await stays_owned(hot)

        monkeypatch.setattr(commands, "ABSENCE_SECONDS", LEASE_SECONDS)  # However slow the machine, this is a blip.
        for kind in ("pubsub", "normal"):
            assert server.client_kill_filter(_type=kind)
        await stays_owned(hot)
        child.send_signal(signal.SIGCONT)
        await until(lambda: server.pubsub_numsub(channel)[0][1])
        monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
        await stays_owned(hot)

        await is_registered(server.execute_command, hot)
        child.kill()
        await takes_every_run(hot)


async def test_hosts_are_told_when_a_frozen_owners_leases_have_expired(local):
    async with contest(local.url, lease_seconds=1) as (child, hot):
        with hot.following_losses((losses := []).append):
            await hot._losses.dead_owners()
            child.send_signal(signal.SIGSTOP)
            await until(lambda: Loss.OWNER in losses)


async def test_a_restart_of_redis_is_no_death(local, server, monkeypatch):
    monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
    async with contest(local.url) as (child, hot):
        await is_registered(server.execute_command, hot)
        with hot.following_losses((losses := []).append):
            await hot._losses.dead_owners()
            child.send_signal(signal.SIGSTOP)  # So that it is slow to come back.
            server.save()
            await asyncio.to_thread(local.kill)
            await asyncio.to_thread(local.start)
            await stays_owned(hot)
        assert set(losses) == {Loss.LEASES}


async def test_a_client_that_closes_with_no_lease_is_no_loss(local, server):
    async with hot_tiers(local.url) as (leaving, hot):
        await leaving.acquire(lease := lease_on("run"))
        await is_registered(server.execute_command, hot)
        await leaving.release(lease)
        await leaving.close()
        await until(lambda: not server.exists(key_name(hot, "owners", "owners")))


async def test_without_the_rights_or_the_cached_scripts_leases_work_and_last(local, server, caplog, monkeypatch):
    monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
    server.execute_command("ACL SETUSER old on >secret ~* resetchannels +@all -evalsha -pubsub")
    for url in (local.url, f"redis://old:secret@127.0.0.1:{local.port}"):
        async with hot_tiers(url) as (mine, hot):
            leases = [lease_on(key) for key in RUNS]
            for lease in leases:
                assert await mine.acquire(lease) == Grant(None)
                assert await mine.check(lease) is LeaseState.OWNED
            server.script_flush()
            assert await mine.check(leases[0]) is LeaseState.OWNED
            await stays_owned(hot)
        assert server.info("commandstats")["cmdstat_evalsha"]["calls"] > len(RUNS)
    await until(lambda: "its runs wait for their leases" in caplog.text)


async def test_on_a_cluster_only_a_death_frees_the_leases_of_every_shard(monkeypatch):
    monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
    with temporary_stack(start=False) as scratch, ClusteredRedis(scratch, shards=3) as cluster:
        async with contest(cluster.url) as (child, hot):
            home = cluster.primary_of("owners")
            await until(lambda: all(each.command("PUBSUB", "CHANNELS") for each in cluster.primaries))
            await is_registered(home.command, hot)
            child.send_signal(signal.SIGSTOP)
            home.command("CLIENT", "KILL", "TYPE", "pubsub")
            await until(hot._losses.dead_owners)
            elsewhere = [key for key in RUNS if cluster.primary_of(key) is not home]
            assert elsewhere and all(await hot.owned(elsewhere))
            assert await hot.acquire(lease_on(elsewhere[0])) is None
            child.kill()
            await takes_every_run(hot)


@pytest.mark.slow
async def test_behind_sentinels_a_death_frees_the_leases_and_a_failover_does_not(monkeypatch):
    monkeypatch.setattr(commands, "ABSENCE_SECONDS", 0)
    with temporary_stack(start=False) as scratch, ReplicatedRedis(scratch, sentinels=3) as group:
        async with contest(group.url) as (child, hot):
            await is_registered(group.primary.command, hot)
            child.send_signal(signal.SIGSTOP)
            await asyncio.to_thread(group.fail_over)
            await stays_owned(hot)
        await asyncio.to_thread(group.wait_until_settled)
        async with contest(group.url) as (child, hot):
            await is_registered(group.primary.command, hot)
            child.kill()
            await takes_every_run(hot)


@pytest.fixture
async def kill(settings, monkeypatch):
    """Kills an owner, once hosts have nothing left to find it by but the news of its death."""
    monkeypatch.setattr(due_runs.DueRuns, "_check_some_running", lambda _: asyncio.sleep(0))

    async def kill(child, sp):
        setup = setup_of(sp)
        finder, hot = setup.hosting[asyncio.get_running_loop()].due_runs, setup.connected().backend.hot
        await until(lambda: not finder._hosts or (finder._rereading.done() and not finder._behind))
        with redis.Redis.from_url(settings.redis_url) as server:
            await is_registered(server.execute_command, hot)
        child.kill()

    return kill


async def test_a_waiting_opener_has_the_run_and_repeats_no_effect_that_was_still_on_its_way(sp, settings, kill):
    looks = []

    async def look_up(*, idempotency_key):
        looks.append(idempotency_key)
        return "ordered once" if len(looks) > 1 else None

    async def order(*, idempotency_key):
        return "ordered again"

    async with owner(settings, "effect") as child:
        await kill(child, sp)
        async with sp.run("case", wait=60) as run:
            assert run.state == {"verified": True}
            assert await run.effect("order", order, in_doubt=look_up) == "ordered once"


async def test_an_idle_worker_takes_a_dead_workers_run(sp, settings, kill):
    @sp.agent("a")
    async def agent(run, _):
        return "taken over"

    await sp.start("a", "case")
    async with consumers(settings, "persister"), owner(settings, "agent") as child, hosting(sp):
        await until(lambda: setup_of(sp).hosts == 0)
        await kill(child, sp)
        assert await sp.result("case") == "taken over"


async def test_a_host_takes_up_the_turn_of_a_dead_process(settings, kill):
    host, answered = client(settings), []

    @host.conversation("support")
    async def support(turn):
        answered.append(turn.message)

    async with consumers(settings, "persister"), owner(settings, "turn") as child, host:
        await kill(child, host)
        assert await until(lambda: answered) == ["second"]
