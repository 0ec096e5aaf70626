"""Every type of record. Within a kind, the more specific types come first, as `read_body` tries them in order.

`after` is the deletion that freed the run's id, if there was one. It keeps a late copy from reaching the id's next run.
"""

from typing import Any

from safepoint.core.log.body import AsError, AsName, AsSeen, AsSubject, Body, InBoth, InHeader, WholeData
from safepoint.core.log.records import Kind, Outcome, Tier
from safepoint.core.state.values import Json

# --- A run's beginning and end ---


class Submitted(Body, kind=Kind.SUBMIT, event="run_submitted"):
    """The run waits for a worker."""

    agent: InHeader[str]
    customer: InHeader[str | None] = None
    after: InHeader[str | None] = None
    labels: InHeader[dict[str, str] | None] = None
    input: Json


class Forked(Body, kind=Kind.FORK, event="run_forked", snapshot=True):
    """The run starts as a copy of `run`, taken at `checkpoint`."""

    inert: InHeader[bool]
    customer: InHeader[str | None] = None
    linked_customers: InHeader[list[str] | None] = None
    agent: InHeader[str | None] = None
    origin: InHeader[str]
    origin_root: InHeader[str | None] = None
    after: InHeader[str | None] = None
    actor: InHeader[str | None] = None
    labels: InHeader[dict[str, str] | None] = None
    run: str
    checkpoint: str
    source: Json = None


class Ended(Body, kind=Kind.END):
    """The run completed with `result`, or failed for that reason. `cause` is the run's outcome, if it has its own."""

    event: InHeader[str]
    outcome: InHeader[Outcome]
    cause: AsName[str | None] = None
    began: InHeader[int | None] = None
    withdraws: InHeader[bool] = False
    actor: InHeader[str | None] = None
    result: Json
    summary: str | None


class Retried(Body, kind=Kind.RETRY, event="run_retried"):
    """An operator gave a failed run back to the workers."""

    actor: InHeader[str | None] = None


# --- Ownership ---


class Opened(Body, kind=Kind.FENCE, subject=None):
    """A writer took the run over. A worker's attempt has the outcome `adopted`, and the next one is `due` later."""

    event: InHeader[str]
    customer: InHeader[str | None] = None
    began: InHeader[int | None] = None
    after: InHeader[str | None] = None
    outcome: InHeader[Outcome | None] = None
    due: InHeader[int | None] = None
    labels: InHeader[dict[str, str] | None] = None
    attributes: InHeader[dict[str, Json] | None] = None  # Has `OWNER_DIED` with `in_flight_until`, for reports.
    # Only if the last owner has just died: until when a call that it made may yet reach its provider.
    in_flight_until: int | None = None


class SettlementUsed(Body, kind=Kind.FENCE, event="settlement_used"):
    """The run acts on a person's settlement, having read `seen` external records. It can no longer be corrected."""

    effect: AsName[str]
    intent_id: AsSubject[str]
    seen: InHeader[int]


class SourceAdded(Body, kind=Kind.FENCE, event="source_added"):
    """The code added a text that evidence may quote. As a fence on the writer's own last record, it is no boundary."""

    head: AsSubject[str]
    id: str
    digest: str  # Of the id and the text.
    text: str


class Marker(Body, kind=Kind.FENCE):
    """A fence on the writer's own last record. It changes nothing of the run, and is left out of its history."""

    event: InHeader[str]
    head: AsSubject[str | None]
    name: InHeader[str | None] = None
    began: InHeader[int | None] = None
    span: InHeader[str | None] = None
    error: InHeader[str | None] = None
    attributes: InHeader[dict[str, Json] | None] = None


class Parked(Body, kind=Kind.PARK):
    """A worker let go of the run until `due`, or until it has more than `seen` external records."""

    event: InHeader[str]
    outcome: InHeader[Outcome]
    due: InHeader[int | None] = None
    seen: InHeader[int | None] = None
    error: str | None = None


# --- Checkpoints and waits ---


