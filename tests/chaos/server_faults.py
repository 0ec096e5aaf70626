"""What production's servers do to their clients. Each fault leaves the servers whole again before it returns."""

import asyncio
import contextlib
import json

from safepoint import Unavailable
from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.core.ports import Topic
from tests.chaos.cases import Case
from tests.chaos.evidence import connect, stored_offsets
from tests.chaos.faults import wait_for_partitions, wait_for_replicas
from tests.chaos.rig import PATIENCE_SECONDS
from tests.support import topics
from tests.support.kafka import Transactions, active_controller, closing, set_quota
from tests.support.pipeline import client
from tests.support.waiting import until

_NEW_CLIENTS = 6
_QUOTA_BYTES_PER_SECOND = 30_000
_RESHARDED_RUNS = 20
_RESHARDINGS = 3
_POLL_SECONDS = 0.25


async def kill_broker(strike):
    """It is also the active controller, whose loss takes Kafka the longest to mend."""
    broker = active_controller(strike.rig.stack)
    await asyncio.to_thread(broker.kill)
    await wait_for_partitions(strike.rig, lambda each: each["leader"] not in (broker.node_id, -1))
    await asyncio.to_thread(broker.start)
    await wait_for_replicas(strike.rig)


async def start_clients(strike):
    """Each new client bootstraps, and serves one call."""
    rig = strike.rig

    async def serve(run_id):
        while True:
            try:
                async with client(rig.settings) as sp, sp.run(run_id, wait=PATIENCE_SECONDS) as run:
                    with Case(run, rig.bank, rig.tell).opening() as case:
                        if await case.replace_card(lambda _: asyncio.sleep(0)):
                            return
            except Unavailable as error:
                rig.tell.error(run_id, error)
                await asyncio.sleep(_POLL_SECONDS)

    await asyncio.gather(*(serve(strike.load.new_run("newcomer")) for _ in range(_NEW_CLIENTS)))


async def drop_connections(strike):
    """Every connection to Kafka goes silent, as behind a load balancer that has forgotten it."""
    links = [link for proxy in strike.rig.proxies["kafka"] for link in proxy.links]
    for link in links:
        link.silence()
    await until(lambda: any(not link.is_open for link in links), PATIENCE_SECONDS)


async def rolling_restart(strike):
    """Stop and start each broker in turn."""
    await topics.rolling_restart(strike.rig.stack, strike.rig.settings)


async def quota(strike):
    """It lasts from before a read is seen to be throttled until a few seconds after."""
    rig = strike.rig
    async with closing(KafkaLog(rig.settings.model_copy(update={"timeout_seconds": 0.5}))) as hasty:

        async def is_throttled():
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await hasty.read(Topic.ACCESS, 0, 0)
            except Unavailable as error:
                return "over a quota" in str(error)

        await asyncio.to_thread(set_quota, rig.stack.brokers[0], "consumer_byte_rate", _QUOTA_BYTES_PER_SECOND)
        try:
            await until(is_throttled, PATIENCE_SECONDS)
            await strike.last(3, 5)
        finally:
            await asyncio.to_thread(set_quota, rig.stack.brokers[0], "consumer_byte_rate", None)


async def transactions(strike):
    """Another system aborts what would be dead letters, and commits contacts, in every partition."""
    rig = strike.rig
    envelope = {"specversion": "1.0", "source": "/pbx", "type": "safepoint.contact.started"}

    def transact():
        producer = Transactions(rig.stack.settings().kafka, rig.settings.namespace)
        for partition in range(rig.partitions):
            for topic in (Topic.CHECKPOINTS, Topic.CLAIMS, Topic.HANDOFFS, Topic.CONTACTS):
                producer.begin(topic_name(rig.settings, topic), partition, b"Aborted, so no reader may see it.")
                producer.abort()
            contact = envelope | {"id": str(partition), "data": {"contact_id": f"pbx-{partition}", "customer": "c-1"}}
            producer.begin(topic_name(rig.settings, Topic.CONTACTS), partition, json.dumps(contact).encode())
            producer.commit()

    await asyncio.to_thread(transact)


async def add_partitions(strike):
    """Live processes may not notice for minutes, so new clients write too."""
    rig = strike.rig
    await topics.add_partitions(rig.settings, len(await wait_for_replicas(rig)) + rig.partitions)
    await start_clients(strike)


async def demote_redis(strike):
    """The old primary keeps its connections, and is read-only. The address follows a little later."""
    rig = strike.rig
    primary = await asyncio.to_thread(rig.redis.fail_over)
    await strike.last(0.5, 2)
    rig.proxies["redis"][0].server_port = primary.port


async def switch_redis(strike):
    """The Sentinels promote the replica, while the old primary goes on taking writes."""
    await asyncio.to_thread(strike.rig.redis.fail_over, demote=False)
    await strike.last(1, 3)
    await asyncio.to_thread(strike.rig.redis.demote_others)


async def kill_redis_primary(strike):
    """The Sentinels, or the cluster's other shards, replace it. It then comes back as a replica."""
    group = strike.rig.redis
    primary = strike.chance.choice(await asyncio.to_thread(lambda: group.primaries))
    for step in (primary.kill, group.wait_until_settled, primary.start, group.wait_until_settled):
        await asyncio.to_thread(step)


async def reshard(strike):
    """It moves the slots of runs that have a lease."""
    cluster = strike.rig.redis

    def move_leases():
        leases = [key.decode() for node in cluster.primaries for key in node.command("KEYS", "*:lease")]
        cluster.reshard(leases[:_RESHARDED_RUNS])
        return leases

    for _ in range(_RESHARDINGS):
        await until(lambda: asyncio.to_thread(move_leases), PATIENCE_SECONDS)


async def fill_redis(strike):
    """Put Redis over its `maxmemory`."""
    primary = strike.rig.redis.primary

    def refusals():
        return primary.command("INFO", "errorstats").get("errorstat_OOM", {}).get("count", 0)

    before = refusals()
    primary.command("CONFIG", "SET", "maxmemory", 1)
    try:
        await until(lambda: refusals() > before, PATIENCE_SECONDS)
        await strike.last(3, 5)
    finally:
        primary.command("CONFIG", "SET", "maxmemory", 0)


async def fail_over_postgres(strike, *, behind):
    """The primary is killed, and rejoins as the standby."""
    rig = strike.rig
    primary, standby = await asyncio.to_thread(rig.postgres_pair)
    if behind:
        await asyncio.to_thread(standby.stop_streaming)
        async with connect(rig) as postgres:
            cut_at = await stored_offsets(postgres)

            async def is_behind():
                return all(end > cut_at[each] + 50 for each, end in (await stored_offsets(postgres)).items())

            await until(is_behind, PATIENCE_SECONDS)
    await asyncio.to_thread(primary.kill)
    await strike.last(0.5, 3)
    await asyncio.to_thread(standby.promote)
    await asyncio.to_thread(primary.follow, standby)


@contextlib.asynccontextmanager
async def _read_only(server):
    async def alter(change):
        await asyncio.to_thread(server.query, f"BEGIN READ WRITE; ALTER ROLE CURRENT_USER {change}; COMMIT")

    await alter("SET default_transaction_read_only = on")
    try:
        yield
    finally:
        await alter("RESET default_transaction_read_only")


async def read_only_postgres(strike):
    """Every session begins again during the spell, and stays read-only after it."""
    primary, *_ = await asyncio.to_thread(strike.rig.postgres_pair)
    others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
    async with _read_only(primary):
        await asyncio.to_thread(primary.query, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        await strike.last(4, 6)
