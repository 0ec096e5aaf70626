"""The part of a run's journal that only a conversation has.

It holds what is still open. Messages, replies and the calls of the turn in hand are in the run's `History`.
"""

from typing import Any, Literal

from pydantic import Field

from safepoint.core.log.entries import JournalModel

CauseType = Literal["action", "approval", "proposal", "handoff", "claim", "signal", "timer", "call"]
EventKind = Literal["decision", "hand_back", "settlement", "signal", "timer"]


class Cause(JournalModel):
    """What starts a turn that has no message. `key` finds the entry of that `type` in the journal.

    The type `call` is no event: the agent speaks or acts unprompted in a live call. Its `value` has any transcript
    entries that the call brings from another run.
    """

    type: CauseType
    key: str
    kind: EventKind | Literal["call"]
    name: str
    status: str
    value: Any = None
    reviewer: str | None = None
    note: str | None = None


class TurnEntry(JournalModel):
    """The turn in hand."""

    attempts: int
    began: int
    cause: Cause | None = None
    # For the trace.
    call_spans: list[str] = Field(default_factory=list)  # Of its recorded calls.
    stops: int = 0  # Attempts that raised, or were given up in an outage or a shutdown.
    is_stopped: bool = False  # The latest attempt is one of them.


class ActionEntry(JournalModel):
    """One thing that a tool was asked to do. Its approval and its effect are in the journal under the same key."""

    tool: str
    arguments: dict[str, Any] | None  # As the model gave them. None if they are another customer's.
    fingerprint: str
    since: int
    seen: str | None = None  # The status that a turn was given, and then ended uninterrupted.
    needs_turn: bool = False  # Once approved, it starts a turn that makes it.
    is_earlier_doubt: bool = False  # A run that was cut off left it in doubt. That run has its review.
    announced: str | None = None  # The status for which a turn was started.
    # For the trace.
    turn: int = 0  # That asked for it.
    calls: int = 0  # Of the tool's function.
    called_at: int = 0  # When the last of them began.
    is_calling: bool = False  # That call has not ended, and its owner still has the run.


class Finish(JournalModel):
    result: Any = None
    summary: str | None = None
    outcome: str | None = None


class TurnChanges(JournalModel):
    """What a turn's end changes in the journal. They are spelled out, as readers apply external records later."""

    seen: dict[str, str] = Field(default_factory=dict)  # By action.
    announced: dict[str, str] = Field(default_factory=dict)
    signal: str | None = None  # Whose next value is consumed.
    awaited_claims: list[str] = Field(default_factory=list)  # All of them.
    timers: dict[str, int] = Field(default_factory=dict)  # All of them.
    finish: Finish | None = None
    taken_in: list[str] = Field(default_factory=list)  # The actions whose functions' requests are saved with the turn.
    # The keys of the entries that leave the journal.
    actions: list[str] = Field(default_factory=list)
    proposals: list[str] = Field(default_factory=list)
    handoffs: list[str] = Field(default_factory=list)
    claims: list[str] = Field(default_factory=list)


class ConversationEntry(JournalModel):
    turns: int = 0  # That have ended.
    answered: int = 0  # The messages among them.
    active_at: int = 0  # When the last turn ended.
    turn: TurnEntry | None = None
    actions: dict[str, ActionEntry] = Field(default_factory=dict)
    actions_made: int = 0
    awaited_claims: list[str] = Field(default_factory=list)  # Their final verdicts will start turns.
    timers: dict[str, int] = Field(default_factory=dict)
    finish: Finish | None = None  # Asked for by the handler. A later message cancels it.
    left_after: int | None = None  # The customer left after this many messages.
    parked: tuple[int | None, int | None] | None = None  # The last record's `seen` and `due`, if it parked.

    def next_action(self, tool: str) -> str:
        """Return the key of the tool's next action, which is also the name of its effect."""
        return f"{tool}#{self.actions_made + 1}"

    def add_action(self, action: ActionEntry) -> str:
        key = self.next_action(action.tool)
        self.actions[key], self.actions_made = action, self.actions_made + 1
        return key


class UnseenAction(JournalModel):
    """An action that was unseen or in doubt when its run ended. The conversation's next run begins with it."""

    action: ActionEntry
    value: Any = None
