"""Decides whether a proposal or a handoff is new, whether its name is being misused, and what its answer says."""

from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Decision, Handoff
from safepoint.core.errors import HandoffConflict, InvalidArgument, ProposalConflict
from safepoint.core.log.entries import RequestEntry
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json, fingerprint, thaw


def must_be_asked(request: RequestEntry | None) -> bool:
    """Whether the request is new, or was withdrawn when the run failed and the run has been retried."""
    return request is None or (request.run_ended and request.outcome is None)


def check_same_proposal(name: str, made: RequestEntry, conclusion: Json, action: Json) -> None:
    if made.fingerprint != fingerprint(action):
        raise ProposalConflict(
            f"Proposal {name!r} was made with another action, and its decision is bound to that one. "
            "Propose this action under a new name."
        )
    if action is None and made.wording not in (None, fingerprint(conclusion)):
        raise ProposalConflict(
            f"Proposal {name!r} has no action, so its decision is bound to its conclusion, and that was another. "
            "Propose this one under a new name. If a model words the conclusion anew each time, give an `action`, "
            "or keep the conclusion in the state."
        )


def check_same_handoff(
    name: str, made: RequestEntry, queue: str, summary: str, caller: Caller, step: str | None
) -> None:
    """Raise if this call is about something else. Only resumed code may reword a handoff that has been answered."""
    if made.fingerprint != fingerprint(queue):
        raise InvalidArgument(f"Handoff {name!r} went to another queue. Give this one its own `name=`.")
    if name in caller.summaries:
        is_reworded = caller.summaries[name] == fingerprint(summary)
    else:
        is_reworded = (caller.restarts or made.interrupted) and not caller.is_past(made.place, step)
    if made.outcome and not is_reworded and made.wording not in (None, fingerprint(summary)):
        raise HandoffConflict(
            f"Handoff {name!r} was handed back, and had another summary, so this one would reach nobody. "
            "Give a new handoff its own `name=`. To get the old one's answer, call it with its own summary."
        )


def decision_of(proposal: RequestEntry) -> Decision:
    if proposal.outcome is None:
        return Decision("pending", proposal.id)
    if proposal.outcome is Outcome.EXPIRED:
        return Decision("expired", proposal.id)
    answer = proposal.id, thaw(proposal.value), proposal.reviewer, proposal.note
    return Decision("approved" if proposal.outcome is Outcome.APPROVED else "overridden", *answer)


def hand_back_of(handoff: RequestEntry) -> Handoff:
    if handoff.outcome is None:
        return Handoff("pending", handoff.id)
    return Handoff("handed_back", handoff.id, thaw(handoff.value), handoff.reviewer, handoff.note)
