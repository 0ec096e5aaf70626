"""`content.data` of each kind of record.

The SDK writes these from the types in `core/log/record_types.py`. The tests hold its records to these models.
"""

from typing import Any

from pydantic import BaseModel, Field, RootModel

from safepoint.core.log.entries import LostType
from safepoint.core.log.records import Briefing, Claim, Confidence, Evidence, Hash, Kind
from safepoint.core.policy.model import Rule


class SubmitData(BaseModel):
    """A run waits for a worker."""

    input: Any


class ForkData(BaseModel):
    """A run starts as a copy of another, taken at this checkpoint."""

    run: str
    checkpoint: Hash
    source: dict[str, str] | None = Field(
        None, description="The `run` and `root` of its first ancestor that is no fork."
    )


class IntentData(BaseModel):
    """An effect is about to be tried. A later try has no data, and names the first in `subject`."""

    arguments: Any
    key: str = Field(description="The idempotency key.")
    function: str | None = Field(None, description="The function or tool that performs it.")
    call: Hash | None = Field(None, description="A hash of its arguments, with any that the function has bound.")
    result_schema: Any = Field(None, description="The JSON Schema of its result.")


class ResultData(BaseModel):
    """What an effect returned or, if its `outcome` is `rejected`, why."""

    value: Any
    declared: Any = Field(None, description="The part that its return annotation reads, if that cannot read all.")
    lost_types: list[LostType] = Field([], description="The parts whose types JSON does not keep.")


class JoinData(BaseModel):
    """The effect `name` is the same call as the earlier `effect`, and has its key and outcome."""

    effect: str


class UnreadData(BaseModel):
    """The run completed without reading these values, by signal."""

    unread_signals: dict[str, list[Any]]


class HostData(RootModel[dict[str, Any]]):
    """What a framework's adapter, such as the LangGraph saver, keeps beside the state."""


class FailureData(BaseModel):
    """What left an effect in doubt, or ended a worker's attempt."""

    error: Any = Field(description="Text, or whatever an agent on the HTTP API reported.")


class Proposal(BaseModel):
    conclusion: Any
    action: Any
    confidence: Confidence
    evidence: list[Evidence]


class TimerData(BaseModel):
    """A wait's deadline is fixed at `due`."""

    timer: str


class EndData(BaseModel):
    """The run's result or, if its `outcome` is `failed`, the reason."""

    result: Any
    summary: str | None = None


class VerdictData(BaseModel):
    """Why the gate gave the claim its `outcome`."""

    reasons: list[str]
    policy: str
    rule: Rule


class AssessmentData(BaseModel):
    """A reviewer's own conclusion, given before they see the agent's."""

    note: str


class DecisionData(BaseModel):
    """`value` is an override, what a person hands back, or a settled effect's result."""

    value: Any
    note: str | None


class SignalData(BaseModel):
    """Of the signals with one `name` and `id`, only the first counts."""

    id: str
    value: Any


class CancelData(BaseModel):
    reason: str | None


RECORD_DATA: dict[Kind, Any] = {
    Kind.SUBMIT: SubmitData,
    Kind.FORK: ForkData,
    Kind.FENCE: None,
    Kind.CHECKPOINT: JoinData | UnreadData | HostData | None,
    Kind.INTENT: IntentData | None,
    Kind.RESULT: ResultData,
    Kind.DOUBT: FailureData | None,
    Kind.CLAIM: Claim,
    Kind.PROPOSAL: Proposal,
    Kind.HANDOFF: Briefing,
    Kind.TIMER: TimerData,
    Kind.PARK: FailureData | None,
    Kind.END: EndData,
    Kind.RETRY: None,
    Kind.VERDICT: VerdictData,
    Kind.ASSESSMENT: AssessmentData,
    Kind.DECISION: DecisionData,
    Kind.SIGNAL: SignalData,
    Kind.CANCEL: CancelData,
    Kind.OUTCOME: None,
    Kind.HOLD: None,
    Kind.ARCHIVE: None,
    Kind.ERASE: None,
    Kind.NOTE: None,
}
