"""A cluster with TLS and a password, whose slots move and whose shards fail over. tests/contract has the rest."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from safepoint.adapters.redis.sweeping import RedisSweeper
from safepoint.adapters.redis.topology import slot_of
from safepoint.core.errors import ConfigError, RunBusy, Unavailable
from safepoint.core.names import RunRef
from safepoint.core.ports import Grant, LeaseState, Topic
from safepoint.core.ports.contexts import ContactLink, ContextChange
from safepoint.local import temporary_stack
from safepoint.tools.doctor.examine import examine
from tests.support.pipeline import client
from tests.support.redis import eventually, hears_hints, hot_tiers, key_name, lease_on, leave_hot_copy, new_tls, stage
from tests.support.redis_groups import ClusteredRedis
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tls = new_tls(tmp_path_factory.mktemp("tls"))
    with temporary_stack(start=False) as scratch, ClusteredRedis(scratch, shards=3, replicas=1, tls=tls) as group:
        yield group


def url_of(cluster, node, user=""):
    hosts = cluster.url.partition("@")[2].partition("?")[0]
    return cluster.url.replace(hosts, f"127.0.0.1:{node.port}").replace("//:", f"//{user}:")


def key_elsewhere(cluster, key):
    return next(each for each in map(str, range(100)) if cluster.primary_of(each) is not cluster.primary_of(key))


async def test_the_url_of_any_one_node_leads_to_the_whole_cluster(cluster, settings):
    replica = cluster.replicas_of(cluster.primaries[0])[0]
    findings = await examine(settings.model_copy(update={"redis_url": url_of(cluster, replica)}))
    (found,) = [each for each in findings if each.check == "redis"]
    assert found.level == "ok"
    assert all(f":{node.port}" in found.message for node in cluster.primaries)


async def test_runs_keep_their_owner_and_every_boundary_while_slots_move_and_a_shard_fails_over(cluster, settings):
    options = {"redis_url": cluster.url, "lease_seconds": 30, "timeout_seconds": 20}
    names, written, is_over = [f"run-{number}" for number in range(4)], Counter(), asyncio.Event()
    keys = [RunRef("default", name).key for name in names]

    async def write(name):
        async with sp.run(name) as run:
            while not is_over.is_set():
                run.state["steps"] = written[name] + 1
                await run.checkpoint("step_completed")
                written[name] += 1
                await asyncio.sleep(0.02)

    async def try_to_take_them():
        while not is_over.is_set():
            for name in names:
                with pytest.raises((RunBusy, Unavailable)):
                    await other.run(name, wait=0).__aenter__()
            await asyncio.sleep(0.02)

    async def each_writes_again():
        before = Counter(written)
        await until(lambda: all(written[name] > before[name] + 1 for name in names))

    async with client(settings, **options) as sp, client(settings, **options) as other:
        async with asyncio.TaskGroup() as writers:
            for name in names:
                writers.create_task(write(name))
            await each_writes_again()
            rival = asyncio.create_task(try_to_take_them())
            for _ in range(2):
                await asyncio.to_thread(cluster.reshard, keys)
                await each_writes_again()
            await asyncio.to_thread(cluster.fail_over, cluster.primary_of(keys[0]))
            await each_writes_again()
            assert not rival.done(), rival.exception()
            rival.cancel()
            await asyncio.wait([rival])
            is_over.set()
        for name in names:
            async with other.run(name) as run:
                assert run.state == {"steps": written[name]}


async def test_what_a_slot_brings_back_to_its_first_node_is_not_believed(cluster):
    """The slot's other node may have rolled it back, which restoring the keys stands for."""
    async with hot_tiers(cluster.url) as (hot, other):
        await leave_hot_copy(hot, "released", b"old")
        await stage(hot, "customer")
        await hot.acquire(lease := lease_on("owned"))
        parts = [("released", "hot"), ("customer", "guard"), ("customer", "context"), ("owned", "lease")]
        homes = {owner: cluster.primary_of(owner) for owner, _ in parts}
        dumps = {part: homes[part[0]].command("DUMP", key_name(hot, *part)) for part in parts}

        await asyncio.to_thread(cluster.reshard, homes)
        assert await hot.check(lease) is LeaseState.GONE
        assert await other.acquire(lease_on("released")) == Grant(None)
        await other.contexts.invalidate([ContextChange("customer", (Topic.PROFILES, 0), 5)])
        for owner, home in homes.items():
            await asyncio.to_thread(cluster.reshard, [owner], home)
        homes["released"].command("DEL", key_name(hot, "released", "lease"))
        for part, dump in dumps.items():
            homes[part[0]].command("RESTORE", key_name(hot, *part), 60_000, dump, "REPLACE")

        assert await hot.check(lease) is LeaseState.GONE
        assert await hot.acquire(lease_on("released")) == Grant(None)
        assert await hot.contexts.staged("customer") is None


