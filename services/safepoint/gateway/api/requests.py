"""The bodies of the API's requests. An unknown field is refused, so that a misspelt one is not lost in silence."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from safepoint.core.confidence import as_confidence
from safepoint.core.engine.effects import DoubtPolicy
from safepoint.core.limits import DURATION_SECONDS_MAX, ERROR_CHARS_MAX
from safepoint.core.log import records as events
from safepoint.core.log.records import Evidence
from safepoint.core.names import check_name

# Below the idle timeouts of common load balancers.
WAIT_SECONDS_MAX = 30
# In one request's `usage`.
MODEL_CALLS_MAX = 1000

Name = Annotated[events.Name, AfterValidator(lambda name: check_name(name, "name"))]
Wait = Annotated[float, Field(ge=0, le=WAIT_SECONDS_MAX, description="How long the request may wait, in seconds.")]
Confidence = Annotated[events.Confidence, BeforeValidator(as_confidence)]
Ending = Literal["applied", "rejected", "not_applied", "in_doubt"]
Seconds = Annotated[float, Field(ge=0, le=DURATION_SECONDS_MAX)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class DatedEvidence(Evidence):
    """Where a claim or a proposal comes from."""

    @field_validator("retrieved_at", mode="before")
    @classmethod
    def _not_a_number(cls, value: object) -> object:
        """Refuse a number, which could be seconds or milliseconds."""
        if value is not None and "T" not in str(value).upper():
            raise ValueError("a time must be a string such as 2026-03-02T09:40:00Z")
        return value


class OpenRequest(Body):
    customer: Name | None = None
    labels: dict[str, str] | None = Field(None, description="They go in spans, so keep customer content out of them.")
    version: int = Field(1, ge=1, lt=2**31, description="Of the states that you will send. A newer one is refused.")
    wait: Wait = 5


class MessageRequest(Body):
    message: Any = Field(description="Text, a chat message's content parts, or any other JSON but null.")
    message_id: Name = Field(description="The same for a retry, which then gets the same reply.")
    customer: Name | None = None
    labels: dict[str, str] | None = Field(None, description="They go in spans, so keep customer content out of them.")
    wait: Wait = WAIT_SECONDS_MAX


class InterruptRequest(Body):
    heard: str | Annotated[int, Field(ge=0)] | None = Field(
        None, description="The part of the reply that reached the customer, or its length in Unicode code points."
    )


class LeaseRequest(Body):
    lease: str = Field(description="From the opening.")


class ModelCall(Body):
    """What one call of a model used. It is not encrypted, or treated as customer content."""

    model: Name
    input_tokens: int = Field(0, description="With the cached ones.")
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = Field(None, description="Left out, the policy's `[prices]` give it, or it stays unknown.")


class NumberedRequest(LeaseRequest):
    seq: int = Field(ge=1, lt=2**53, description="Higher for each new request of the lease, and the same for a retry.")
    usage: list[ModelCall] = Field(
        [], max_length=MODEL_CALLS_MAX, description="The model calls since the last request. A retry counts them once."
    )


class SavingRequest(NumberedRequest):
    state: dict[str, Any] | None = Field(None, description="The whole state. Left out, it stays as it was saved.")
    steps: list[Name] = Field([], description="Steps whose results are in the state. They are saved together.")
    acks: list[str] = Field([], description="Of the signals that the state has taken in.")


class CheckpointRequest(SavingRequest):
    event: Name = Field("step_completed", description="Its tier in the policy decides whether anything is saved.")
    attributes: dict[str, Any] = Field({}, description="They go on the span, so keep customer content out of them.")


class IntentRequest(SavingRequest):
    name: Name
    args: list[Any] = Field([], description="With `kwargs`, what the effect is called with, as Python has them.")
    kwargs: dict[str, Any] = {}
    key: Name | None = Field(None, description="An idempotency key of your own.")
    in_doubt: DoubtPolicy = Field(
        "review",
        description="What to do if it has an intent and no result. `retry` needs a provider that honours the key.",
    )
    function: Name | None = Field(
        None, description="The tool's own name. It tells the same call under a new `name` from a call of another tool."
    )
    result_schema: dict[str, Any] | None = Field(None, description="A JSON Schema that a person's settlement must fit.")
    requires: list[Annotated[str, Field(pattern=r"^facts\..")]] = Field(
        [], description="Facts such as `facts.amount`. It does not start while one is missing or contested."
    )


class ResultRequest(NumberedRequest):
    name: Name
    outcome: Ending = "applied"
    value: Any = Field(None, description="The result if `applied`. Otherwise the reason, as a string, or nothing.")
    unseen: bool = Field(False, description="The code that asked for the effect was cancelled, and will not get this.")

    @model_validator(mode="after")
    def _reason_is_text(self) -> Self:
        if self.outcome != "applied":
            if not isinstance(self.value, str | None):
                raise ValueError("unless the outcome is `applied`, `value` is the reason, as a string")
            self.value = (self.value or "")[:ERROR_CHARS_MAX]
        return self


class SourceRequest(SavingRequest):
    id: Name = Field(description="What evidence cites as its `source`.")
    text: str


class ClaimRequest(SavingRequest):
    field: Name
    value: Any
    confidence: Confidence
    evidence: list[DatedEvidence]
    wait: Wait = 2


class ProposalRequest(SavingRequest):
    name: Name
    conclusion: Any
    action: Any = None
    confidence: Confidence | None = None
    evidence: list[DatedEvidence] = []
    expires: Seconds | None = Field(None, description="Seconds from the first time that it is proposed.")
    wait: Wait = 0


class HandoffRequest(SavingRequest):
    queue: Name
    summary: str
    name: Name | None = Field(None, description="A handoff is made once for each name. By default, the queue's.")
    wait: Wait = 0


class WaitRequest(NumberedRequest):
    signal: Name
    timeout: Seconds | None = Field(None, description="Seconds until it is `expired`. They outlast a resume.")
    wait: Wait = 0


class IdentifyRequest(SavingRequest):
    customer: Name


class FinishRequest(SavingRequest):
    result: Any = None
    summary: str | None = Field(None, description="With the result, the customer's latest interaction.")
    outcome: str | None = Field(None, description='A short name for reports, such as "resolved". It is not encrypted.')


class FailRequest(NumberedRequest):
    reason: str


class SignalRequest(Body):
    signal: Name
    signal_id: Name = Field(description="The same signal again is ignored, which makes a retry harmless.")
    value: Any = None


class FindRequest(Body):
    address: Name = Field(description="A phone number or an e-mail address, in any spelling.")


class ProfileRequest(Body):
    addresses: list[Name] = Field([], description="A contact from one of them stages this customer's context.")
    fields: dict[str, Any] = Field({}, description="`account_status`, `flags`, `last_resolution` and any others.")
