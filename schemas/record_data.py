"""`content.data` of each kind of record.

The SDK writes these from the types in `core/log/record_types.py`. The tests hold its records to these models.
"""

from typing import Any

from pydantic import BaseModel, Field, RootModel

from safepoint.core.engine.tools import Route
from safepoint.core.log.conversation_entries import Cause, TurnChanges, UnseenAction
from safepoint.core.log.entries import LostType, RecordedResult
from safepoint.core.log.records import Briefing, Claim, Confidence, Evidence, EvidenceCheck, Hash, Kind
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


class SourceData(BaseModel):
    """The code added a text that evidence may quote."""

    id: str
    digest: str = Field(description="Of the id and the text.")
    text: str


class IntentData(BaseModel):
    """An effect is about to be tried. A later try has no data, and names the first in `subject`."""

    arguments: Any
    key: str = Field(description="The idempotency key.")
    function: str | None = Field(None, description="The function or tool that performs it.")
    call: Hash | None = Field(None, description="A hash of its arguments, with any that the function has bound.")
    result_schema: Any = Field(None, description="The JSON Schema of its result.")
    is_model: bool = Field(False, description="It was given chat messages, so its result is no evidence.")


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
    key: str | None = Field(None, description="In a conversation: its name, with the number of its turn.")
    conclusion: Any
    action: Any
    confidence: Confidence | None = None
    evidence: list[Evidence]
    checks: list[EvidenceCheck | None] | None = Field(None, description="One for each piece of evidence.")


class ApprovalData(BaseModel):
    """A call of the tool `name` waits for a person. Its evidence is the transcript."""

    key: str = Field(description="The action, which is also the name of its effect.")
    conclusion: str
    action: dict[str, Any] = Field(description="The arguments, by name.")
    action_schema: Any = Field(description="The JSON Schema that a reviewer's own arguments must fit.")


class TimerData(BaseModel):
    """A wait's deadline is fixed at `due`."""

    timer: str


class EndData(BaseModel):
    """The run's result or, if its `outcome` is `failed`, the reason."""

    result: Any
    summary: str | None = None


class ConversationData(BaseModel):
    """A conversation's run begins, with what it must know of the runs before it."""

    conversation_id: str = Field(description="As the sender gave it.")
    remembered: dict[Hash, tuple[int, int]] = Field(
        description="For the hash of each earlier message's id: its run's number, and its time."
    )
    unseen: list[UnseenAction]


class TurnStartData(BaseModel):
    """An attempt at a turn begins."""

    attempt: int
    cause: Cause | None = Field(None, description="Without one, the turn is for the next unanswered message.")


class TurnEndData(BaseModel):
    """A turn is over. Its `subject` is the message that it answers, if any."""

    ended_at: int
    reply: Any = Field(description="Of an interrupted turn: what the customer heard.")
    error: str | None = None
    conversation_id: str | None = Field(None, description="With `notify`.")
    answers: list[str | None] | None = Field(None, description="The status that each call of a tool was given.")
    chunks: int | None = Field(None, description="How many chunks its last attempt sent to listeners.")
    changes: TurnChanges | None = None


class CallData(BaseModel):
    """The turn's call number `count` of the function `name` returned `result`, or raised `error`."""

    count: int
    branch: str | None = Field(None, description="Calls are counted apart in each branch of a framework's agent.")
    result: RecordedResult | None = None
    is_model: bool = Field(False, description="It was given chat messages, so its result is no evidence.")
    diverges: bool = Field(False, description="It raised earlier or is out of date, so the later calls do not count.")
    given: dict[str, str] | None = Field(None, description="The status of each action that the attempt had been given.")
    unanswered: bool = Field(False, description="The attempt had called a tool, and had not been given that result.")


class ToolCallData(BaseModel):
    """The turn called the tool `name`."""

    arguments: dict[str, Any]
    route: Route = Field(description="What became of the call.")
    action: str | None = Field(None, description="The action that it is about, which is also the name of an effect.")
    reason: str | None = Field(None, description="Why it was rejected or refused.")
    result: RecordedResult | None = Field(None, description="Of a tool that only reads.")
    preface: str | None = Field(None, description="What the agent said just before.")


class MessageData(BaseModel):
    """A customer's message. Its `subject` is the hash of its id."""

    value: Any


class InterruptData(BaseModel):
    """The customer talked over a turn. An interrupt with no data says that they left."""

    heard: str | int | None = Field(description="The text that had reached them, or its length.")


class CallAttachedData(BaseModel):
    """A live call took the run over from any earlier call."""

    call: str
    call_began: int


class VerdictData(BaseModel):
    """Why the gate gave the claim its `outcome`."""

    reasons: list[str]
    policy: str
    rule: Rule
    threshold: Confidence | None = Field(None, description="Under an error budget, once it has one.")
    threshold_id: Hash | None = Field(None, description="The `budget` record that the claim was judged by.")
    reviews_needed: int | None = Field(None, description="About how many more the budget needs for a threshold.")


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
    Kind.FENCE: SourceData | None,
    Kind.BUDGET: None,
    Kind.CHECKPOINT: JoinData | UnreadData | HostData | None,
    Kind.INTENT: IntentData | None,
    Kind.RESULT: ResultData,
    Kind.DOUBT: FailureData | None,
    Kind.CLAIM: Claim,
    Kind.PROPOSAL: Proposal | ApprovalData,
    Kind.HANDOFF: Briefing,
    Kind.TIMER: TimerData,
    Kind.PARK: FailureData | None,
    Kind.END: EndData,
    Kind.RETRY: None,
    Kind.CONVERSATION: ConversationData,
    Kind.TURN: TurnStartData | TurnEndData,
    Kind.CALL: CallData | ToolCallData,
    Kind.MESSAGE: MessageData,
    Kind.INTERRUPT: InterruptData | CallAttachedData | None,
    Kind.FORWARD: None,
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