class EffectJoined(Body, kind=Kind.CHECKPOINT, event="effect_joined"):
    """The code's `alias` is the same call as the earlier `effect`, and has its key and its outcome."""

    alias: AsName[str]
    intent_id: AsSubject[str]
    effect: str


class ProposalWithdrawn(Body, kind=Kind.CHECKPOINT, event="proposal_withdrawn", withdraws=True):
    """No code is left to act on the proposal's decision. A decision that got in first stands."""

    name: InHeader[str]
    review_id: AsSubject[str]


class SignalsUnread(Body, kind=Kind.CHECKPOINT, event="signals_unread", tier=Tier.SUPERVISOR_REVIEW):
    """The run completed without reading these values."""

    unread_signals: dict[str, list[Json]]


class Saved(Body, kind=Kind.CHECKPOINT):
    """A durable checkpoint. `data` is whatever a framework's adapter keeps beside the state."""

    event: InHeader[str]
    tier: InHeader[Tier] = Tier.DURABLE
    step: AsName[str | None] = None
    began: InHeader[int | None] = None
    span: InHeader[str | None] = None
    outcome: InHeader[Outcome | None] = None
    customer: InHeader[str | None] = None
    linked_customers: InHeader[list[str] | None] = None
    attributes: InHeader[dict[str, Json] | None] = None
    dropped: InHeader[list[str] | None] = None
    resumer: InHeader[str | None] = None
    seen: InHeader[int | None] = None
    due: InHeader[int | None] = None
    data: WholeData[Json] = None


class Ephemeral(Body, kind=Kind.NOTE, tier=Tier.EPHEMERAL):
    """An ephemeral checkpoint, which only the tracer reads."""

    event: InHeader[str]
    name: InHeader[str | None] = None
    subject: InHeader[str | None] = None
    began: InHeader[int | None] = None
    span: InHeader[str | None] = None
    link: InHeader[str | None] = None
    error: InHeader[str | None] = None
    turn: InHeader[int | None] = None  # With `outcome`: the turn whose call was cut off.
    outcome: InHeader[Outcome | None] = None
    labels: InHeader[dict[str, str] | None] = None
    attributes: InHeader[dict[str, Json] | None] = None
    dropped: InHeader[list[str] | None] = None


class TimerSet(Body, kind=Kind.TIMER):
    """The deadline of a sleep, or of a wait for a signal, is fixed."""

    event: InHeader[str]
    name: InHeader[str]
    due: InHeader[int]
    outcome: InHeader[Outcome | None] = None
    timer: str


# --- Effects ---


class EffectStarted(Body, kind=Kind.INTENT, event="effect_started"):
    """The effect's function is about to be called. `function` and `call` tell the same call under another name."""

    effect: AsName[str]
    arguments: Json
    key: str
    function: str | None = None
    call: str | None = None
    result_schema: Json = None
    is_model: bool = False  # It was given chat messages, so its result is no evidence.


class EffectRetried(Body, kind=Kind.INTENT, event="effect_retried"):
    effect: AsName[str]
    intent_id: AsSubject[str]


class EffectEnded(Body, kind=Kind.RESULT):
    """The effect was applied and returned `value`, was rejected for that reason, or was never started."""

    event: InHeader[str]
    effect: AsName[str]
    intent_id: AsSubject[str]
    outcome: InHeader[Outcome]
    began: InHeader[int | None] = None
    value: Json
    declared: Json = None
    lost_types: list[Json] | None = None
    asked: dict[str, Json] | None = None  # What the function asked of its turn, as an `Asked`.


class EffectNeedsPerson(Body, kind=Kind.DOUBT, event="effect_held", tier=Tier.SUPERVISOR_REVIEW):
    """The doubt is in review, and only a person may resolve it."""

    effect: AsName[str]
    intent_id: AsSubject[str]


class EffectBlocksRun(Body, kind=Kind.DOUBT, event="effect_blocks_run", tier=Tier.SUPERVISOR_REVIEW):
    """The doubt is in review, and a retry or a look-up may still resolve it first."""

    effect: AsName[str]
    intent_id: AsSubject[str]


