"""How far the notifier has come in one partition, and how that is stored in its consumer group.

The committed offset is that of the oldest post that waits, so the group's lag is true, and a notifier that knows
nothing more loses nothing. The commit's metadata says which routes are behind, so that the others repeat nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

from safepoint.core.names import key_of
from safepoint.pipeline.notifier.settings import Route

# Kafka takes 4,096 characters of metadata. Each of these needs 25 at most.
_LISTED_MAX = 150
_ID_CHARS = 8


class _Metadata(BaseModel):
    """What a commit's metadata stores. Each offset in it is relative to the committed offset."""

    routes: str  # A hash of them all.
    read: NonNegativeInt
    behind: dict[str, NonNegativeInt]


@dataclass(slots=True)
class Progress:
    read: int  # The messages before this offset have been posted, unless their route is behind.
    behind: dict[Route, int] = field(default_factory=dict)  # The offset from which each has posts that wait.

    def as_commit(self, routes: Collection[Route]) -> tuple[int, str]:
        """Return the offset and the metadata to commit. Routes that do not fit make others repeat posts."""
        behind = sorted(self.behind.items(), key=lambda each: each[1])
        first = behind[0][1] if behind else self.read
        read = behind[_LISTED_MAX][1] if len(behind) > _LISTED_MAX else self.read
        listed = {_id_of(route): offset - first for route, offset in behind[:_LISTED_MAX]}
        return first, _Metadata(routes=_id_of(*routes), read=read - first, behind=listed).model_dump_json()

    @classmethod
    def of_commit(cls, offset: int, metadata: str, routes: Collection[Route]) -> Self:
        try:
            stored = _Metadata.model_validate_json(metadata.partition("\n")[0])  # A note of a pause may follow.
        except ValidationError:  # An operator, or release 0.1.0, committed a plain offset.
            return cls(offset)
        progress, routes_changed = cls(offset + stored.read), stored.routes != _id_of(*routes)
        for route in routes:
            # A tenant's new route takes over the tenant's posts that waited on the shared one.
            names = map(_id_of, (route, route.shared) if routes_changed else (route,))
            if starts := [stored.behind[name] for name in names if name in stored.behind]:
                progress.behind[route] = offset + min(starts)
        return progress


def _id_of(*routes: Route) -> str:
    return key_of(*sorted(f"{route.event}/{route.tenant or ''}" for route in routes))[:_ID_CHARS]
