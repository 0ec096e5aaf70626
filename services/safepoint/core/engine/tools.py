"""Decides what becomes of a model's call of a tool.

A *call* belongs to a turn. An *action* is what a call sets going: an approval, an effect, or both. It stays in the
journal until a turn has been given its outcome and has then ended uninterrupted. Until then no call of its tool starts
another action without first being told of it, which is what keeps a model from repeating what it has not seen.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from safepoint.core.conversation.results import ToolStatus
from safepoint.core.log.conversation_entries import ActionEntry, ConversationEntry
from safepoint.core.log.head import Head
from safepoint.core.log.journal import Journal, arguments_fingerprint
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json

Route = Literal[
    "make",  # A new action, which is made now.
    "ask",  # A new action, which waits for a person.
    "join",  # The earlier action is this same call, and answers it.
    "resume",  # The earlier action is this same call, was approved, and is made now.
    "report",  # Not made: the call is told of an earlier action that no model has seen.
    "block",  # Not made: an earlier action is in doubt.
    "refuse",  # Not made: a fact that the tool requires is missing or contested.
    "reject",  # The arguments do not fit the tool, or it only reads and has raised.
    "read",  # The tool only reads, and has returned.
]


def conversation_of(journal: Journal) -> ConversationEntry:
    if journal.conversation is None:
        raise TypeError("This is not the journal of a conversation's run.")
    return journal.conversation


def status_of(journal: Journal, key: str) -> ToolStatus:
    """Return an action's status. One that is running has no outcome, so it is `in_doubt` too."""
    effect, approval = journal.effects.get(key), journal.proposals.get(key)
    if effect is not None and effect.outcome is not Outcome.NOT_APPLIED:
        return "in_doubt" if effect.outcome is None else "applied" if effect.outcome is Outcome.APPLIED else "rejected"
    if approval is None:
        action = conversation_of(journal).actions.get(key)
        return "in_doubt" if action and action.is_earlier_doubt else "not_started"
    return "refused" if approval.value is None else "awaiting_approval"


def is_final(journal: Journal, key: str) -> bool:
    """Whether this run waits for nothing more of the action."""
    status = status_of(journal, key)
    return status != "awaiting_approval" and (status != "in_doubt" or key not in journal.effects)


def arguments_of(journal: Journal, key: str) -> dict[str, Json]:
    """Return the arguments with which an action is made: the reviewer's, if they changed them."""
    approval = journal.proposals.get(key)
    given = None if approval is None else approval.value
    return (conversation_of(journal).actions[key].arguments if given is None else given) or {}


def is_approved_and_unmade(journal: Journal, key: str) -> bool:
    return status_of(journal, key) == "awaiting_approval" and journal.proposals[key].outcome is not None


class Situation(NamedTuple):
    journal: Journal
    head: Head
    running: Container[str]  # The actions that this process is making or resolving.

    def actions_of(self, tool: str) -> dict[str, ActionEntry]:
        return {key: each for key, each in conversation_of(self.journal).actions.items() if each.tool == tool}

    def has_unused_settlement(self, key: str) -> bool:
        return key in self.journal.effects and self.journal.effects[key].id in self.head.unused_settlements

    def is_in_doubt(self, key: str) -> bool:
        is_open = key in self.journal.effects and self.journal.effects[key].outcome is None
        return key not in self.running and (is_open or self.has_unused_settlement(key))

    def may_make_approved(self, key: str) -> bool:
        if not is_approved_and_unmade(self.journal, key):
            return False
        return not any(map(self.is_in_doubt, self.actions_of(conversation_of(self.journal).actions[key].tool)))

    def needs_work(self, key: str) -> bool:
        """Whether the run's owner must act on this action now, whether or not any call asks for it."""
        if key in self.running:
            return False
        effect = self.journal.effects.get(key)
        is_unattended_doubt = effect is not None and effect.outcome is None and not (effect.held or effect.in_review)
        is_due = self.may_make_approved(key) and not conversation_of(self.journal).actions[key].needs_turn
        return is_unattended_doubt or is_due or self.has_unused_settlement(key)

    def is_at_rest(self, key: str) -> bool:
        """Whether the action's status can change only by a person's decision or a new call."""
        return key not in self.running and not self.needs_work(key)


class Knowledge(NamedTuple):
    """What the calling attempt has been told, or is waiting to be."""

    seen: Mapping[str, str]  # The status of each action that it was given.
    awaited: Container[str]  # Another of its calls is waiting for each of these.
    announced: str | None  # The action whose outcome started this turn, until an equal call has joined it.
    tried: Container[str]  # This call has waited for each of these already.
    # Calls that overlap this one tell of these. Its model chose it before it could read that, so it has not seen them.
    reported: Container[str]


@dataclass(frozen=True, slots=True)
class WaitFor:
    """Wait for this action, try to resolve it if it is in doubt, and decide again."""

    action: str


@dataclass(frozen=True, slots=True)
class Earlier:
    route: Route
    action: str


def earlier_action(
    tool: str, arguments: dict[str, Json], situation: Situation, knowledge: Knowledge
) -> WaitFor | Earlier | None:
    """Return what a call must do about the tool's earlier actions, or None if it may start a new one."""
    journal, actions, asked = situation.journal, situation.actions_of(tool), arguments_fingerprint(arguments)
    statuses = {key: status_of(journal, key) for key in actions}
    unseen = [
        key
        for key, action in actions.items()
        if statuses[key] not in ("not_started", knowledge.seen.get(key, action.seen)) or key in knowledge.reported
    ]
    for key, action in actions.items():
        is_open = not is_final(journal, key) or key in situation.running
        is_announced = key == knowledge.announced and statuses[key] != "not_started"
        is_equal = asked in (action.fingerprint, arguments_fingerprint(arguments_of(journal, key)))
        if is_equal and (is_open or is_announced or key in unseen):
            is_first = action.needs_turn and key not in situation.running and situation.may_make_approved(key)
            return Earlier("resume" if is_first else "join", key)
    others = [key for key in actions if key not in knowledge.awaited]
    for key in others:
        may_change = situation.is_in_doubt(key) or situation.needs_work(key)
        if key in situation.running or (may_change and key not in knowledge.tried):
            return WaitFor(key)
    if doubts := [key for key in actions if situation.is_in_doubt(key)]:
        return Earlier("block", doubts[0])
    untold_first = sorted((key for key in unseen if key in others), key=knowledge.reported.__contains__)
    return Earlier("report", untold_first[0]) if untold_first else None


def missing_facts(requires: tuple[str, ...], journal: Journal) -> list[str]:
    """Return the fields among `requires` that have no fact, or a contested one."""
    facts = journal.facts if requires else {}
    return [field for field in requires if field not in facts]
