"""What an import tells its user. It names lines and columns, and quotes no cell."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

_LINES_SHOWN = 5

# Called with how many rows or customers are done.
Progress = Callable[[int], None]


class Note(StrEnum):
    """A reading that is probably right, and that the user should know of."""

    NATIONAL = "Numbers with no country code, read as the region's"
    WITHOUT_PLUS = "Numbers with no plus, read as beginning with a country code"
    UNASSIGNED = "Numbers in no range known to be in use. Check their digits and their country code"
    PLACEHOLDER = "Cells such as N/A or 0000, read as having no address"
    SHARED = "Addresses that several customers have, which name none of them to an agent"
    DATE_ORDER = "Dates whose day and month could be swapped, kept as written. Name their order with --dates"
    DATE_CENTURY = "Dates with a two-digit year or as a count of days, kept as written. Export them with the full year"
    REPEATED = "Rows that repeat an id, joined to its first row"
    SHORT = "Rows with fewer cells than the header, read as if the last were empty"
    NO_DATA = "Lines left out as a footer, a total, or an id with nothing else"
    UNNAMED = "Cells left out as their column has no heading"
    UNMATCHED = "Cells like an address in a plain field. If it is the customer's, name it with --phone or --email"


@dataclass(slots=True)
class Noted:
    note: Note
    column: str | None
    count: int = 0
    first_lines: list[int] = field(default_factory=list)


class Notes:
    def __init__(self) -> None:
        self._noted: dict[tuple[Note, str | None], Noted] = {}

    def add(self, note: Note, line: int, column: str | None = None) -> None:
        noted = self._noted.setdefault((note, column), Noted(note, column))
        noted.count += 1
        if line not in noted.first_lines:
            noted.first_lines = sorted([*noted.first_lines, line])[:_LINES_SHOWN]

    def all(self) -> list[Noted]:
        return sorted(self._noted.values(), key=lambda each: list(Note).index(each.note))


@dataclass(frozen=True, slots=True)
class Problem:
    line: int
    row: int  # As a spreadsheet shows it.
    column: str | None
    left_out: Literal["cell", "row", "customer"]
    cause: str  # With the next step.


@dataclass(slots=True)
class Counts:
    rows: int = 0
    created: int = 0
    updated: int = 0
    unchanged: int = 0
    erased: int = 0  # Left out, as they were erased.
