"""Checkpointing for customer-service AI agents.

The errors load at once, and every other name on first use. So a service or a command does not load the SDK.
"""

# ruff: noqa: F405
from importlib import import_module
from typing import TYPE_CHECKING

from safepoint.core.errors import *  # noqa: F403
from safepoint.installation import refuse_mixed_versions

refuse_mixed_versions()

if TYPE_CHECKING:
    from safepoint.core.conversation.results import Event, Reply, ToolResult
    from safepoint.core.conversation.utterances import Utterance
    from safepoint.core.customers.context import Context, Session
    from safepoint.core.customers.interactions import Interaction
    from safepoint.core.engine.replies import Decision, Handoff, Signal, Sleep, Verdict
    from safepoint.core.evidence.inference import Inference
    from safepoint.core.log.records import Evidence, EvidenceCheck, Status, Tier
    from safepoint.core.policy.model import FieldPolicy, GatePolicy, Periods, Policy, RetentionPolicy, TenantRetention
    from safepoint.core.policy.prices import Price
    from safepoint.core.reports.results import (
        ApprovalFigures,
        Comparison,
        Figures,
        GroupFigures,
        IntervalFigures,
        ModelFigures,
        Percentiles,
        Report,
        Share,
        ToolFigures,
    )
    from safepoint.core.reports.traits import Trait
    from safepoint.sdk.calls.reports import (
        Checkpoint,
        EffectReport,
        Origin,
        Review,
        ReviewDetails,
        ReviewEvent,
        RunDetails,
        RunSummary,
        UsageReport,
    )
    from safepoint.sdk.client import Safepoint
    from safepoint.sdk.conversation.handler import Handler
    from safepoint.sdk.conversation.tool import idempotency_key
    from safepoint.sdk.conversation.turn import Turn, current_turn
    from safepoint.sdk.removal.erasure import Receipt
    from safepoint.sdk.removal.retention import RetentionCounts, RetentionReport
    from safepoint.sdk.run.run import Run
else:
    # The modules above, lightest first.
    _MODULES = (
        "core.reports.results",
        "core.reports.traits",
        "core.policy.prices",
        "core.log.records",
        "core.policy.model",
        "core.customers.context",
        "sdk.calls.reports",
        "core.engine.replies",
        "core.evidence.inference",
        "core.conversation.results",
        "core.conversation.utterances",
        "sdk.run.run",
        "sdk.conversation.handler",
        "sdk.conversation.tool",
        "sdk.conversation.turn",
        "sdk.removal.erasure",
        "sdk.removal.retention",
        "sdk.client",
    )

    def __getattr__(name: str) -> object:
        for path in _MODULES if name in __all__ else ():
            if hasattr(module := import_module(f"safepoint.{path}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'safepoint' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AlreadyDecided",
    "ApprovalFigures",
    "AssessmentRequired",
    "BadRecord",
    "Checkpoint",
    "Comparison",
    "ConfigError",
    "Context",
    "ContractViolation",
    "ConversationFull",
    "CustomerMismatch",
    "Decision",
    "DuplicateStep",
    "EffectConflict",
    "EffectInDoubt",
    "EffectRejected",
    "EffectReport",
    "EffectUnseen",
    "Event",
    "Evidence",
    "EvidenceCheck",
    "FieldPolicy",
    "Figures",
    "ForkIsInert",
    "GatePolicy",
    "GroupFigures",
    "Handler",
    "Handoff",
    "HandoffConflict",
    "Inference",
    "Interaction",
    "IntervalFigures",
    "InvalidArgument",
    "KeyMissing",
    "LeaseLost",
    "LogGap",
    "MessageConflict",
    "MessageTooLarge",
    "ModelFigures",
    "NotFound",
    "OnHold",
    "Origin",
    "OutsideTurn",
    "Percentiles",
    "Periods",
    "Policy",
    "Price",
    "ProposalConflict",
    "Receipt",
    "Reply",
    "Report",
    "ResultPending",
    "RetentionCounts",
    "RetentionPolicy",
    "RetentionReport",
    "Review",
    "ReviewDetails",
    "ReviewEvent",
    "Run",
    "RunBusy",
    "RunClosed",
    "RunDetails",
    "RunErased",
    "RunExists",
    "RunFinished",
    "RunNotFound",
    "RunSummary",
    "Safepoint",
    "SafepointError",
    "Session",
    "Share",
    "Signal",
    "SignalConflict",
    "Sleep",
    "StateMismatch",
    "StateTooLarge",
    "Status",
    "StepConflict",
    "TenantRetention",
    "Tier",
    "ToolFigures",
    "ToolResult",
    "Trait",
    "Turn",
    "Unavailable",
    "UnstorableValue",
    "UsageReport",
    "Utterance",
    "Verdict",
    "WaitRepeated",
    "current_turn",
    "idempotency_key",
]
