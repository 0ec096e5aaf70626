"""The faults of `crashes`. Each waits until it would hit open runs, and undoes itself before it returns."""

import asyncio
import contextlib
import re
import signal
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import redis.asyncio
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from tests.chaos.fleet import CONSUMERS
from tests.chaos.rig import PATIENCE_SECONDS
from tests.support.waiting import until

_CLIENTS = {
    "kafka": ("writer", "worker", "persister", "gateway", "persister", "gate", "tracer"),
    "redis": ("writer", "worker", "gateway"),
    "postgres": ("writer", "worker", "gateway", "persister"),
}
_AGENT_ROLES = {
    "writer": ("call", "http", "graph", "chat"),
    "worker": ("refund",),
}  # And the kinds of run that they serve.
_PRODUCE = 0  # Kafka's API key.
_REPLY_SECONDS = 0.5
_POLL_SECONDS = 0.005
_STALL_SECONDS_MAX = 7  # Past the deadlines for Redis, for Postgres and for one attempt at Kafka.
# A record of an opening over HTTP, as it passes in a request to Kafka.
REMOTE_RECORD = re.compile(rb'\{"id":"([0-9a-f]{32})"[^\n]*"remote":')


class Strike:
    """One injection. `live_runs` is how many runs were open when it landed."""

    def __init__(self, rig, chance, load):
        self.rig, self.chance, self.load = rig, chance, load
        self.seen = {}
        self.live_runs = 0
        self.in_flight = []  # The ids of the records that a gateway had sent, and Kafka had yet to get.

    async def aim(self):
        self.live_runs = await until(self.rig.live_runs, PATIENCE_SECONDS)

    async def victim(self, *roles):
        """A writer or a worker must itself have a run open."""

        def candidates():
            usable = self.rig.fleet.usable(*roles) if self.rig.live_runs() else []
            return [each for each in usable if each.role not in _AGENT_ROLES or self.rig.live_runs(each)]

        chosen = self.chance.choice(await until(candidates, PATIENCE_SECONDS))
        self.live_runs = self.rig.live_runs()
        return chosen

    async def last(self, low_seconds, high_seconds):
        await asyncio.sleep(self.chance.uniform(low_seconds, high_seconds))


async def end_process(role, how, strike):
    (await strike.victim(role)).end(how)


async def freeze(role, strike):
    victim, lease = await strike.victim(role), strike.rig.settings.lease_seconds
    victim.freeze()
    try:
        await strike.last(lease + 0.2, lease + 1.5)
    finally:
        victim.thaw()


def holds_a_write(links):
    return any(link.requests and struct.unpack_from(">h", link.requests[0], 4)[0] == _PRODUCE for link in links)


async def late_write(strike):
    """A process dies with records on their way, which reach Kafka about when its runs are taken over."""
    rig, lease = strike.rig, strike.rig.settings.lease_seconds
    while True:
        victim = await strike.victim(*_AGENT_ROLES)
        links = rig.links("kafka", victim)
        for link in links:
            link.hold_requests()
        try:
            await asyncio.sleep(_REPLY_SECONDS)
            if holds_a_write(links):
                victim.end()
                await strike.last(0.8 * lease, lease + 0.5)
                return
        finally:
            for link in links:
                link.release_requests()


def remote_records_held(links):
    return [found.decode() for link in links for found in REMOTE_RECORD.findall(b"".join(link.requests))]


