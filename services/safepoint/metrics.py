"""Defines every Prometheus metric in the default registry, so that an application's /metrics has the SDK's too.

A label takes its values from a short list in the code: never a run, a customer or a tenant. The names that
a user chooses are those of conversations, outcomes and models, and their number is capped.
`outcome` is what a record in the log says; `result` is how a service's own work went.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from prometheus_client import Counter, Gauge, Histogram

from safepoint.core.log.fold import Rejection
from safepoint.core.log.head import ReviewKind
from safepoint.core.policy.budget import Alarm, BudgetReason
from safepoint.core.policy.claims import Reason

Metric = TypeVar("Metric", Counter, Histogram)

_CALL_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_REVIEW_SECONDS = (10, 30, 60, 300, 900, 1800, 3600, 4 * 3600, 24 * 3600, 7 * 24 * 3600)
_REPLY_SECONDS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900, 3600)
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_RUN_OUTCOMES = ("completed", "failed", "canceled", "idle", "left")
_TURN_OUTCOMES = ("answered", "interrupted", "failed")
_TOOL_OUTCOMES = (
    "applied",
    "not_applied",
    "rejected",
    "in_doubt",
    "awaiting_approval",
    "blocked",
    "read",
    "read_failed",
)

CONVERSATION_NAMES_MAX = 100
OUTCOME_NAMES_MAX = 50
MODEL_NAMES_MAX = 50
_OTHER = "(other)"  # No conversation or outcome can have this name.

_conversations: set[str] = set()
_outcomes: set[str] = set()
_models: set[str] = set()
_known = defaultdict[str, list[tuple[Counter | Histogram, tuple[str, ...]]]](list)


def start_at_zero(owner: str) -> None:
    """Expose the owner's labelled series at zero. Prometheus sees no increase in a series that first appears at 1."""
    for metric, values in _known[owner]:
        metric.labels(*values)


def conversation_label(name: str) -> str:
    """Return the label for a conversation's name, and start its series at zero."""
    label = _capped(name, _conversations, CONVERSATION_NAMES_MAX)
    if label not in _conversations:
        _conversations.add(label)
        for metric, values in (
            (TURNS, _TURN_OUTCOMES),
            (REPLY_SECONDS, _TURN_OUTCOMES),
            (FAILED_ATTEMPTS, ("raised", "process_died")),
            (TOOL_CALLS, _TOOL_OUTCOMES),
        ):
            for value in values:
                metric.labels(label, value)
    return label


def outcome_label(name: str) -> str:
    """Return the label for a run's outcome. The built-in ones never count towards the cap."""
    if name in _RUN_OUTCOMES:
        return name
    _outcomes.add(label := _capped(name, _outcomes, OUTCOME_NAMES_MAX))
    return label


def model_label(name: str) -> str:
    _models.add(label := _capped(name, _models, MODEL_NAMES_MAX))
    return label


def _capped(name: str, seen: set[str], count_max: int) -> str:
    return name if name in seen or len(seen) < count_max else _OTHER


def _declare(metric: Metric, owner: str, labels: dict[str, Iterable[str]]) -> Metric:
    if labels:
        _known[owner] += [(metric, values) for values in itertools.product(*labels.values())]
    return metric


def _counter(owner: str, name: str, meaning: str, **labels: Iterable[str]) -> Counter:
    return _declare(Counter(f"safepoint_{name}", meaning, list(labels)), owner, labels)


def _histogram(owner: str, name: str, meaning: str, buckets: tuple[float, ...], **labels: Iterable[str]) -> Histogram:
    return _declare(Histogram(f"safepoint_{name}", meaning, list(labels), buckets=buckets), owner, labels)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"safepoint_{name}", meaning, labels)


