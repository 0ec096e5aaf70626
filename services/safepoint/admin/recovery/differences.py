"""Lists the runs and profiles that differ between two stores."""

from collections.abc import AsyncIterator
from typing import Literal

from pydantic import BaseModel, Field

from safepoint.adapters.postgres.copies import Fingerprint, fingerprints, is_same_database
from safepoint.adapters.postgres.database import Database
from safepoint.core.errors import ConfigError
from safepoint.core.log.records import Status
from safepoint.settings import Settings

Change = Literal["new", "changed", "gone", "inconsistent"]


class Extent(BaseModel):
    status: Status
    records: int


class Difference(BaseModel):
    kind: Literal["run", "profile"]
    tenant: str
    id: str = Field(description="Of the run, or of the profile's customer.")
    change: Change = Field(description="From the copy to the live store.")
    then: Extent | None
    now: Extent | None


async def differences(live: Settings, restored: Settings) -> AsyncIterator[Difference]:
    if await is_same_database(live, restored):
        raise ConfigError("--copy and SAFEPOINT_POSTGRES_URL are the same database. Give the copy's URL as --copy.")
    async with Database(restored) as past, Database(live) as present:
        for kind in ("run", "profile"):
            async for then, now in _paired(fingerprints(past, kind), fingerprints(present, kind)):
                if then != now and (either := then or now):
                    names = {"kind": kind, "tenant": either.tenant, "id": either.id}
                    yield Difference(**names, change=_change(then, now), then=_extent(then), now=_extent(now))


async def _paired(
    lefts: AsyncIterator[Fingerprint], rights: AsyncIterator[Fingerprint]
) -> AsyncIterator[tuple[Fingerprint | None, Fingerprint | None]]:
    left, right = await anext(lefts, None), await anext(rights, None)
    while left or right:
        key = min(each.key for each in (left, right) if each)
        then, now = (each if each and each.key == key else None for each in (left, right))
        yield then, now
        left = await anext(lefts, None) if then else left
        right = await anext(rights, None) if now else right


def _change(then: Fingerprint | None, now: Fingerprint | None) -> Change:
    if then is None or now is None:
        return "gone" if then else "new"
    # With no further record and no deletion, the same log must have given the same rows.
    if then.head and now.head and (now.head.removals, now.head.records) <= (then.head.removals, then.head.records):
        return "inconsistent"
    return "changed"


def _extent(found: Fingerprint | None) -> Extent | None:
    return Extent(status=found.head.status, records=found.head.records) if found and found.head else None
