"""Saves a namespace as one file, and loads it again. `python -m tests.compatibility.stored VERSION` makes new ones."""

import asyncio
import base64
import json
import secrets
import sys
import tempfile
from pathlib import Path

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.postgres import database
from safepoint.adapters.redis.commands import Commands
from safepoint.adapters.redis.hot import RedisHotTier
from safepoint.admin.id_secret import store_id_secret
from safepoint.admin.migrate import migrate
from safepoint.common.keyring import load_keyring
from safepoint.core.conversation.id_secret import _masked, unwrap_id_secret
from safepoint.core.names import RunRef
from safepoint.core.ports import STORED_TOPICS, Lease, Topic
from safepoint.local import Stack
from safepoint.settings import Settings
from tests.compatibility import story
from tests.conftest import _drop_namespace
from tests.support.stores import messages_of, redis_of, sql

FOLDER = Path(__file__).with_name("namespaces")
_HOT = RunRef("default", "hot").key


def settings_for(settings, kind, archive):
    keys = story.KEYS[kind] or "off"
    return Settings(**settings.model_dump() | {"encryption_keys": keys, "archive_url": str(archive)})


def _objects_of(settings):
    return Path(settings.archive_url, settings.namespace)


async def save(settings):
    tables = await sql(settings, "SELECT tablename FROM pg_tables WHERE schemaname = $1 ORDER BY 1", settings.namespace)
    async with redis_of(settings) as redis:
        hot_copy = await redis.hget(Commands(settings).key(_HOT, "hot"), "copy")
    objects = _objects_of(settings)
    return {
        "namespace": settings.namespace,
        "messages": [
            {
                "topic": topic.value,
                "partition": each.partition,
                "offset": each.offset,
                "key": each.key.decode(),
                "headers": {name: value.decode() for name, value in each.headers},
                "value": each.value.decode(),
            }
            for topic in Topic
            for each in await messages_of(settings, topic)
        ],
        "rows": {
            table: [json.loads(row) for (row,) in await sql(settings, f"SELECT row_to_json(t) FROM {table} t")]
            for (table,) in tables
        },
        "hot_copy": hot_copy.decode(),
        "archive": {
            path.relative_to(objects).as_posix(): base64.b64encode(path.read_bytes()).decode()
            for path in objects.rglob("*.zst")
        },
    }


async def load_log(settings, stored):
    """Each record must land where it was, or the rows' offsets and a run's order would be lost."""
    log = KafkaLog(settings)
    try:
        for each in stored["messages"]:
            topic, key = Topic(each["topic"]), each["key"].encode()
            headers = [(name, value.encode()) for name, value in each["headers"].items()]
            place = await log.partition_of(topic, key), await log.append(topic, key, each["value"].encode(), headers)
            assert place == (each["partition"], each["offset"])
    finally:
        await log.close()


def load_archive(settings, stored):
    for name, content in stored["archive"].items():
        path = _objects_of(settings) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(content))


async def load_rows(settings, stored):
    """Into tables as the writing version made them. Load the log first."""
    rows = stored["rows"]
    scripts = ["queries/begin_migration.sql", *sorted(f"migrations/{each['name']}" for each in rows["migrations"])]
    postgres = database.Database(settings)
    try:
        async with postgres.connection(60) as connection:
            await connection.execute(f'DROP SCHEMA "{settings.namespace}" CASCADE')
            for script in scripts:
                await connection.execute(database.sql(settings.namespace, script))
            # As in a restore, the rows that a trigger made are among those loaded.
            await connection.execute("SET session_replication_role = replica")
            for name, content in rows.items():
                table = f'"{settings.namespace}".{name}'
                source = f"SELECT * FROM json_populate_recordset(NULL::{table}, $1)"
                await connection.execute(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE {source}", json.dumps(content))
    finally:
        await postgres.close()
    await sql(settings, "SELECT setval(pg_get_serial_sequence('marks', 'number'), max(number)) FROM marks")
    # Kafka stamps a record when it takes it, and Postgres knows its own log by that stamp.
    for topic in STORED_TOPICS:
        for partition, at in {each.partition: each.at for each in await messages_of(settings, topic)}.items():
            await sql(
                settings, "UPDATE offsets SET last_at = $3 WHERE (topic, partition) = ($1, $2)", topic, partition, at
            )


async def load_id_secret(settings, stored):
    """The secret that hashes conversations' ids is wrapped for one namespace's name, so wrap it for this one's."""
    keys = load_keyring(settings)
    if keys and (rows := stored["rows"].get("id_secrets")):
        secret = unwrap_id_secret(keys, stored["namespace"], [row["wrapped"] for row in rows])
        wrapped = f"{keys.label}.{_masked(keys, keys.label, settings.namespace, secret)}"
        await sql(settings, "UPDATE id_secrets SET wrapped = $1", wrapped)
        await store_id_secret(settings)


async def load_hot_copy(settings, stored):
    """By a release, as a copy is good only on the Redis that it was left in."""
    hot, lease = RedisHotTier(settings), Lease(_HOT, secrets.token_hex(16))
    try:
        await hot.acquire(lease)
        await hot.release(lease, stored["hot_copy"].encode())
    finally:
        await hot.close()


async def make(path, kind):
    fresh = Stack().settings(namespace=f"stored_{secrets.token_hex(6)}", lease_seconds=30, timeout_seconds=20)
    try:
        with tempfile.TemporaryDirectory() as archive:
            settings = settings_for(fresh, kind, archive)
            await migrate(settings, partitions=story.PARTITIONS)
            await story.play(settings)
            stored = await save(settings)
            async with story.patient_client(settings) as sp:
                stored["seen"] = await story.look(sp)
    finally:
        await _drop_namespace(fresh)
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    for each in story.KEYS:
        asyncio.run(make(FOLDER / sys.argv[1] / f"{each}.json", each))
