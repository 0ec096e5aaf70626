"""What the persister puts on the `handoffs` topic in place of a record that is too large for it."""

from typing import Literal

from pydantic import BaseModel, Field

from safepoint.core.log.records import Hash, Instant, Name

REFERENCE_PREFIX = b'{"reference":'


class Reference(BaseModel):
    """Names a handoff or a reply that is larger than the topic now takes. The notifier reads it from Postgres."""

    reference: Literal["handoff", "reply"]
    v: Literal[1]
    id: Hash = Field(description="The record's.")
    tenant: Name
    run: Name
    at: Instant
    depth: int = Field(ge=1, lt=2**31, description="The record's place on its run's chain, from 1.")
