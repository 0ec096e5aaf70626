"""Judges Kafka and the namespace's topics."""

from collections.abc import Iterator
from dataclasses import replace

from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.size_limits import is_event_hubs, value_bytes_max
from safepoint.adapters.kafka.survey import Survey, TopicState
from safepoint.adapters.kafka.topic_configs import DAY_MS, RETENTION_DAYS, SYNCED_TOPICS
from safepoint.core.limits import MESSAGE_BYTES_MAX, MESSAGE_BYTES_MIN, RECORD_BYTES_MAX, record_bytes_within
from safepoint.core.ports import Topic
from safepoint.settings import Settings
from safepoint.tools.doctor.finding import Finding, duration

_PRODUCE_VERSION_WITH_ZSTD = 7


def judge_kafka(settings: Settings, survey: Survey) -> list[Finding]:
    findings = [Finding("kafka", "ok", f"{survey.brokers} broker(s) at {settings.kafka}.")]
    if survey.produce_version < _PRODUCE_VERSION_WITH_ZSTD and not is_event_hubs(settings):
        findings.append(Finding("kafka", "problem", "A broker is older than 2.1, so it has no zstd.", "Upgrade Kafka."))
    if missing := [topic_name(settings, topic) for topic in Topic if topic not in survey.topics]:
        fix = "Check SAFEPOINT_NAMESPACE and this user's right to describe them, or run `safepoint migrate`."
        findings.append(Finding("topics", "problem", f"Missing: {', '.join(missing)}.", fix))

    # A finding that several topics share is reported once.
    alike: dict[Finding, list[str]] = {}
    for topic, state in survey.topics.items():
        for finding in (
            *_replication(state),
            *_syncing(topic, state),
            *_size(settings, state),
            *_configuration(topic, state),
        ):
            alike.setdefault(finding, []).append(state.name)
    for finding, names in alike.items():
        which = "Every topic" if len(names) == len(Topic) else ", ".join(names)
        findings.append(replace(finding, message=f"{which}: {finding.message}"))
    if not missing and not alike:
        partitions = survey.topics[Topic.CHECKPOINTS].partitions
        findings.append(Finding("topics", "ok", f"{len(Topic)} topics, with runs on {partitions} partitions."))
    return findings


def _alter(name: str, value: object) -> str:
    return f"Run `kafka-configs.sh --bootstrap-server BROKER --alter --topic TOPIC --add-config {name}={value}`."


def _replication(state: TopicState) -> Iterator[Finding]:
    required = int(state.config.get("min.insync.replicas", 1))
    if required > state.replicas:
        message = f"min.insync.replicas is {required}, which {state.replicas} replica(s) can never meet."
        yield Finding("topics", "problem", message, _alter("min.insync.replicas", min(2, state.replicas)))
    elif state.replicas == required == 2:
        fix = "Set flush.messages=1 on the topic, and then min.insync.replicas=1. Or add a third replica."
        yield Finding("topics", "warning", "both replicas must acknowledge, so a broker's restart stops writes.", fix)
    elif state.replicas < 3:
        fix = "In production, run three brokers and add replicas with `kafka-reassign-partitions.sh`."
        risk = "too few to ride out a broker's loss" if state.replicas == 1 else "so a restart leaves only one copy"
        yield Finding("topics", "warning", f"{state.replicas} replica(s), {risk}.", fix)
    elif required < 2:
        message = "min.insync.replicas is 1, so a failover can lose acknowledged records."
        yield Finding("topics", "problem", message, _alter("min.insync.replicas", 2))
    elif required == state.replicas:
        message = f"min.insync.replicas is {required} of {state.replicas}, so one broker's restart stops writes."
        yield Finding("topics", "warning", message, _alter("min.insync.replicas", state.replicas - 1))

    fix = "Bring back the brokers that are down or behind."
    if state.in_sync < min(required, state.replicas):
        yield Finding("topics", "problem", f"a partition has {state.in_sync} in sync, so it takes no writes.", fix)
    elif state.in_sync < state.replicas:
        yield Finding("topics", "warning", f"a partition has only {state.in_sync} of {state.replicas} in sync.", fix)


def _syncing(topic: Topic, state: TopicState) -> Iterator[Finding]:
    one_acknowledges = state.replicas == 1 or (state.replicas == 2 and state.config.get("min.insync.replicas") == "1")
    if one_acknowledges and topic in SYNCED_TOPICS and state.config.get("flush.messages", "1") != "1":
        message = "neither replicated nor synced to disk, so a power cut can lose acknowledged records."
        yield Finding("topics", "problem", message, "Run `safepoint migrate`, which sets flush.messages=1.")


def _size(settings: Settings, state: TopicState) -> Iterator[Finding]:
    cap = state.config.get("max.message.bytes")
    plain, encrypted = (
        record_bytes_within(value_bytes_max(settings, cap), is_encrypted=each) for each in (False, True)
    )
    if encrypted < RECORD_BYTES_MAX:
        size = int(cap or MESSAGE_BYTES_MAX)
        message = f"a record may have only {encrypted:,} bytes, or {plain:,} unencrypted. More is StateTooLarge."
        fix = _alter("max.message.bytes", MESSAGE_BYTES_MAX) if size < MESSAGE_BYTES_MAX else "Keep states small."
        yield Finding("topics", "problem" if size < MESSAGE_BYTES_MIN else "warning", message, fix)


def _configuration(topic: Topic, state: TopicState) -> Iterator[Finding]:
    """Judge a topic's settings. A Kafka-compatible service may leave some out, and those are not judged."""
    config = state.config
    if "compact" in config.get("cleanup.policy", ""):
        message = "compaction is on, which deletes all but the last record of each run."
        yield Finding("topics", "problem", message, _alter("cleanup.policy", "delete"))
    if config.get("unclean.leader.election.enable") == "true":
        message = "a replica that lacks acknowledged records may become the leader."
        yield Finding("topics", "problem", message, _alter("unclean.leader.election.enable", "false"))
    if config.get("message.timestamp.type") == "CreateTime":
        message = "records expire by their writer's clock, which may be wrong."
        yield Finding("topics", "warning", message, _alter("message.timestamp.type", "LogAppendTime"))
    if int(config.get("retention.bytes", -1)) >= 0:
        message = "retention is limited by size, so a busy day can drop records before they are read."
        yield Finding("topics", "warning", message, _alter("retention.bytes", -1))

    usual = RETENTION_DAYS[topic] * DAY_MS
    if (kept := int(config.get("retention.ms", usual))) < 0:
        message = "records are kept for ever, so erased customers never leave the log."
        yield Finding("topics", "warning", message, _alter("retention.ms", usual))
    elif kept < usual:
        message = f"records are kept for only {duration(kept / 1000)}. A longer outage or an older snapshot loses some."
        yield Finding("topics", "warning", message, _alter("retention.ms", usual))