# The SDK.
BOUNDARY_SECONDS = _histogram(
    "sdk",
    "boundary_seconds",
    "From sending a durable record to its confirmation.",
    _CALL_SECONDS,
    tier=("durable", "supervisor_review"),
)
BOUNDARY_FAILURES = _counter("sdk", "boundary_failures", "Writes that an outage kept from being confirmed.")
OPEN_SECONDS = _histogram(
    "sdk", "open_seconds", "From acquiring a lease to having the state.", _CALL_SECONDS, source=("hot_copy", "log")
)
LEASES_LOST = _counter("sdk", "leases_lost", "Runs that moved to another writer while this process owned them.")
EPHEMERAL_SENT = _counter("sdk", "ephemeral_sent", "Ephemeral checkpoints that Kafka took.")
EPHEMERAL_SHED = _counter("sdk", "ephemeral_shed", "Ephemeral checkpoints dropped because the queue was full.")

# Every service.
READY = _gauge("ready", "1 while /readyz answers 200.", "component")
SERVER_UP = _gauge("server_up", "1 if the server answered this process's last check.", "server")

# Each consumer's own work. The runtime starts these series at zero, because it knows the consumer's name.
CONSUMED = _counter("consumer", "consumed_records", "Records that a consumer has dealt with.", consumer=())
BATCH_SECONDS = _histogram(
    "consumer", "batch_seconds", "The work on one batch, retries included.", _CALL_SECONDS, consumer=()
)
RETRIES = _counter("consumer", "consumer_retries", "Tries at a consumer's work that failed.", consumer=())
DEAD_LETTERS = _counter("consumer", "dead_letters", "Records that a consumer could not use.", consumer=())
PAUSED_PARTITIONS = _gauge(
    "paused_partitions", "Partitions that wait at a record that a consumer cannot use.", "consumer"
)

# Lag. Every consumer and the console report that of all consumers, because a stopped consumer cannot report its own.
LAG_RECORDS = _gauge("consumer_lag_records", "Records that a consumer has yet to deal with.", "consumer", "topic")
LAG_SECONDS = _gauge("consumer_lag_seconds", "The age of the oldest such record.", "consumer", "topic")
RETENTION_SECONDS = _gauge("topic_retention_seconds", "How long Kafka keeps a topic's records.", "topic")

# The persister, which alone knows which records were accepted.
TAKEOVERS = _counter("persister", "takeovers", "Runs resumed after an owner that neither parked nor left a hot copy.")
REJECTED = _counter("persister", "rejected_records", "Records that the fold did not accept.", reason=Rejection)
RUNS_ENDED = _counter("persister", "runs_ended", "Runs that ended.", status=("completed", "failed", "canceled"))
RUN_OUTCOMES = _counter("persister", "run_outcomes", "Runs that ended, by their outcome.", outcome=_RUN_OUTCOMES)
HANDOFFS = _counter("persister", "handoffs", "Cases that passed to a person.", cause=("asked", "failed_turn"))
APPROVALS = _counter("persister", "approvals_requested", "Proposals and calls of tools that were put to a person.")
MODEL_TOKENS = _counter(
    "persister", "model_tokens", "Tokens used, of the type input (with the cached ones) or output.", model=(), type=()
)
MODEL_COST = _counter("persister", "model_cost", "The cost of the model calls that had a price.", model=())
UNPRICED_CALLS = _counter("persister", "unpriced_model_calls", "Model calls that had no price.", model=())
EFFECTS = _counter(
    "persister",
    "effects",
    "How tries at effects came out.",
    outcome=("applied", "not_applied", "rejected", "in_doubt"),
)
DECISIONS = _counter(
    "persister",
    "review_decisions",
    "Decisions on reviews.",
    kind=ReviewKind,
    outcome=("approved", "overridden", "escalated", "expired", "settled"),
)
REVIEW_SECONDS = _histogram(
    "persister",
    "review_seconds",
    "From a review's opening to the decision that closed it.",
    _REVIEW_SECONDS,
    kind=ReviewKind,
)
CLAIM_OUTCOMES = _counter(
    "persister", "claim_outcomes", "Claims later reported right or wrong.", outcome=("correct", "incorrect")
)
REVIEWS_OPEN = _gauge("reviews_open", "Reviews that wait for a person.", "kind")
REVIEW_AGE_SECONDS = _gauge("review_age_seconds", "The age of the oldest open review.", "kind")
EFFECTS_IN_DOUBT = _gauge(
    "effects_in_doubt", "Effects whose outcome nobody knows yet. Each waits for a retry or a person.", "waits_for"
)

