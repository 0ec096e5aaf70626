"""Rounds in which no process is killed. Each has its own servers, and every process must outlast every fault."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from safepoint.local.kafka import STOCK_TIMEOUTS
from tests.chaos import input_faults, server_faults
from tests.chaos.faults import Strike
from tests.chaos.load import Load
from tests.chaos.recovery import watch
from tests.chaos.rig import PATIENCE_SECONDS, proxied_stack, running_rig
from tests.chaos.storm import ROLES, Storm, note_fault, run_under_faults
from tests.support.network import silent_host
from tests.support.redis_groups import ClusteredRedis, ReplicatedRedis

RUNS_PER_SECOND = 8

# More refunds and HTTP than in `crashes`, so that every notifier and gateway soon has work with which to show itself.
_SHARES = {"call": 6, "refund": 7, "http": 5, "graph": 1, "chat": 1}
_VARIABLES = {"SAFEPOINT_METRICS_PORT": "0", "SAFEPOINT_GATEWAY_BODY_SECONDS": "5"}


@dataclass(frozen=True)
class Kind:
    inject: Callable
    only_delays: bool = False  # No call may fail.


@dataclass(frozen=True)
class Scenario:
    """Its kinds come in their order. Those that only delay are first, so that no earlier fault can fail their calls."""

    kinds: dict[str, Kind]
    brokers: int = 1
    properties: dict = field(default_factory=dict)  # Of each broker.
    redis: Callable = lambda stack: contextlib.nullcontext()
    has_standby: bool = False
    has_silent_host: bool = False

    @contextlib.contextmanager
    def servers(self):
        """Yield the stack, and the Redis group that stands in for its Redis."""
        with proxied_stack(self.brokers, self.properties) as stack, self.redis(stack) as redis:
            if self.has_standby:
                stack.postgres.add_standby()
            yield stack, redis


SCENARIOS = {
    "failovers": Scenario(
        {
            "silent-bootstrap": Kind(server_faults.start_clients, only_delays=True),
            "drop-connections": Kind(server_faults.drop_connections, only_delays=True),
            "kill-broker": Kind(server_faults.kill_broker, only_delays=True),
            "sentinel-switch": Kind(server_faults.switch_redis),
            "sentinel-failover": Kind(server_faults.kill_redis_primary),
            "postgres-failover": Kind(partial(server_faults.fail_over_postgres, behind=False)),
            "postgres-failover-behind": Kind(partial(server_faults.fail_over_postgres, behind=True)),
            "read-only-postgres": Kind(server_faults.read_only_postgres),
        },
        brokers=3,
        properties=STOCK_TIMEOUTS,
        redis=partial(ReplicatedRedis, sentinels=3),
        has_standby=True,
        has_silent_host=True,
    ),
    "clusters": Scenario(
        {
            "transactions": Kind(server_faults.transactions, only_delays=True),
            "add-partitions": Kind(server_faults.add_partitions, only_delays=True),
            "reshard": Kind(server_faults.reshard, only_delays=True),
            "rolling-restart": Kind(server_faults.rolling_restart, only_delays=True),
            "quota": Kind(server_faults.quota),
            "shard-failover": Kind(server_faults.kill_redis_primary),
        },
        brokers=2,
        properties={"quota.window.num": 2},
        redis=partial(ClusteredRedis, shards=3, replicas=1),
    ),
    "inputs": Scenario(
        {
            "revoke-token": Kind(input_faults.revoke_token, only_delays=True),
            "slow-uploads": Kind(input_faults.slow_uploads, only_delays=True),
            "huge-claim": Kind(input_faults.huge_claim, only_delays=True),
            "full-redis": Kind(server_faults.fill_redis, only_delays=True),
            "unreadable-record": Kind(input_faults.unreadable_record),
            "large-records": Kind(input_faults.large_records),
            "demote-redis": Kind(server_faults.demote_redis),
        },
        redis=ReplicatedRedis,
    ),
}
KINDS = {name: kind for scenario in SCENARIOS.values() for name, kind in scenario.kinds.items()}


async def run_scenario(
    stack, directory, kinds, seed, *, rate=RUNS_PER_SECOND, has_silent_host=False, progress=lambda text: None, **options
):
    """Inject `kinds` in turn, each once every process has worked since the last. `options` are the rig's."""
    strikes, abandoned, recoveries = {kind: [] for kind in kinds}, [], []
    async with contextlib.AsyncExitStack() as held:
        if has_silent_host:
            options["kafka"] = f"{held.enter_context(silent_host())},{stack.settings().kafka}"
        rig = await held.enter_async_context(running_rig(stack, ROLES, directory, variables=_VARIABLES, **options))
        load = Load(rig, seed, rate, _SHARES, extra_contacts=True)

        async def inject(kind, strike):
            await strike.aim()
            await asyncio.wait_for(KINDS[kind].inject(strike), 2 * PATIENCE_SECONDS)

        async def inject_in_turn():
            # First with no fault, so that each process is known to have worked before one.
            recoveries.append(await watch(rig, "start", False, asyncio.sleep(0), {}))
            for index, kind in enumerate(kinds):
                if recoveries[-1].idle:
                    return
                strike = Strike(rig, random.Random(f"{seed} {kind} {index}"), load)
                try:
                    recoveries.append(
                        await watch(rig, kind, KINDS[kind].only_delays, inject(kind, strike), strike.seen)
                    )
                except Exception as error:
                    abandoned.append(f"{kind}: {error!r}")
                    return
                strikes[kind].append(strike)
                note_fault(directory, kind, recoveries[-1].began)
                progress(f"{kind}: {recoveries[-1].idle or 'every process has worked since'}")

        evidence = await run_under_faults(rig, load, 0, [inject_in_turn()], strikes, progress)
        evidence.recoveries = recoveries
        return Storm(evidence, strikes, abandoned, dict(rig.fleet.logged_errors))
