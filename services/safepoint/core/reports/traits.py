"""What a report knows of each run, and the filters that lead from a figure to its runs."""

from dataclasses import dataclass
from enum import StrEnum, auto

from safepoint.core.reports.tally import Tally

WEEK_MICROSECONDS = 7 * 86_400 * 1_000_000


class Trait(StrEnum):
    """What a run must have, to be among those that a report's figure counts."""

    NO_PERSON = auto()
    PERSON = auto()
    HANDOFF = auto()
    APPROVAL = auto()
    CRASH = auto()
    FAILED_TURN = auto()
    TOOL_TROUBLE = auto()
    FAILED_TOOL = auto()
    DOUBT = auto()
    REPEAT_CONTACT = auto()
    CAME_BACK = auto()
    OPEN = auto()
    UNCOUNTED = auto()


# The traits that are a count above zero, by its key in `Tally.counts`, or in a tool's counts.
RUN_COUNTS = {
    Trait.PERSON: "person",
    Trait.HANDOFF: "handoffs",
    Trait.APPROVAL: "approvals",
    Trait.CRASH: "crashes",
    Trait.FAILED_TURN: "failed_turns",
}
TOOL_COUNTS = {Trait.TOOL_TROUBLE: ("failed", "in_doubt"), Trait.FAILED_TOOL: ("failed",), Trait.DOUBT: ("in_doubt",)}
# The traits behind a sum, which a moved run adds to. The others are behind a count of runs, which leaves it out.
SUM_TRAITS = (Trait.APPROVAL, Trait.CRASH, Trait.FAILED_TURN, Trait.FAILED_TOOL, Trait.DOUBT)


@dataclass(slots=True)
class ReportedRun:
    created_at: int
    key: str
    group: str | None  # Its value of the label that the report is grouped by.
    outcome: str | None
    has_customer: bool
    repeat_contact: bool  # Another run of its customer began in the week before it.
    came_back: bool  # Another began in the week after it.
    moved: bool  # It is the anonymous start of a live call that went on in its verified caller's run.
    tally: Tally | None  # None if an earlier release stored the run, and it has not been counted since.
