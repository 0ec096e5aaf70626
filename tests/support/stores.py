"""Looks at the servers, and damages a namespace, behind the product's back."""

import contextlib

import asyncpg
import redis.asyncio
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.common.scanning import whole_topic


@contextlib.asynccontextmanager
async def redis_of(settings):
    async with redis.asyncio.from_url(settings.redis_url) as connection:
        yield connection


async def redis_keys(settings, *, with_owners=False):
    """Each of the namespace's keys, with its time to live in milliseconds. The register of owners is of no run."""
    async with redis_of(settings) as connection:
        keys = [key async for key in connection.scan_iter(f"{settings.namespace}:*", 1000)]
        return {key: await connection.pttl(key) for key in keys if with_owners or b"{owners}" not in key}


async def wipe_redis(settings):
    async with redis_of(settings) as connection:
        if keys := await redis_keys(settings, with_owners=True):
            await connection.delete(*keys)


async def sql(settings, query, *arguments):
    connection = await asyncpg.connect(settings.postgres_url, server_settings={"search_path": settings.namespace})
    try:
        return await connection.fetch(query, *arguments)
    finally:
        await connection.close()


async def count_rows(settings, table):
    return (await sql(settings, f"SELECT count(*) FROM {table}"))[0][0]


async def messages_of(settings, topic):
    log = KafkaLog(settings)
    try:
        return [message async for message in whole_topic(log, topic)]
    finally:
        await log.close()


async def trim_log(settings, topic):
    """As if the retention had passed."""
    log, admin = KafkaLog(settings), AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    try:
        await admin.start()
        for partition in range(await log.partitions(topic)):
            _, end = await log.bounds(topic, partition)
            await admin.delete_records(
                {TopicPartition(f"{settings.namespace}.{topic}", partition): RecordsToDelete(end)}
            )
    finally:
        await admin.close()
        await log.close()


@contextlib.asynccontextmanager
async def crashing(sp, run_id, **options):
    """Like `sp.run`, but the block ends as a kill would end it. The lease goes at once, to save the wait."""
    holder = sp.run(run_id, **options)
    run = await holder.__aenter__()
    try:
        yield run
    finally:
        run._opened.close()
        run._opened.abandon_effects()
        await run._opened._writer.backend.hot.release(run._opened._writer._lease)
