from collections.abc import Iterator, Mapping

from redis.exceptions import RedisError

from safepoint.adapters.redis.wire import Wire, unreachable
from safepoint.core.ports import Backend
from safepoint.settings import Settings, address_of
from safepoint.tools.doctor.finding import Finding

_VERSION_MIN = 7
_FULL_SHARE = 0.9


async def check_redis(settings: Settings, backend: Backend) -> list[Finding]:
    wire = Wire(settings)
    try:
        (reply,) = await wire.send([("INFO",)])
    finally:
        await wire.close()
    if isinstance(reply, RedisError):
        raise unreachable(settings, reply)
    info = dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)
    findings = list(judge_redis(settings, info))
    if all(each.level != "problem" for each in findings):
        await backend.hot.owned(["ping"])  # Some hosted services allow INFO, but not in a script, as leases need it.
    return findings


def judge_redis(settings: Settings, info: Mapping[str, str]) -> Iterator[Finding]:
    name = "Valkey" if "valkey_version" in info else "Redis"
    version = info.get(f"{name.lower()}_version", "0")
    yield Finding("redis", "ok", f"{name} {version} at {address_of(settings.redis_url)}.")
    if int(version.partition(".")[0]) < _VERSION_MIN:
        yield Finding("redis", "warning", f"safepoint is made for Redis {_VERSION_MIN} or later.", "Upgrade Redis.")
    if info.get("cluster_enabled") == "1":
        fix = "Use a server with one primary, and cluster mode off."
        yield Finding("redis", "problem", "It is in cluster mode, which safepoint cannot use.", fix)
    if info.get("role") == "slave":
        fix = "Point SAFEPOINT_REDIS_URL at the primary."
        yield Finding("redis", "problem", "It is a replica, so it grants no leases.", fix)

    limit, policy = int(info.get("maxmemory", 0)), info.get("maxmemory_policy", "noeviction")
    if limit and policy != "noeviction":
        message = f"When it is full it evicts ({policy}), leases too, so live runs can be taken from their workers."
        yield Finding("redis", "warning", message, "Run `CONFIG SET maxmemory-policy noeviction`.")
    elif limit and (share := int(info.get("used_memory", 0)) / limit) >= _FULL_SHARE:
        message = f"It uses {share:.0%} of its memory, and no run can be opened while it is full."
        yield Finding("redis", "problem" if share >= 1 else "warning", message, "Raise its maxmemory.")
