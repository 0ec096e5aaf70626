"""Keeps the number of partitions that each topic began with, in the name of an empty topic.

    NAMESPACE.partitions.checkpoints-12.steps-12.dead-letters-1 ...

A key's partition follows from that number. Kafka lets an operator add partitions and never removes one, so every
process goes by the recorded number, and the added partitions stay empty.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from safepoint.adapters.kafka.common import topic_name
from safepoint.core.errors import ConfigError
from safepoint.core.ports import Topic
from safepoint.settings import Settings

Counts = Mapping[Topic, int]


def marker_prefix(settings: Settings) -> str:
    return f"{settings.namespace}.partitions."


def marker_name(settings: Settings, counts: Counts) -> str:
    return marker_prefix(settings) + ".".join(f"{topic}-{counts[topic]}" for topic in Topic)


def recorded_counts(settings: Settings, topics: Iterable[str]) -> dict[Topic, int]:
    """Return the counts that these topics' names record, but for any on which two of them disagree."""
    prefix, found = marker_prefix(settings), defaultdict[str, set[int]](set)
    for marker in topics:
        for part in marker.removeprefix(prefix).split(".") if marker.startswith(prefix) else ():
            name, _, count = part.rpartition("-")
            if count.isdecimal() and int(count):
                found[name].add(int(count))
    return {topic: min(found[topic]) for topic in Topic if len(found[topic]) == 1}


def counts_to_record(actual: Counts, recorded: Counts, in_postgres: Counts) -> dict[Topic, int]:
    """Return each topic's count. Where none is recorded, Postgres knows it, if the namespace was ever migrated.

    Postgres has offsets of only some topics. The others were made together with `checkpoints`.
    """
    known = {**in_postgres, **recorded, Topic.ACCESS: 1}
    usual = known.get(Topic.CHECKPOINTS)
    return {topic: min(count, known.get(topic, usual or count)) for topic, count in actual.items()}


def count_problem(settings: Settings, recorded: Counts, actual: Counts) -> ConfigError | None:
    """Return the error to raise if a key's partition cannot be worked out, and otherwise None."""
    for topic, count in actual.items():
        if topic not in recorded:
            return ConfigError(
                f"Kafka has no record of how many partitions {topic_name(settings, topic)} began with, so a record "
                "could go to the wrong one. Nothing was written. Run `safepoint migrate`, which makes that record."
            )
        if count < recorded[topic]:
            return ConfigError(
                f"{topic_name(settings, topic)} has {count} partitions, and began with {recorded[topic]}, so it was "
                f"made again. Nothing was written. Give it {recorded[topic]}, and see docs/operations/recovery.md."
            )
    return None
