"""The messages on the `access` topic that record who read runs' content in bulk."""

from typing import Literal

from pydantic import BaseModel, Field

from safepoint.core.log.records import Hash, Instant, Name

EXPORTS_KEY = b"exports"

Purpose = Literal["export", "replay"]


class ExportEvent(BaseModel, frozen=True):
    """An export or a replay starts, or is about to hand over some runs. It names no run and no customer."""

    event: Purpose
    v: Literal[1]
    id: Hash
    export: Hash = Field(description="The id of this export's first event, which has no runs.")
    at: Instant
    tenant: Name
    actor: Name
    selection: str = Field(description="The filter, in words.")
    runs: list[Hash] = Field([], description="The runs' keys.")

    @property
    def key(self) -> bytes:
        return EXPORTS_KEY