# Conversations, also from the persister. `conversation_label` starts a name's series.
TURNS = _counter(
    "persister", "turns", "Turns that ended: answered, interrupted or failed.", conversation=(), outcome=()
)
REPLY_SECONDS = _histogram(
    "persister",
    "reply_seconds",
    "From a message to the end of its turn, with any wait behind other turns.",
    _REPLY_SECONDS,
    conversation=(),
    outcome=(),
)
FAILED_ATTEMPTS = _counter(
    "persister",
    "failed_attempts",
    "Attempts at turns that failed, with the cause raised or process_died.",
    conversation=(),
    cause=(),
)
TOOL_CALLS = _counter(
    "persister",
    "tool_calls",
    f"How calls of tools came out: {', '.join(_TOOL_OUTCOMES)}. "
    "A call that waits for approval or is in doubt counts again when it gets its outcome.",
    conversation=(),
    outcome=(),
)
MESSAGES_WAITING = _gauge("messages_waiting", "Messages whose turn has not ended.", "conversation")
MESSAGE_AGE_SECONDS = _gauge("message_age_seconds", "The age of the oldest such message.", "conversation")

# The gate.
VERDICTS = _counter("gate", "verdicts", "Verdicts on claims.", outcome=("committed", "queued_for_review", "blocked"))
VERDICT_REASONS = _counter(
    "gate", "verdict_reasons", "Why claims went to review or were blocked.", reason=(*Reason, *BudgetReason)
)
BUDGET_ALARMS = _counter("gate", "budget_alarms", "Error budgets that dropped their threshold.", cause=Alarm)
CLAIM_CONFIDENCE = _histogram(
    "gate",
    "claim_confidence",
    "The confidence that agents state.",
    _CONFIDENCES,
    outcome=("committed", "queued_for_review", "blocked"),
)

# The hydrator. It also reports the context reads that agents count in Redis.
CONTEXT_READS = _counter(
    "hydrator", "context_reads", "Reads of a customer's context. A hit found it staged.", result=("hit", "miss")
)
STAGINGS = _counter(
    "hydrator",
    "stagings",
    "Contexts staged, staged and never read, or not staged.",
    result=("made", "wasted", "skipped"),
)
LOADER_CALLS = _counter("hydrator", "loader_calls", "Calls to context loaders.", result=("ok", "timeout", "error"))
RESOLVER_LOOKUPS = _counter(
    "hydrator", "resolver_lookups", "Contacts looked up with the resolver.", result=("ok", "timeout", "error")
)

# The tracer.
SPANS = _counter("tracer", "spans", "Spans that the collector took, or did not.", result=("exported", "rejected"))

# The notifier.
HANDOFF_POSTS = _counter("notifier", "handoff_posts", "Posts to webhooks.", result=("delivered", "refused", "failed"))

# The gateway. `route` is a template such as /v1/runs/{id}, or "other".
GATEWAY_REQUESTS = _counter("gateway", "gateway_requests", "HTTP requests answered.", route=(), status=())
GATEWAY_SECONDS = _histogram("gateway", "gateway_request_seconds", "The time to answer.", _CALL_SECONDS, route=())
WEBHOOKS = _counter(
    "gateway",
    "webhooks",
    "Contact-centre webhooks received: accepted, ignored, unauthorized, invalid or unavailable.",
    source=(),
    result=(),
)
UNKNOWN_KEYWORDS = _counter(
    "gateway",
    "unknown_keywords",
    "Contact events with a keyword that safepoint does not know. The hydrator counts those on Kafka.",
    source=(),
    field=(),
)

# The worker.
WORKER_RUNS = _gauge("worker_runs", "Runs that a worker owns (state=held), and its limit (state=limit).", "state")
AGENT_CRASHES = _counter("worker", "agent_crashes", "Attempts in which the agent raised.")

start_at_zero("sdk")
