"""The bodies of the API's answers, where the SDK has no type for them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from safepoint.core.conversation.results import ReplyStatus
from safepoint.core.engine.replies import Verdict
from safepoint.core.log.records import Status, Tier
from safepoint.sdk.calls.reports import Checkpoint, RunSummary


class Opened(BaseModel):
    id: str
    lease: str = Field(description="Send it with each request on the run.")
    lease_seconds: float = Field(description="Renew the lease about every third of this.")
    resumed: bool = Field(description="Whether the run had a safe boundary.")
    customer: str | None
    state: dict[str, Any]
    version: int = Field(description="Of `state`. If it is older than yours, migrate the state before you send it.")
    steps: list[str] = Field(description="Those that are done. Skip them.")
    facts: dict[str, Any]
    in_doubt: list[str] = Field(description="Effects with no result. Send their intents again before any new one.")


class Answered(BaseModel):
    """How a message fared. A failed turn's error is left out, as callers pass this answer on to customers."""

    status: ReplyStatus = Field(description="`pending`: the message is safe, and its turn had not ended in time.")
    value: Any = Field(description="The reply.")
    run: str


class Left(BaseModel):
    run: str | None = Field(description="The run that will end, or null if none was open.")


class Transcript(BaseModel):
    transcript: list[dict[str, Any]] = Field(description="As OpenAI chat messages.")


class Found(BaseModel):
    customers: list[str] = Field(description="Hints: an address is no proof of who is calling.")


class Renewed(BaseModel):
    lease_seconds: float


class Marked(BaseModel):
    tier: Tier
    saved: bool = Field(description="False for an ephemeral event. Send what it was to save with a later request.")


class Judged(BaseModel):
    verdict: Verdict
    facts: dict[str, Any]


class Received(BaseModel):
    status: Literal["received", "expired", "pending"]
    value: Any
    ack: str | None = Field(description="Save it in `acks` to move on. Null while `pending`.")


class Done(BaseModel):
    """Nothing to add."""


class RunStatus(BaseModel):
    status: Status


class History(BaseModel):
    history: list[Checkpoint]


class State(BaseModel):
    state: Any


class Runs(BaseModel):
    runs: list[RunSummary]