@contextlib.asynccontextmanager
async def _gateway_in_mid_write(strike):
    """Yields a copy that waits for Kafka to acknowledge a record, and the links in which that record is held."""
    while True:
        victim = await strike.victim("gateway")
        links = strike.rig.links("kafka", victim)
        for link in links:
            link.hold_requests_from(REMOTE_RECORD)
        try:
            for _ in range(round(_REPLY_SECONDS / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
                if held := remote_records_held(each for each in links if each.is_open):
                    strike.in_flight = held
                    yield victim, links
                    return
        finally:
            for link in links:
                link.release_requests()


async def kill_gateway(strike):
    """Its record lands before the retry, about when the retry's does, long after, or never."""
    async with _gateway_in_mid_write(strike) as (victim, links):
        victim.end()
        match strike.chance.choice(("before", "beside", "after", "never")):
            case "beside":
                await strike.last(0.08, 0.2)
            case "after":
                await strike.last(0.5, strike.rig.settings.lease_seconds)
            case "never":
                for link in links:
                    link.close()


async def freeze_gateway(strike):
    """Its record lands at once, or when it thaws. Either way it wakes to a request that another copy has served."""
    lease = strike.rig.settings.lease_seconds
    async with _gateway_in_mid_write(strike) as (victim, links):
        victim.freeze()
        try:
            for link in links if strike.chance.random() < 0.5 else ():
                link.release_requests()
            await strike.last(lease + 0.2, lease + 1.5)
        finally:
            victim.thaw()


async def break_reply(server, strike, *, stall):
    """Each of one process's connections passes on half of its next reply. A stall may outlast the call's deadline."""
    seconds = strike.chance.uniform(0.5, _STALL_SECONDS_MAX)
    while True:
        links = strike.rig.links(server, await strike.victim(*_CLIENTS[server]))
        before = sum(link.broken for link in links)
        for link in links:
            link.stall_next_reply(seconds) if stall else link.cut_next_reply()
        await asyncio.sleep(_REPLY_SECONDS)
        for link in links:
            link.spare_next_reply()
        if sum(link.broken for link in links) > before:
            return


async def kill_server(name, strike):
    await strike.aim()
    await _kill_and_restart(strike, [getattr(strike.rig.stack, name)])


async def kill_kafka(strike):
    await strike.aim()
    await _kill_and_restart(strike, strike.rig.stack.brokers)
    await wait_for_replicas(strike.rig)


async def lose_leader(strike):
    """Of a partition of the checkpoints topic. It stays away until others lead in its place."""
    rig = strike.rig
    leader = strike.chance.choice(await _partitions(rig))["leader"]
    (broker,) = [each for each in rig.stack.brokers if each.node_id == leader]
    await strike.aim()
    await asyncio.to_thread(broker.kill)
    await wait_for_partitions(rig, lambda each: each["leader"] not in (leader, -1))
    await asyncio.to_thread(broker.start)
    await wait_for_replicas(rig)


async def _kill_and_restart(strike, servers):
    await asyncio.gather(*(asyncio.to_thread(each.kill) for each in servers))
    await strike.last(0, 3)
    await asyncio.gather(*(asyncio.to_thread(each.start) for each in servers))


@retry(
    retry=retry_if_exception_type((KafkaError, OSError, ValueError)),
    stop=stop_after_delay(PATIENCE_SECONDS),
    wait=wait_fixed(0.25),
)
async def _partitions(rig):
    admin = AIOKafkaAdminClient(bootstrap_servers=rig.stack.settings().kafka, request_timeout_ms=3000)
    try:
        await admin.start()
        (topic,) = await admin.describe_topics([f"{rig.settings.namespace}.checkpoints"])
    finally:
        await admin.close()
    if not topic["partitions"]:
        raise KafkaError("The broker has not loaded its topics yet.")
    return sorted(topic["partitions"], key=lambda each: each["partition"])


async def wait_for_partitions(rig, condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not all(map(condition, partitions := await _partitions(rig))):
            await asyncio.sleep(0.5)
    return partitions


async def wait_for_replicas(rig):
    return await wait_for_partitions(
        rig, lambda each: each["leader"] >= 0 and len(each["isr"]) == len(each["replicas"])
    )


async def wipe_redis(strike):
    async with redis.asyncio.from_url(strike.rig.stack.redis.url) as server:
        await strike.aim()
        await server.flushall()


async def roll_back_redis(strike):
    """The dump has leases and hot copies that have since moved on."""
    local = strike.rig.stack.redis
    async with redis.asyncio.from_url(local.url) as server:
        await strike.aim()
        await server.save()
    await strike.last(0.3, 2)
    await strike.aim()
    await asyncio.to_thread(local.kill)
    await asyncio.to_thread(local.start)
    (local.data_dir / "dump.rdb").unlink()


async def restore_postgres(strike):
    await strike.aim()
    await strike.rig.restore_postgres()


@dataclass(frozen=True)
class Fault:
    inject: Callable
    lane: str  # The faults of one lane take turns. Lanes overlap.
    slow: bool = False  # Or costly to recover from. Such kinds do not make up the total.
    brokers_min: int = 1
    needs: tuple[str, ...] = ()  # One of these kinds of run, or it would find nothing to hit.

    def fits(self, brokers, agents):
        return brokers >= self.brokers_min and (not self.needs or any(each in agents for each in self.needs))


FAULTS = {
    **{
        f"kill-{role}": Fault(partial(end_process, role, signal.SIGKILL), f"{role}s", needs=runs)
        for role, runs in _AGENT_ROLES.items()
    },
    **{f"freeze-{role}": Fault(partial(freeze, role), f"{role}s", needs=runs) for role, runs in _AGENT_ROLES.items()},
    "terminate-worker": Fault(partial(end_process, "worker", signal.SIGTERM), "workers", slow=True, needs=("refund",)),
    **{f"kill-{role}": Fault(partial(end_process, role, signal.SIGKILL), "consumers", slow=True) for role in CONSUMERS},
    "kill-gateway": Fault(kill_gateway, "gateways", needs=("http",)),
    "freeze-gateway": Fault(freeze_gateway, "gateways", needs=("http",)),
    "late-write": Fault(late_write, "network"),
    **{f"cut-{server}": Fault(partial(break_reply, server, stall=False), "network") for server in _CLIENTS},
    **{f"stall-{server}": Fault(partial(break_reply, server, stall=True), "network") for server in _CLIENTS},
    "wipe-redis": Fault(wipe_redis, "stores"),
    "roll-back-redis": Fault(roll_back_redis, "stores", slow=True),
    "kill-redis": Fault(partial(kill_server, "redis"), "stores", slow=True),
    "kill-postgres": Fault(partial(kill_server, "postgres"), "stores", slow=True),
    "restore-postgres": Fault(restore_postgres, "stores", slow=True),
    "kill-kafka": Fault(kill_kafka, "kafka", slow=True),
    "lose-leader": Fault(lose_leader, "kafka", slow=True, brokers_min=3),
}


def plan(kinds, each, total, chance):
    """Each lane's faults, in order: `each` of every kind, and more of the quick ones until there are `total`."""
    counts = Counter(dict.fromkeys(kinds, each))
    quick = [kind for kind in kinds if not FAULTS[kind].slow] or kinds
    counts.update(quick[index % len(quick)] for index in range(total - counts.total()))
    lanes = {}
    for kind in chance.sample(list(counts.elements()), counts.total()):
        lanes.setdefault(FAULTS[kind].lane, []).append(kind)
    return lanes
