"""Creates and upgrades a namespace's tables, in one transaction."""

from safepoint.adapters.postgres.database import Database, migration_names, sql
from safepoint.core.ports import STORED_TOPICS, Topic
from safepoint.settings import Settings

_SECONDS = 600


async def migrate_schema(settings: Settings, partitions: dict[Topic, int]) -> list[str]:
    """Apply the migrations that are new, and return their names."""
    applied = []
    async with Database(settings) as database, database.connection(_SECONDS) as connection, connection.transaction():
        await connection.execute(database.query("begin_migration"))
        for name in migration_names():
            if await connection.fetchval(database.query("record_migration"), name):
                await connection.execute(sql(settings.namespace, f"migrations/{name}"))
                applied.append(name)
        for topic in STORED_TOPICS:
            await connection.execute(database.query("seed_offsets"), topic.value, partitions[topic])
    return applied
