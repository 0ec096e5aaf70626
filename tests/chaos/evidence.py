"""Gathers what the checker compares: raw topic bytes, Postgres's rows, the ledger, the spans and what was told."""

import asyncio
import contextlib
import json
import re
import time
from dataclasses import dataclass, field

import asyncpg
from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.chaos.log_fold import fold
from tests.chaos.rig import PATIENCE_SECONDS

POSTGRES_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

_POLL_SECONDS = 0.25
_SKIP = re.compile(rb'\{"skip":(\d+),')


@dataclass
class Evidence:
    begun: list[str]
    key: bytes
    in_flight: set[str]  # The ids of records whose gateway was killed or frozen while they were on their way.
    log: list[bytes]  # The checkpoints topic, partition after partition.
    dead_letters: list[bytes]
    unstored: int  # Messages of the log that Postgres's offsets have not reached.
    records: list[dict]
    runs: list[dict]
    claims: list[dict]
    reviews: list[dict]
    told: list[dict]
    ledger: list[dict]
    spans: dict[str, tuple[str, str]]  # By checkpoint id: the run, and the span's name.
    webhooks: set[str]
    crashes: list[str]
    misplaced: int  # Messages in partitions that were added to the log.
    recoveries: list = field(default_factory=list)


@contextlib.asynccontextmanager
async def connect(rig):
    settings = {"search_path": rig.settings.namespace}
    postgres = await asyncpg.connect(
        rig.stack.postgres.failover_url,
        target_session_attrs="primary",
        server_settings=settings,
        command_timeout=PATIENCE_SECONDS,
    )
    try:
        yield postgres
    finally:
        postgres.terminate()


class _Topic:
    def __init__(self, consumer, name, left_out):
        self.ends, self._left_out = {}, left_out
        self._consumer, self._name, self._values = consumer, name, {}

    async def read(self):
        """From where it last stopped to the present end."""
        consumer = self._consumer
        async with asyncio.timeout(PATIENCE_SECONDS):
            partitions = [
                TopicPartition(self._name, each) for each in sorted(consumer.partitions_for_topic(self._name))
            ]
            consumer.assign(partitions)
            for partition in partitions:
                consumer.seek(partition, self.ends.get(partition.partition, 0))
            for partition, end in (await consumer.end_offsets(partitions)).items():
                values = self._values.setdefault(partition, [])
                while await consumer.position(partition) < end:
                    batch = await consumer.getmany(partition, timeout_ms=200)
                    values += [each.value for each in batch.get(partition, ()) if not self._left_out(each)]
                self.ends[partition.partition] = await consumer.position(partition)
        return [value for partition in partitions for value in self._values[partition]]


@contextlib.asynccontextmanager
async def _reading(rig, topic, left_out):
    name = f"{rig.settings.namespace}.{topic}"
    consumer = AIOKafkaConsumer(
        bootstrap_servers=rig.stack.settings().kafka,
        isolation_level="read_committed",
        auto_offset_reset="none",
        fetch_max_wait_ms=50,
    )
    try:
        await consumer.start()
        await consumer._client.set_topics([name])
        yield _Topic(consumer, name, left_out)
    finally:
        await consumer.stop()


async def stored_offsets(postgres):
    return dict(await postgres.fetch("SELECT partition, next_offset FROM offsets WHERE topic = 'checkpoints'"))


async def gather(rig, begun, in_flight=()):
    """Waits for the consumers to catch up. What they have not delivered by the deadline is missing."""
    deadline = time.monotonic() + rig.patience_seconds

    def is_skipped_or_a_skip(message):
        skip = _SKIP.match(message.value)
        return (message.partition, int(skip[1]) if skip else message.offset) in rig.unreadable

    def is_the_tracers_refusal(message):
        letter = json.loads(message.value)
        is_unreadable = letter["topic"] == "checkpoints" and (letter["partition"], letter["offset"]) in rig.unreadable
        return is_unreadable and letter["consumer"] == "tracer"

    async with _reading(rig, "checkpoints", is_skipped_or_a_skip) as topic, connect(rig) as postgres:
        while True:
            told = list(rig.told.catch_up().lines)
            ledger = [call.model_dump() for call in await rig.bank.ledger()]
            log = await topic.read()
            ends = {each: topic.ends[each] for each in range(rig.partitions)}
            await _wait_for_consumers(rig, postgres, ends, fold(log, rig.key).runs, deadline)
            async with postgres.transaction(isolation="repeatable_read", readonly=True):
                offsets = await stored_offsets(postgres)
                # A last repeat of a verdict may have come since the log was read.
                if any(offsets[each] > end for each, end in ends.items()) and time.monotonic() < deadline:
                    continue
                tables = {name: list(map(dict, await postgres.fetch(query))) for name, query in _TABLES.items()}
                break
    async with _reading(rig, "dead-letters", is_the_tracers_refusal) as dead_letters:
        return Evidence(
            begun=begun,
            key=rig.key,
            in_flight=set(in_flight),
            log=log,
            dead_letters=await dead_letters.read(),
            unstored=sum(max(0, end - offsets[each]) for each, end in ends.items()),
            told=told,
            ledger=ledger,
            spans={key: (span.run, span.name) for key, span in rig.collector.spans.copy().items()},
            webhooks=rig.webhooks.copy(),
            crashes=list(rig.fleet.crashes),
            misplaced=sum(topic.ends.values()) - sum(ends.values()),
            **tables,
        )


_TABLES = {
    "records": "SELECT runs.id AS run, body FROM records JOIN runs ON key = run ORDER BY key, depth, answer",
    "runs": "SELECT id, status, customer FROM runs",
    "claims": "SELECT replace(id::text, '-', '') AS id, run_id AS run, verdict FROM claims",
    "reviews": "SELECT replace(id::text, '-', '') AS id, run_id AS run, status FROM reviews",
}


async def _wait_for_consumers(rig, postgres, ends, runs, deadline):
    records = [record for run in runs.values() for record in run.accepted]
    spans = {record["id"] for record in records}
    handoffs = {record["id"] for record in records if record["kind"] == "handoff"}
    while time.monotonic() < deadline:
        offsets = await stored_offsets(postgres)
        spans = {each for each in spans if each not in rig.collector.spans}
        if not spans and handoffs <= rig.webhooks.copy() and all(offsets[each] >= end for each, end in ends.items()):
            return
        await asyncio.sleep(_POLL_SECONDS)
