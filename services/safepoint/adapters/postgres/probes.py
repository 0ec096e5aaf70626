"""The queries of monitoring, which cover all tenants at once."""

from safepoint.adapters.postgres.database import Database, migration_names
from safepoint.core.log.head import ReviewKind
from safepoint.core.times import microseconds

# An effect that has run for this long has most likely lost its owner, though no successor has said so yet.
_RUNNING_SECONDS_MAX = 3600


class Probes(Database):
    async def missing_migrations(self) -> list[str]:
        applied = {name for (name,) in await self.fetch("applied_migrations")}
        return [name for name in migration_names() if name not in applied]

    async def open_reviews(self, now: int) -> dict[ReviewKind, tuple[int, float]]:
        """Return, for each kind of review, how many are open and the age in seconds of the oldest."""
        rows = await self.fetch("review_backlog", now)
        found = {ReviewKind(kind): (count, max(0, now - since) / 1e6) for kind, count, since in rows}
        return dict.fromkeys(ReviewKind, (0, 0.0)) | found

    async def effects_in_doubt(self, now: int) -> dict[str, int]:
        """Count the effects in doubt by what they wait for: their run's next try, or a person."""
        rows = await self.fetch("effects_in_doubt", now - microseconds(_RUNNING_SECONDS_MAX))
        return {"retry": 0, "person": 0} | dict(map(tuple, rows))

    async def messages_waiting(self, now: int, limit: int) -> dict[str, tuple[int, float]]:
        """Return the number of unanswered messages and the oldest's age, for the conversations furthest behind."""
        rows = await self.fetch("message_backlog", limit)
        return {name: (count, max(0, now - since) / 1e6) for name, count, since in rows}