class EffectFailed(Body, kind=Kind.DOUBT, event="effect_in_doubt"):
    """A try ended without an outcome."""

    effect: AsName[str]
    intent_id: AsSubject[str]
    began: InHeader[int | None] = None
    error_type: AsError[str | None] = None
    error: Json
    asked: dict[str, Json] | None = None  # What the function asked of its turn, as an `Asked`.


# --- Questions for the gate and for people ---


class Claimed(Body, kind=Kind.CLAIM, event="claim_made"):
    field: AsName[str]
    value: Json
    confidence: InBoth[float]
    evidence: list[Json]
    checks: list[Json] | None = None  # An `EvidenceCheck` for each piece of evidence.
    follows: bool = True
    review_reasons: list[str] | None = None
    rule: dict[str, Json] | None = None


class Proposed(Body, kind=Kind.PROPOSAL, event="resolution_proposed", tier=Tier.SUPERVISOR_REVIEW):
    """A person is asked to decide. `key` stands for the name in the journal, where a name belongs to one turn."""

    name: InHeader[str]
    due: InHeader[int | None] = None
    key: str | None = None
    conclusion: Json
    action: Json
    action_schema: Json = None  # Set if the action is a model or a dataclass.
    confidence: float | None = None
    evidence: list[Json]
    checks: list[Json] | None = None


class ApprovalRequested(Body, kind=Kind.PROPOSAL, event="approval_requested", tier=Tier.SUPERVISOR_REVIEW):
    """A call of a tool waits for a person. `action` has its arguments, and the evidence is the transcript."""

    tool: AsName[str]
    attributes: InHeader[dict[str, Json] | None] = None  # Has `key` as "action", for the audit trail.
    key: str
    conclusion: str
    action: dict[str, Json]
    action_schema: Json


class HandedOff(Body, kind=Kind.HANDOFF, event="handed_off"):
    """The case passed to a person. The data is their briefing."""

    queue: AsName[str]
    name: str
    summary: str
    customer: str | None
    facts: dict[str, Json]
    open_effects: list[str]
    in_doubt_effects: list[str]


# --- Conversations ---


class ConversationStarted(Body, kind=Kind.CONVERSATION, event="run_started"):
    """A conversation's run begins, with what it must know of the runs before it.

    Its outcome is `adopted` if its writer has the lease. `owed` messages of the last run come before any new one.
    """

    agent: InHeader[str]
    customer: InHeader[str | None] = None
    linked_customers: InHeader[list[str] | None] = None
    began: InHeader[int | None] = None
    outcome: InHeader[Outcome | None] = None
    owed: AsSeen[int] = 0
    conversation_id: str
    # For the hash of each earlier message's id: its content's fingerprint, its run's number, and its time.
    remembered: dict[str, list[Json]]
    unseen: list[dict[str, Json]]  # Outcomes of tools that no model has seen.


class TurnStarted(Body, kind=Kind.TURN, event="turn_started"):
    """An attempt at a turn begins. Without a `cause`, the turn is for the next unanswered message."""

    turn: InHeader[int]
    error_type: AsError[str | None] = None  # Set if the last attempt's process died.
    attempt: int
    cause: dict[str, Json] | None = None


