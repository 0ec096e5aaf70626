import re
from collections.abc import Iterator, Mapping

from safepoint.adapters.redis.commands import HOT_COPY_MEMORY_BYTES, HOT_COPY_MEMORY_PERCENT
from safepoint.adapters.redis.endpoint import describe
from safepoint.adapters.redis.topology import Mode
from safepoint.adapters.redis.wire import Wire
from safepoint.common.tasks import finish_all
from safepoint.core.ports import Backend
from safepoint.settings import Settings, address_of
from safepoint.tools.doctor.finding import Finding

_FULL_SHARE = 0.9
_REPLICA_LAG_SECONDS_MAX = 2  # As in the adapter's incarnation.lua.


async def check_redis(settings: Settings, backend: Backend) -> list[Finding]:
    await backend.hot.probe()  # Raises for a server that is too old, is a replica, or does not allow the scripts.
    wire = Wire(settings)
    try:
        mode = await wire.topology.discover()
        primaries = sorted(wire.topology.primaries)
        replies = await finish_all(*(wire.call(("INFO", "default"), at=each) for each in primaries))
    finally:
        await wire.close()
    servers = {
        describe(address): dict(re.findall(r"^(\w+):(.*?)\r?$", reply.decode(errors="replace"), re.MULTILINE))
        for address, reply in zip(primaries, replies, strict=True)
    }
    return list(judge_redis(settings, mode, servers))


def judge_redis(settings: Settings, mode: Mode, primaries: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """Judge the INFO of each primary, by its address."""
    address, info = next(iter(primaries.items()))
    name = "Valkey" if "valkey_version" in info else "Redis"
    where = {
        Mode.SINGLE: address,
        Mode.SENTINEL: f"{address}, the primary that the Sentinels at {address_of(settings.redis_url)} name",
        Mode.CLUSTER: f"{', '.join(primaries)}, the primaries of a cluster",
    }[mode]
    yield Finding("redis", "ok", f"{name} {info.get(f'{name.lower()}_version')} at {where}.")
    for address, info in primaries.items():
        subject = f"The primary at {address}" if mode is Mode.CLUSTER else "It"
        yield from _judge_replicas(subject, mode, info)
        yield from _judge_memory(subject, info)


def _judge_replicas(subject: str, mode: Mode, info: Mapping[str, str]) -> Iterator[Finding]:
    lags = [int(lag) for value in info.values() for lag in re.findall(r"state=online,.*lag=(\d+)", value)]
    if info.get("repl_backlog_active") == "1" and (not lags or max(lags) > _REPLICA_LAG_SECONDS_MAX):
        message = (
            f"{subject} has lost touch with a replica, which may have taken its place. "
            "So boundaries are slower, and hot copies and staged contexts are not used."
        )
        yield Finding("redis", "warning", message, "Restore the replica. If it is gone for good, restart the primary.")
    elif mode is not Mode.SINGLE and not lags:
        yield Finding("redis", "warning", f"{subject} has no replica, so it cannot fail over.", "Add a replica.")


def _judge_memory(subject: str, info: Mapping[str, str]) -> Iterator[Finding]:
    limit, policy = int(info.get("maxmemory", 0)), info.get("maxmemory_policy", "noeviction")
    used = int(info.get("used_memory", 0))
    if limit and policy != "noeviction":
        message = f"{subject} evicts when it is full ({policy}), leases too, so live runs can be taken from workers."
        yield Finding("redis", "warning", message, "Run `CONFIG SET maxmemory-policy noeviction`.")
    elif limit and used >= limit * _FULL_SHARE:
        message = f"{subject} uses {used / limit:.0%} of its memory, and takes no contexts or chunks while it is full."
        yield Finding("redis", "problem" if used >= limit else "warning", message, "Raise its maxmemory.")
    elif used >= (limit * HOT_COPY_MEMORY_PERCENT / 100 or HOT_COPY_MEMORY_BYTES):
        message = f"{subject} uses {used / 2**20:,.0f} MiB, which leaves no room for hot copies, so runs open slowly."
        yield Finding("redis", "warning", message, "Raise its maxmemory." if limit else "Set its maxmemory.")