async def test_a_slot_that_is_stuck_in_a_move_says_so_and_gets_its_invalidation_afterwards(cluster):
    async with hot_tiers(cluster.url) as (hot, other):
        await stage(hot, "stuck")
        source, elsewhere = cluster.primary_of("stuck"), key_elsewhere(cluster, "stuck")
        target = cluster.primary_of(elsewhere)
        target.command("CLUSTER", "SETSLOT", slot_of("stuck"), "IMPORTING", source.command("CLUSTER", "MYID"))
        source.command("CLUSTER", "SETSLOT", slot_of("stuck"), "MIGRATING", target.command("CLUSTER", "MYID"))
        source.command(
            "MIGRATE", "127.0.0.1", target.port, key_name(hot, "stuck", "guard"), 0, 9000, "AUTH", target.password
        )

        change = ContextChange("stuck", (Topic.PROFILES, 0), 5)
        invalidating = asyncio.create_task(hot.contexts.invalidate([change]))
        assert await hot.acquire(lease_on(elsewhere))
        with pytest.raises(Unavailable, match=r"is moving the key's slot.*--cluster fix"):
            await other.acquire(lease_on("stuck"))
        await invalidating
        await asyncio.to_thread(cluster.reshard, ["stuck"], target)
        assert await eventually(lambda: other.contexts.changes("stuck")) == {change.partition: 5}


@pytest.mark.slow
async def test_a_shard_that_hangs_costs_the_others_nothing_and_is_replaced(cluster):
    async with hot_tiers(cluster.url) as (hot, other):
        hung, elsewhere = cluster.primary_of("run"), key_elsewhere(cluster, "run")
        leases, reports, heard = [lease_on("run"), lease_on(elsewhere)], [], []
        leases[0].on_change = reports.append
        for lease in leases:
            await hot.acquire(lease)
        await other.probe()
        other._topology.primaries.sort(key=lambda each: each[1] != hung.port)  # So that it subscribes there.
        other.listen(heard.append)
        await hears_hints(hot, heard)

        os.kill(hung.pid, signal.SIGSTOP)
        try:
            waiting = asyncio.create_task(hot.check(leases[0]))
            assert await hot.check(leases[1]) is LeaseState.OWNED
            assert not waiting.done()
            await asyncio.gather(waiting, return_exceptions=True)
            await until(lambda: LeaseState.GONE in reports, 60)
            assert await eventually(lambda: hot.acquire(lease_on("run")))
            await hears_hints(hot, heard)
        finally:
            os.kill(hung.pid, signal.SIGCONT)
        await asyncio.to_thread(cluster.wait_until_settled)


async def test_a_sweep_finds_and_wipes_the_keys_of_every_shard(cluster):
    async with hot_tiers(cluster.url, 1) as (hot,):
        runs, sweeper = {f"run-{number}" for number in range(20)}, RedisSweeper(hot._settings)
        for run in runs:
            await leave_hot_copy(hot, run, run.encode())
        try:
            assert (await sweeper.hot_runs(), await sweeper.hot_copy("run-3")) == (runs, b"run-3")
            await sweeper.wipe()
        finally:
            await sweeper.close()
        assert not any(node.command("KEYS", f"{hot._settings.namespace}:*") for node in cluster.primaries)


async def test_an_erasure_between_the_steps_of_a_link_leaves_no_link(cluster, monkeypatch):
    async with hot_tiers(cluster.url) as (hot, other):
        store = hot.contexts._store_links

        async def erased_first(links, erased):
            monkeypatch.undo()
            await other.contexts.erase("customer")
            await store(links, erased)

        monkeypatch.setattr(hot.contexts, "_store_links", erased_first)
        await hot.contexts.link([ContactLink("call", "pbx", "voice", key="customer", value=b"id")])
        assert await other.contexts.linked("call") == [ContactLink("call", "pbx", "voice")]


async def test_a_cluster_that_cannot_be_used_is_refused_with_the_cause(cluster):
    node = cluster.nodes[0]
    cases = [(url_of(cluster, node).replace("?", "/3?"), "has only database 0")]
    for command in ("slots", "info"):
        for each in cluster.nodes:
            each.command("ACL", "SETUSER", command, "on", f">{node.password}", "~*", "+@all", f"-cluster|{command}")
        cases.append((url_of(cluster, node, command), rf"denied this user the command CLUSTER\|{command.upper()}"))
    for url, message in cases:
        async with hot_tiers(url, 1) as (hot,):
            with pytest.raises(ConfigError, match=message):
                await hot.probe()


async def test_a_cluster_that_is_down_says_so(cluster):
    async with hot_tiers(cluster.url, 1) as (hot,):
        await hot.probe()
        owner = cluster.primary_of("run")
        owner.command("CLUSTER", "DELSLOTS", slot_of("run"))
        try:
            with pytest.raises(Unavailable, match="says that the cluster is down"):
                await hot.acquire(lease_on("run"))
        finally:
            owner.command("CLUSTER", "ADDSLOTS", slot_of("run"))
        assert await eventually(lambda: hot.acquire(lease_on("run")))