class TurnEnded(Body, kind=Kind.TURN, event="turn_ended"):
    """A turn is over, and its state is saved. With `seen` it also parks the run, as nothing else is left to do."""

    turn: InHeader[int]
    agent: InHeader[str]
    outcome: InHeader[Outcome]
    message_id: AsSubject[str | None] = None
    began: InHeader[int]
    span: InHeader[str]
    link: InHeader[str | None] = None  # Its message's.
    error_type: AsError[str | None] = None
    withdraws: InHeader[bool] = False
    notify: InHeader[bool] = False
    seen: InHeader[int | None] = None
    due: InHeader[int | None] = None
    ended_at: int  # The idle time counts from here.
    reply: Json  # Of an interrupted turn: what the customer heard.
    error: str | None = None
    conversation_id: str | None = None  # With `notify`.
    # The status that each call of a tool was given, in the order of their records. None if it was given none.
    answers: list[str | None] | None = None
    # The turn in an agent framework's own form. With `replaces`, it stands for all that came before it too.
    kept: list[Json] | None = None
    replaces: bool = False
    changes: dict[str, Json] | None = None  # A `TurnChanges`.
    chunks: int | None = None  # How many its last attempt sent to listeners, who get them before the reply.
    # For `safepoint replay`, which runs no tool and reads no server.
    in_tools: dict[str, str] | None = None  # For each thing that a tool's function asked of the turn, that tool.
    contexts: list[Json] | None = None  # What `turn.context()` returned, unless an earlier turn has stored the same.
    questions: dict[str, Json] | None = None  # With which a framework's own tools paused, by their adapter's keys.


class CallEnded(Body, kind=Kind.CALL, event="call_ended"):
    """The turn's call number `count` of a function returned `result`, or raised.

    With `diverges`, it raised in an earlier attempt or is out of date, so the calls that followed it had other inputs.
    """

    function: AsName[str]
    turn: InHeader[int]
    began: InHeader[int]
    span: InHeader[str]
    error_type: AsError[str | None] = None
    attributes: InHeader[dict[str, Json] | None] = None
    count: int
    branch: str | None = None  # Calls are counted apart in each branch, as parallel ones run in no fixed order.
    result: dict[str, Json] | None = None  # A `RecordedResult`.
    is_model: bool = False  # It was given chat messages, so its result is no evidence.
    diverges: bool = False
    given: dict[str, str] | None = None  # The status of each action that the attempt had been given before the call.
    unanswered: bool = False  # The attempt had called a tool, and had not been given that result.
    asked: dict[str, Json] | None = None  # What the function asked of its turn, as an `Asked`.


class ToolCalled(Body, kind=Kind.CALL, event="tool_requested"):
    """The turn called a tool. `route` says what became of the call, and `action` which action it is about.

    A tool that only reads has no action. Its call is recorded once it has ended, with its `result` or a `reason`.
    """

    tool: AsName[str]
    turn: InHeader[int]
    began: InHeader[int | None] = None
    span: InHeader[str | None] = None
    error_type: AsError[str | None] = None
    outcome: InHeader[Outcome | None] = None  # `blocked` if the call was turned away, and nothing will run.
    arguments: dict[str, Json]
    route: str
    action: str | None = None
    reason: str | None = None
    result: dict[str, Json] | None = None  # A `RecordedResult`.
    needs_turn: bool = False  # Only a turn can make the action, as the tool takes its framework's context.
    preface: str | None = None  # What the agent said just before.
    asked: dict[str, Json] | None = None  # What the function asked of its turn, as an `Asked`.


# --- External records, which are written without the lease ---


class MessageReceived(Body, kind=Kind.MESSAGE, event="message_received"):
    """A customer's message. Its writer had read `seen` messages, and waits for the reply until `due`.

    Its outcome is `adopted` if its writer has the lease and starts its turn at once.
    """

    message_id: AsSubject[str]
    seen: InHeader[int]
    customer: InHeader[str | None] = None
    labels: InHeader[dict[str, str] | None] = None
    due: InHeader[int | None] = None
    outcome: InHeader[Outcome | None] = None
    link: InHeader[str | None] = None  # The sender's span, which a forwarded message keeps.
    value: Json


class Interrupted(Body, kind=Kind.INTERRUPT, event="turn_interrupted"):
    """The customer talked over a turn. `heard` is the text that had reached them, or its length."""

    turn: InHeader[int]
    heard: str | int | None


class EndRequested(Body, kind=Kind.INTERRUPT, event="end_requested"):
    """The customer left after `seen` messages."""

    seen: InHeader[int]


class CallAttached(Body, kind=Kind.INTERRUPT, event="call_attached"):
    """A live call, which began at `call_began`, takes the run over from any earlier call."""

    call: str
    call_began: int
    labels: InHeader[dict[str, str] | None] = None
    attributes: InHeader[dict[str, Json] | None] = None  # May have `ANONYMOUS_CALL`, for reports.


