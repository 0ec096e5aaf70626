"""Findings about servers that the tests cannot cheaply run, provoked with what those servers would report."""

import math

import pytest

from safepoint.adapters.kafka.lag import Lag
from safepoint.adapters.kafka.survey import Survey, TopicState
from safepoint.adapters.postgres.database import migration_names
from safepoint.adapters.redis.topology import Mode
from safepoint.core.ports import Topic
from safepoint.settings import Settings
from safepoint.tools.doctor.examine import judge_transport
from safepoint.tools.doctor.postgres import Server, judge_postgres
from safepoint.tools.doctor.progress import judge_lag
from safepoint.tools.doctor.redis import judge_redis
from safepoint.tools.doctor.topics import judge_kafka

WEEK = 7 * 86_400


def complaints(findings):
    return [f"{each.level} {each.message}" for each in findings if each.level != "ok" and each.fix]


def cluster(replicas=3, in_sync=3, required=2, produce_version=12):
    config = {"min.insync.replicas": str(required)}
    return Survey(3, produce_version, {each: TopicState(each, 12, replicas, in_sync, config) for each in Topic})


@pytest.mark.parametrize(
    ("survey", "expected"),
    [
        (cluster(produce_version=6), "problem A broker is older than 2.1"),
        (cluster(required=1), "problem Every topic: min.insync.replicas is 1"),
        (cluster(required=3), "warning Every topic: min.insync.replicas is 3 of 3"),
        (cluster(in_sync=2), "warning Every topic: a partition has only 2 of 3 in sync"),
        (cluster(in_sync=1), "problem Every topic: a partition has 1 in sync"),
        (cluster(replicas=2, in_sync=2), "warning Every topic: both replicas must acknowledge"),
    ],
)
def test_kafka(survey, expected):
    assert complaints(judge_kafka(Settings(), cluster())) == []
    (found,) = complaints(judge_kafka(Settings(), survey))
    assert found.startswith(expected)


def test_old_servers_and_a_redis_cluster():
    valkey = {"redis_version": "7.2.4", "valkey_version": "9.0.0"}
    assert [each.message for each in judge_redis(Settings(), Mode.SINGLE, {"a:1": valkey})] == ["Valkey 9.0.0 at a:1."]
    large = valkey | {"used_memory": str(2**31), "slave0": "state=online,offset=1,lag=0"}
    alone, no_room = complaints(judge_redis(Settings(), Mode.CLUSTER, {"a:1": valkey, "b:1": large}))
    assert alone.startswith("warning The primary at a:1 has no replica")
    assert no_room.startswith("warning The primary at b:1 uses 2,048 MiB, which leaves no room for hot copies")
    (old,) = complaints(judge_postgres(Settings(), Server("db:5432", 13), set(migration_names())))
    assert old == "warning safepoint is made for Postgres 14 or later."


@pytest.mark.parametrize(
    ("seconds", "retention", "expected"),
    [
        (59, WEEK, []),
        (60, math.inf, ["warning The gate is 1,200 record(s) and 60 s behind on claims."]),
        (900, WEEK, ["problem The gate is 1,200 record(s) and 15 minutes behind on claims."]),
        (50, 100, ["problem The gate is 1,200 record(s) and 50 s behind on claims. Kafka drops them after 100 s."]),
    ],
)
def test_lag(seconds, retention, expected):
    assert complaints(judge_lag([Lag("gate", Topic.CLAIMS, 1200, seconds, retention)], {"gate": 1})) == expected


def test_only_connections_that_leave_the_machine_need_tls():
    def warnings(**settings):
        return complaints(judge_transport(Settings(**settings)))

    assert warnings(kafka="[::1]:9092", redis_url="unix:///redis", postgres_url="postgresql:///db") == []
    kafka, postgres = "localhost:9092, kafka.invalid:9092", "postgresql://db.invalid/db?sslmode="
    assert len(warnings(kafka=kafka, redis_url="redis://redis.invalid", postgres_url=f"{postgres}require")) == 3
    secure = {"kafka_tls": True, "redis_url": "rediss://redis.invalid", "postgres_url": f"{postgres}verify-full"}
    assert warnings(kafka=kafka, **secure) == []
