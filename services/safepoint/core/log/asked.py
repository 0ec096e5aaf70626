"""What a tool's function, or a function of `turn.call`, asked of its turn, as it is stored with its result."""

from typing import Any

from pydantic import Field

from safepoint.core.log.conversation_entries import Finish
from safepoint.core.log.entries import JournalModel


class Edit(JournalModel):
    """One change to the state: sets the key at `path`, removes it, or appends the items in `value` to its list."""

    path: list[str]
    value: Any = None
    removes: bool = False
    appends_at: int | None = None  # How long the list was.


class Asked(JournalModel):
    """Only what a turn keeps in memory until its end. A claim, a handoff and the like have records of their own."""

    turn: int = 0
    # Functions that ask for something are numbered as they end, within the `group` that shares a state.
    group: str = ""
    number: int = 0
    overlaps_from: int = 0  # Those from this number up to its own ended while it ran.
    includes: list[str] = Field(default_factory=list)  # The ids of the functions that it called.
    edits: list[Edit] = Field(default_factory=list)
    unstorable: str | None = None  # Why the state could not be stored, in place of `edits`.
    timers: dict[str, int | None] = Field(default_factory=dict)
    finish: Finish | None = None
    answered: list[str] = Field(default_factory=list)  # The claims, proposals and handoffs whose answers it was given.
    undecided_claims: list[str] = Field(default_factory=list)
    checkpoints: list[str] = Field(default_factory=list)
    calls: list[tuple[str, str | None, int]] = Field(default_factory=list)  # Its own uses of `turn.call`.
    preface: str = ""
    in_tools: dict[str, str] = Field(default_factory=dict)  # As `TurnEnded` has them.

    @property
    def id(self) -> str:
        return f"{self.group}/{self.number}"
