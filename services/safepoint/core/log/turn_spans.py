"""Places a conversation's records in its trace.

A turn's span is exported when the turn ends, and a call's when the call does. Their ids follow from the log alone, so
earlier records and the agent's own spans can name them as parents, in any process and any attempt.
"""

from typing import Any

from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body
from safepoint.core.log.conversation_entries import ConversationEntry
from safepoint.core.log.head import Head
from safepoint.core.log.records import Outcome
from safepoint.core.log.span_ids import short
from safepoint.core.names import key_of


def turn_span(run_key: str, turn: int) -> str:
    return short(key_of(run_key, "turn", str(turn)))


def cancel_span(run_key: str, head: Head) -> str | None:
    """Return the id of a cancel's span. It takes the place of the turn in hand, which will never end."""
    return turn_span(run_key, head.conversation.turns + 1) if head.conversation else None


def span_in_hand(run_key: str, conversation: ConversationEntry) -> str | None:
    return turn_span(run_key, conversation.turns + 1) if conversation.turn else None


def tool_span(run_key: str, conversation: ConversationEntry, key: str) -> tuple[str, str]:
    """Return the span of the latest call of an action's function, and its parent: the turn that asked for it."""
    action = conversation.actions[key]
    return short(key_of(run_key, "action", key, str(action.calls))), turn_span(run_key, action.turn)


def _start_span(run_key: str, turn: int) -> str:
    """Return the span of the turn's first `turn_started`, from which its bookkeeping hangs."""
    return short(key_of(run_key, "turn started", str(turn)))


def trace_fields(run_key: str, conversation: ConversationEntry, labels: dict[str, str], body: Body) -> dict[str, Any]:
    """Return the header fields that place the chain's next record in the trace."""
    turn, actions = conversation.turns + 1, conversation.actions
    match body:
        case types.TurnStarted():
            span = None if conversation.turn else _start_span(run_key, turn)
            return {"under": turn_span(run_key, turn), "span": span}
        case types.TurnEnded():
            return {"under": None, "labels": labels or None}
        case types.CallEnded() | types.ToolCalled(span=str()):
            return {"under": turn_span(run_key, turn), "labels": labels or None}
        case types.ToolCalled(outcome=None):
            return {"under": _start_span(run_key, turn)}
        case types.EffectStarted() if body.effect in actions:
            return {"under": _start_span(run_key, actions[body.effect].turn)}
        case types.EffectEnded(began=int()) | types.EffectFailed() if body.effect in actions:
            if not actions[body.effect].is_calling:  # A look-up's answer. With a turn and no span, it is no call.
                return {"under": None, "turn": actions[body.effect].turn}
            span, under = tool_span(run_key, conversation, body.effect)
            return {"span": span, "under": under, "labels": labels or None}
        case types.Parked(outcome=Outcome.SLEEPING) if conversation.turns:
            return {"under": _start_span(run_key, conversation.turns)}
    return {"under": span_in_hand(run_key, conversation)}
