"""The settings that a namespace's topics are given, and what follows when a cluster's policy refuses one."""

from collections.abc import Awaitable, Callable, Mapping

from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.core.ports import Topic

Config = Mapping[str, str]

DAY_MS = 24 * 3600 * 1000
RETENTION_DAYS = {
    # A Postgres snapshot is refilled from these topics, so their retention is the oldest snapshot worth keeping.
    Topic.CHECKPOINTS: 7,
    Topic.PROFILES: 7,
    Topic.STEPS: 7,
    Topic.CLAIMS: 7,
    Topic.HANDOFFS: 7,
    Topic.CONTACTS: 1,
    Topic.DEAD_LETTERS: 30,
    Topic.ACCESS: 400,  # Longer than any token lasts, so that a revocation outlives its token.
}
# An acknowledgement by one replica means only its page cache, unless the topic syncs. Steps may be lost by design.
SYNCED_TOPICS = frozenset(Topic) - {Topic.STEPS}
SYNC_EACH_WRITE = {"flush.messages": "1"}
# Each new index entry makes a write sync two more files. By default nearly every batch has one.
_FEWER_INDEX_ENTRIES = {"index.interval.bytes": str(64 * 1024)}

_PROMISED = ("cleanup.policy", "min.insync.replicas", "unclean.leader.election.enable", "flush.messages")
# Kafka does not say what a policy would allow, so these are tried in turn. They are the usual caps.
_LOWER_VALUES = {
    "max.message.bytes": (8 * 2**20, 4 * 2**20, 2 * 2**20, 2**20 + 12, 2**20, 1_000_000, 2**19),
    "retention.ms": tuple(days * DAY_MS for days in (365, 90, 30, 14, 7, 3, 1)),
}


def wanted_config(topic: Topic, replicas: int, *, sync: bool) -> dict[str, str]:
    """Return a new topic's settings.

    With two replicas, writes outlast a broker's restart only if one replica may acknowledge. So that one must sync.
    """
    one_may_acknowledge = replicas == 1 or (replicas == 2 and sync)
    return {
        "cleanup.policy": "delete",
        "max.message.bytes": str(MESSAGE_BYTES_MAX),
        # A writer's wrong clock must not make Kafka refuse its records, or expire them early.
        "message.timestamp.type": "LogAppendTime",
        "min.insync.replicas": "1" if one_may_acknowledge else "2",
        "retention.bytes": "-1",
        "retention.ms": str(RETENTION_DAYS[topic] * DAY_MS),
        # Kafka deletes a segment once its newest record has expired, so a record can outlive retention by this.
        "segment.ms": str(DAY_MS),
        "unclean.leader.election.enable": "false",
        **(SYNC_EACH_WRITE | _FEWER_INDEX_ENTRIES if sync and one_may_acknowledge and topic in SYNCED_TOPICS else {}),
    }


async def allowed_config(wanted: Config, is_allowed: Callable[[Config], Awaitable[bool]]) -> dict[str, str] | None:
    """Return as much of `wanted` as a policy allows, or None if it refuses the topic for another reason.

    A policy may demand some settings as it forbids others, so the search starts from the first set that passes.
    """
    starts = [{key: value for key, value in wanted.items() if key != left_out} for left_out in wanted]
    starts += [{key: wanted[key] for key in keys} for keys in (_PROMISED[:2], _PROMISED[1:2], ())]
    for config in starts:
        if await is_allowed(config):
            break
    else:
        return None
    for key in [key for key in wanted if key not in config]:
        for value in (wanted[key], *(str(each) for each in _LOWER_VALUES.get(key, ()) if each < int(wanted[key]))):
            if await is_allowed(config | {key: value}):
                config[key] = value
                break
    return config


def threats(topic: Topic, replicas: int, config: Config, *, sync: bool) -> dict[str, str]:
    """Return the settings under which an acknowledged record can be lost, each with the value that it needs."""
    found = {}
    if "compact" in config.get("cleanup.policy", ""):
        found["cleanup.policy"] = "delete"
    if topic in SYNCED_TOPICS and replicas > 1:
        if config.get("unclean.leader.election.enable") == "true":
            found["unclean.leader.election.enable"] = "false"
        if config.get("min.insync.replicas") == "1" and config.get("flush.messages") != "1" and (sync or replicas > 2):
            found["min.insync.replicas"] = "2"
    return found


def consequence(key: str, wanted: str, actual: str | None) -> str:
    """Say what follows from a topic's having the value `actual`, where `wanted` was refused."""
    if actual == wanted:
        return "The cluster's own value is the same, so nothing changes."
    if actual is None:
        risk = " Acknowledged records can be lost unless the service works that way." if key in _PROMISED else ""
        return f"Kafka does not say what value applies.{risk}"
    follows = {
        "max.message.bytes": "A larger state or record raises StateTooLarge. `safepoint doctor` gives the limit.",
        "index.interval.bytes": "Writes are a little slower.",
        "message.timestamp.type": "Records expire by their writers' clocks, so keep those right.",
        "retention.bytes": "A partition that outgrows this drops its oldest records early.",
        "retention.ms": "That bounds the longest outage of a consumer, and how soon erased content leaves the log.",
        "segment.ms": "Erased content can stay in the log for that long after its retention.",
        "min.insync.replicas": "Writes stop while fewer replicas than that are in sync, as during a restart.",
        "flush.messages": "Two replicas must acknowledge instead, so writes stop while a broker restarts.",
    }
    return f"It is {actual}. {follows.get(key, '')}".strip()
