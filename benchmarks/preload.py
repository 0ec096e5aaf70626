"""Bulk data, made cheaply: records sealed without a client, and rows copied inside Postgres."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from aiokafka import AIOKafkaProducer

from benchmarks.contenders.base import new_id
from benchmarks.contenders.ours import DURABLE
from benchmarks.deployment import PARTITIONS, Deployment
from benchmarks.workload import message, text
from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.log import partition_for
from safepoint.adapters.servers import system_clock
from safepoint.core.customers.contacts import CONTACT_STARTED
from safepoint.core.customers.profiles import customer_key, seal_profile
from safepoint.core.log.codec import seal
from safepoint.core.log.keys import NO_KEYS
from safepoint.core.log.records import Kind
from safepoint.core.names import DEFAULT_TENANT, RunRef
from safepoint.core.ports import Topic
from safepoint.settings import Settings

Keyed = tuple[bytes, bytes]

CUSTOMERS = 12_000
_LIVE_RUNS = 1000
_RECORDS_PER_RUN = 40
# Near what a busy client sends. Consumers bound a fetch by its compressed size.
_BATCH_BYTES = 64 * 1024


def _new_runs(count: int) -> list[RunRef]:
    return [RunRef(DEFAULT_TENANT, new_id()) for _ in range(count)]


def _sealed(ref: RunRef, kind: Kind, event: str, content: dict[str, Any], **fields: Any) -> Any:
    return seal(ref, kind, system_clock(), {"salt": ref.key[:20], **content}, NO_KEYS, {"event": event, **fields})


def checkpoints(count: int) -> Iterator[Keyed]:
    """Valid chains, of a thousand runs at a time that take turns to add a message."""

    def endless() -> Iterator[Keyed]:
        patches = itertools.cycle([[{"op": "add", "path": "/messages/-", "value": message(n)}] for n in range(601)])
        while True:
            runs, heads = _new_runs(_LIVE_RUNS), [None] * _LIVE_RUNS
            for turn, (index, ref) in itertools.product(range(_RECORDS_PER_RUN), enumerate(runs)):
                patch = next(patches)
                if turn == 0:
                    content = {"snapshot": {"state": {"messages": [patch[0]["value"]]}, "journal": {}}}
                    record = _sealed(ref, Kind.CHECKPOINT, DURABLE, content, snapshot=True)
                else:
                    record = _sealed(ref, Kind.CHECKPOINT, DURABLE, {"patch": patch}, parent=heads[index])
                heads[index] = record.id
                yield ref.key.encode(), record.raw

    return itertools.islice(endless(), count)


def claims(count: int) -> Iterator[Keyed]:
    """The gate keeps no state, so a thousand claims in rotation cost it what distinct ones would."""

    def one(number: int, ref: RunRef) -> Keyed:
        evidence = [{"source": "transcript", "excerpt": text(200 * number, 200)}]
        content = {"data": {"value": "lost_card", "confidence": 0.95, "evidence": evidence}}
        return ref.key.encode(), _sealed(ref, Kind.CLAIM, "claim_made", content, name="intent", confidence=0.95).raw

    return itertools.islice(itertools.cycle(itertools.starmap(one, enumerate(_new_runs(_LIVE_RUNS)))), count)


def handoffs(count: int) -> Iterator[Keyed]:
    for number, ref in enumerate(_new_runs(count)):
        briefing = {"name": "billing", "summary": text(300 * number, 300), "customer": None, "facts": {}}
        content = {"data": briefing | {"open_effects": [], "in_doubt_effects": []}}
        yield ref.key.encode(), _sealed(ref, Kind.HANDOFF, "handed_off", content, name="billing").raw


def phone_number(customer: int) -> str:
    return f"+1415{2_000_000 + customer}"


def profiles(count: int) -> Iterator[Keyed]:
    for number in range(count):
        customer, fields = f"c{number}", {"notes": text(300 * number, 300)}
        profile = seal_profile(NO_KEYS, DEFAULT_TENANT, customer, system_clock(), [phone_number(number)], fields)
        yield customer_key(DEFAULT_TENANT, customer).encode(), profile


def contacts(count: int) -> Iterator[Keyed]:
    """From the customers of `profiles` in rotation."""
    event = {"specversion": "1.0", "source": "/bench", "type": CONTACT_STARTED}
    for number in range(count):
        address = phone_number(number % CUSTOMERS)
        data = {"contact_id": str(number), "customer_address": address}
        yield address.encode(), orjson.dumps(event | {"id": str(number), "data": data})


async def send(settings: Settings, topic: Topic, messages: Iterable[Keyed]) -> None:
    name = topic_name(settings, topic)
    options = {"compression_type": "zstd", "max_batch_size": _BATCH_BYTES, "enable_idempotence": True}
    async with AIOKafkaProducer(bootstrap_servers=settings.kafka, **options) as producer:
        batches, acks = [producer.create_batch() for _ in range(PARTITIONS)], []
        for key, value in messages:
            partition = partition_for(key, PARTITIONS)
            while batches[partition].append(key=key, value=value, timestamp=None) is None:
                acks.append(await producer.send_batch(batches[partition], name, partition=partition))
                batches[partition] = producer.create_batch()
        for partition, batch in enumerate(batches):
            if batch.record_count():
                acks.append(await producer.send_batch(batch, name, partition=partition))
        for ack in acks:
            await ack


# What differs in the nth copy of a row. Copied runs are older and copied reviews younger, so real ones list first.
_COPIES = {
    "runs": {
        "key": "md5(key::text || n)::uuid",
        "id": "id || '-' || n",
        "customer": "customer || '-' || n",
        "created_at": "created_at - n * 60000000::bigint",
    },
    "records": {"run": "md5(run::text || n)::uuid"},
    "reviews": {
        "id": "md5(id::text || n)::uuid",
        "run": "md5(run::text || n)::uuid",
        "since": "since + n * 60000000::bigint",
    },
}


async def multiply(deployment: Deployment, runs: int) -> None:
    """Copy the stored runs until there are `runs`. A copy fills tables and indexes as a run does, but cannot open."""
    postgres = deployment.postgres
    copies = runs // await postgres.fetchval("SELECT count(*) FROM runs") - 1
    for table, changed in _COPIES.items():
        names = [each.name for each in (await postgres.prepare(f"SELECT * FROM {table}")).get_attributes()]
        columns = ", ".join(changed.get(name, name) for name in names)
        await postgres.execute(f"INSERT INTO {table} SELECT {columns} FROM {table}, generate_series(1, $1) n", copies)
        # Now, so that Postgres does not do it while something is being timed.
        await postgres.execute(f"VACUUM ANALYZE {table}")
    await postgres.execute("CHECKPOINT")
