"""Compares Postgres and the consumers with the log."""

from collections.abc import Iterator, Mapping, Sequence

from safepoint.adapters.frozen import READ_ONLY, is_frozen
from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.lag import Lag, LagReader
from safepoint.adapters.kafka.pauses import Paused, paused_partitions
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import running_copies
from safepoint.common.continuity import find_gaps
from safepoint.core.ports import Backend, Topic
from safepoint.settings import Settings
from safepoint.tools.doctor.finding import Finding, duration

_LATE_SECONDS = 60
_STOPPED_SECONDS = 15 * 60
_RETENTION_SHARE = 0.5
_CONSEQUENCES = {
    "persister": "lists and the review queue go stale, workers find no new runs, and idle conversations do not end",
    "gate": "claims get no verdict",
    "hydrator": "no context is staged",
    "tracer": "no spans are exported",
    "notifier": "the contact centre is not told of handoffs, reviews or replies",
}


async def check_offsets(settings: Settings, backend: Backend) -> list[Finding]:
    stored, findings = await backend.store.offsets(), []
    if is_frozen(stored):
        return [Finding("offsets", "problem", READ_ONLY, "See docs/operations/recovery.md.")]
    found, topics = await find_gaps(backend), (await survey(settings)).topics
    for topic in Topic:
        name, offsets = topic_name(settings, topic), {each: at for (of, each), at in stored.items() if of is topic}
        if not offsets:
            continue
        if (count := await backend.log.partitions(topic)) != len(offsets):
            message = f"{name} was made with {count} partitions, and this Postgres for {len(offsets)}."
            fix = "Check that both are this namespace's. If the topic was made again, see docs/operations/recovery.md."
            findings.append(Finding("offsets", "problem", message, fix))
            continue
        added = range(count, topics[topic].partitions)
        if added and any((await backend.log.ends(topic, added)).values()):
            message = f"{name} has records in partitions that were added to its first {count}. They are not stored."
            fix = "Upgrade every process of release 0.1.0, and check what its runs did since the partitions were added."
            findings.append(Finding("offsets", "problem", message, fix))
        if gaps := [gap.partition[1] for gap in found if gap.partition[0] is topic]:
            message = f"{name} does not hold the next record that Postgres needs, in partitions {sorted(gaps)}."
            fix = (
                "Restore a Postgres snapshot younger than the topic's retention. "
                "If there is none, or the topic was made again, see `safepoint recover accept-loss --dry-run`."
            )
            findings.append(Finding("offsets", "problem", message, fix))
    return findings or [Finding("offsets", "ok", "The log carries on from where Postgres is.")]


async def check_lag(settings: Settings, backend: Backend, *, with_postgres: bool) -> list[Finding]:
    stored, reader = await backend.store.offsets() if with_postgres else None, LagReader(settings)
    try:
        lags = await reader.lags(None if stored is None or is_frozen(stored) else stored)
    finally:
        await reader.close()
    copies = await running_copies(settings, (lag.consumer for lag in lags))
    in_time = Finding("lag", "ok", f"Under {_LATE_SECONDS} s for {', '.join(copies)}.")
    paused = await paused_partitions(settings, backend.log)
    return [*judge_copies(copies), *map(judge_pause, paused), *(list(judge_lag(lags, copies)) or [in_time])]


def judge_pause(paused: Paused) -> Finding:
    message = f"The {paused.consumer} is paused at {paused.id}, and the rest of that partition waits. {paused.cause}"
    fix = "Put the cause right, and it goes on by itself."
    if paused.consumer == "persister":
        fix += f" As a last resort: `safepoint paused skip {paused.id} --reason TEXT`."
    return Finding("paused", "problem", message, fix)


def judge_copies(copies: Mapping[str, int]) -> Iterator[Finding]:
    """Report the consumers that are not running. Lag cannot show this, as a quiet topic has none."""
    if running := [f"{name} ({count})" for name, count in copies.items() if count]:
        yield Finding("consumers", "ok", f"Running: {', '.join(running)}.")
    for name, count in copies.items():
        if not count:
            message = f"No {name} is running, so {_CONSEQUENCES[name]}."
            yield Finding("consumers", "warning", message, f"Start `safepoint serve {name}`, or `safepoint serve all`.")


def judge_lag(lags: Sequence[Lag], copies: Mapping[str, int]) -> Iterator[Finding]:
    for lag in lags:
        message = f"The {lag.consumer} is {lag.records:,} record(s) and {duration(lag.seconds)} behind on {lag.topic}."
        fix = (
            "It is running. Read its log, which says what it is retrying. If that is quiet, add a copy."
            if copies[lag.consumer]
            else f"Start `safepoint serve {lag.consumer}`."
        )
        if lag.records and lag.seconds >= lag.retention_seconds * _RETENTION_SHARE:
            message += f" Kafka drops them after {duration(lag.retention_seconds)}."
            yield Finding("lag", "problem", message, f"Raise the topic's retention.ms now. {fix}")
        elif lag.seconds >= _LATE_SECONDS:
            yield Finding("lag", "problem" if lag.seconds >= _STOPPED_SECONDS else "warning", message, fix)
