"""A Redis that is full, that refuses, or that cannot keep leases safely."""

import pytest
import redis
from redis.exceptions import ResponseError

from safepoint.adapters.redis import commands
from safepoint.adapters.redis.endpoint import Endpoint
from safepoint.adapters.redis.problems import failure
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.core.ports import Grant, LeaseState, Topic
from safepoint.core.ports.contexts import ContactLink, ContextChange
from safepoint.local import temporary_stack
from safepoint.settings import Settings
from tests.support.pipeline import client
from tests.support.redis import hot_tiers, lease_on, leave_hot_copy, stage
from tests.support.waiting import until


@pytest.fixture
def local():
    with temporary_stack(start=False) as scratch:
        yield scratch.redis


@pytest.fixture
def server(local):
    local.start()
    with redis.Redis.from_url(local.url) as connection:
        yield connection


async def test_hot_copies_leave_a_quarter_of_maxmemory_free(local, server):
    server.config_set("maxmemory", limit := 16_000_000)
    async with hot_tiers(local.url, 1) as (hot,):
        for number in range(30):
            await leave_hot_copy(hot, str(number), bytes(1_000_000))
        assert limit / 2 < server.info()["used_memory"] < limit * 0.8
        assert await hot.acquire(lease_on("29")) == Grant(None)
        assert (await hot.acquire(lease_on("0"))).hot_copy


async def test_hot_copies_have_a_cap_each_and_together_with_no_maxmemory(local, server, monkeypatch):
    async with hot_tiers(local.url, 1) as (hot,):
        await leave_hot_copy(hot, "fits", bytes(commands.HOT_COPY_BYTES_MAX))
        await leave_hot_copy(hot, "too large", bytes(commands.HOT_COPY_BYTES_MAX + 1))
        monkeypatch.setattr(commands, "HOT_COPY_MEMORY_BYTES", commands.HOT_COPY_BYTES_MAX)
        await leave_hot_copy(hot, "no room", b"small")
        grants = [await hot.acquire(lease_on(key)) for key in ("fits", "too large", "no room")]
        assert [bool(each.hot_copy) for each in grants] == [True, False, False]


async def test_on_a_full_redis_runs_open_go_on_are_released_and_can_be_canceled(local, server, settings):
    server.config_set("maxmemory", 1)
    async with client(settings, redis_url=local.url, lease_seconds=30, timeout_seconds=20) as sp:
        for turn in (1, 2):
            async with sp.run("case", wait=0) as run:
                run.state["turns"] = run.state.get("turns", 0) + 1
                await run.checkpoint("step_completed")
                assert run.state["turns"] == turn
        await sp.cancel("case")
    assert not server.keys("*:hot")


async def test_a_full_redis_stages_nothing_and_still_invalidates_and_erases(local, server):
    async with hot_tiers(local.url) as (hot, other):
        for customer in ("changed", "erased"):
            await stage(hot, customer)
        await hot.contexts.link([ContactLink("call", "pbx", "voice", key="erased", value=b"id")])
        server.config_set("maxmemory", 1)
        for refused in (stage(hot, "new"), hot.add_chunks("run", b"batch")):
            with pytest.raises(Unavailable, match=r"is out of memory \(OOM\). Raise its maxmemory.$"):
                await refused
        assert await other.contexts.staged("changed") == b"context"
        await hot.contexts.invalidate([ContextChange("changed", (Topic.PROFILES, 0), 1)])
        await hot.contexts.erase("erased")
        assert [await other.contexts.staged(each) for each in ("changed", "erased")] == [None, None]
        assert await other.contexts.linked("call") == [ContactLink("call", "pbx", "voice")]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--rename-command", "EVAL", ""], "has no command EVAL"),
        (["--rename-command", "INFO", ""], "does not tell scripts its INFO"),
        (["--user", "limited", "on", "nopass", "~*", "+@all", "-eval"], "denied this user the command EVAL"),
        (["--user", "limited", "on", "nopass", "~*", "+@all", "-info"], "denied this user the command INFO"),
    ],
)
async def test_a_redis_that_cannot_keep_leases_is_refused_at_connect(local, settings, monkeypatch, option, cause):
    command = local._prepare
    monkeypatch.setattr(local, "_prepare", lambda: [*command(), *option])
    local.start()
    url = local.url.replace("//:", "//limited:") if "limited" in option else local.url
    with pytest.raises(ConfigError, match=cause):
        await client(settings, redis_url=url).__aenter__()


@pytest.mark.slow
async def test_redis_6_is_refused_as_too_old(local):
    local.program = local._tools.extra("redis-server 6.*") / "redis-server"
    local.start()
    async with hot_tiers(local.url, 1) as (hot,):
        with pytest.raises(ConfigError, match="older than version 7"):
            await hot.probe()


async def test_a_redis_that_is_down_is_not_fatal_and_is_used_once_it_is_up(local, settings):
    async with client(settings, redis_url=local.url, timeout_seconds=20) as sp:
        with pytest.raises(Unavailable, match=r"did not answer \(nothing listens there\).*`safepoint dev up`"):
            await sp.run("case").__aenter__()
        local.start()
        async with sp.run("case") as run:
            await run.checkpoint("step_completed")


async def test_leases_that_cannot_be_renewed_are_logged_with_the_cause(local, server, caplog):
    async with hot_tiers(local.url, 1, lease_seconds=0.4) as (hot,):
        lease, reports = lease_on("run"), []
        lease.on_change = reports.append
        await hot.acquire(lease)
        server.config_set("min-replicas-to-write", 1)
        await until(lambda: "Leases could not be renewed" in caplog.text and not server.keys("*:lease"))
        assert "too few replicas" in caplog.text
        server.config_set("min-replicas-to-write", 0)
        await until(lambda: LeaseState.GONE in reports)


async def test_a_wrong_url_is_explained(local, server):
    address = f"127.0.0.1:{local.port}"
    cases = [
        (f"redis://:hunter2@{address}", Unavailable, "refused the user name or password"),
        (local.url.replace("/0", "/99"), Unavailable, "has no database of that number"),
        (local.url.replace(address, f"{address},{address}"), ConfigError, "is in no cluster"),
        (f"redis://:hunter2@{address}?colour=red", ConfigError, "cannot have the parameter colour"),
        ("redis://:hunter2@127.0.0.1:port", ConfigError, "its port"),
        (f"redis://:hunter2/x@{address}", ConfigError, "not percent-encoded"),
        (f"redis://:hunter2?x@{address}", ConfigError, "not percent-encoded"),
        (f"redis+sentinel://:hunter2@{address}", ConfigError, "the name by which they know the primary"),
    ]
    for url, error, message in cases:
        with pytest.raises(error, match=message) as caught:
            async with hot_tiers(url, 1) as (hot,):
                await hot.probe()
        assert "hunter2" not in str(caught.value)
        assert "dev up" not in str(caught.value)


def test_an_unknown_refusal_is_quoted_without_its_arguments(local, server):
    endpoint = Endpoint(Settings(redis_url=local.url))
    for command, expected in [
        (("NOSUCH", "card 4111"), "answered \"unknown command 'NOSUCH'\""),
        (("CLIENT", "card 4111"), 'answered "unknown subcommand"'),
        (("EXPIRE", "key", "card 4111"), 'answered "value is not an integer or out of range"'),
    ]:
        with pytest.raises(ResponseError) as refusal:
            server.execute_command(*command)
        message = str(failure(endpoint, endpoint.addresses[0], refusal.value))
        assert expected in message
        assert "4111" not in message
