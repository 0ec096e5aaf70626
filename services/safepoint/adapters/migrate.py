"""Creates what a namespace needs. Safe to run again, and from several processes at once."""

from safepoint.adapters.kafka.topics import create_topics
from safepoint.adapters.postgres.schema import migrate_schema
from safepoint.settings import Settings


async def migrate(settings: Settings, *, partitions: int = 12) -> list[str]:
    """Returns what was created. `partitions` counts only the first time: a run's place depends on it."""
    topics, counts = await create_topics(settings, partitions)
    migrations = await migrate_schema(settings, counts)
    return [f"topic {name}" for name in topics] + [f"migration {name}" for name in migrations]