class Forwarded(Body, kind=Kind.FORWARD, event="messages_forwarded"):
    """On an ended run: the next run has its unanswered messages. On an open run: no more of those can come."""


class Judged(Body, kind=Kind.VERDICT, event="claim_judged"):
    """The gate's verdict on a claim. Under an error budget, `threshold_id` is the record that set its threshold."""

    field: AsName[str | None] = None
    claim_id: AsSubject[str]
    began: InHeader[int | None] = None
    outcome: InHeader[Outcome]
    sample_rate: InHeader[float | None] = None
    reasons: list[str]
    policy: str
    rule: dict[str, Any] | None = None
    budget: InHeader[Json] = None  # A `BudgetEntry`.
    threshold: float | None = None
    threshold_id: str | None = None
    reviews_needed: int | None = None


class Assessed(Body, kind=Kind.ASSESSMENT, event="review_assessed"):
    """A reviewer's own conclusion, given before they see the agent's."""

    name: InHeader[str]
    review_id: AsSubject[str]
    actor: InHeader[str]
    under: InHeader[str | None] = None
    note: str


class Decided(Body, kind=Kind.DECISION):
    """A decision, a hand-back, a settlement or an expiry. `value` is what the person gave the run."""

    event: InHeader[str]
    name: InHeader[str | None] = None
    review_id: AsSubject[str]
    outcome: InHeader[Outcome]
    actor: InHeader[str | None] = None
    under: InHeader[str | None] = None
    began: InHeader[int | None] = None
    attributes: InHeader[dict[str, Json] | None] = None  # Of an override: whether it is "refused", for the audit trail.
    value: Json
    note: str | None


class Signalled(Body, kind=Kind.SIGNAL, event="signal_received"):
    """A value for `wait_for`. Of the signals with one name and `id`, only the first counts."""

    signal: AsName[str]
    after: InHeader[str | None] = None
    id: str
    value: Json


class Canceled(Body, kind=Kind.CANCEL, event="run_canceled"):
    actor: InHeader[str | None] = None
    after: InHeader[str | None] = None
    span: InHeader[str | None] = None
    reason: str | None


class OutcomeReported(Body, kind=Kind.OUTCOME, event="outcome_recorded"):
    """A claim turned out to be correct, or incorrect."""

    field: AsName[str]
    claim_id: AsSubject[str]
    outcome: InHeader[Outcome]
    after: InHeader[str | None] = None


class HoldChanged(Body, kind=Kind.HOLD):
    """A legal hold on the run was placed or lifted."""

    event: InHeader[str]
    outcome: InHeader[Outcome]
    actor: InHeader[str | None] = None
    after: InHeader[str | None] = None


class MovedToArchive(Body, kind=Kind.ARCHIVE, event="run_archived"):
    """The run's first `seen` records are in the archive. `due` is when its retention began."""

    digest: AsSubject[str]
    key_label: AsName[str | None] = None
    seen: InHeader[int]
    due: InHeader[int | None]


class Removed(Body, kind=Kind.ERASE):
    """The run that began with `root` is emptied. A purge counts only while it has `seen` records and this `due`."""

    event: InHeader[str]
    outcome: InHeader[Outcome]
    root: AsSubject[str | None] = None
    receipt: AsName[str | None] = None
    actor: InHeader[str | None] = None
    after: InHeader[str | None] = None
    seen: InHeader[int | None] = None
    due: InHeader[int | None] = None


# --- Error budgets, whose records belong to no run ---


class BudgetChanged(Body, kind=Kind.BUDGET):
    """A budget has a new threshold, or new outcomes from a file. In each series, the highest `number` stands."""

    event: InHeader[str]
    field: AsName[str]
    key: AsSubject[str]
    number: AsSeen[int]
    labels: InHeader[dict[str, str] | None] = None
    attributes: InHeader[dict[str, Json]]
