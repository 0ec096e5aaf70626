"""Predictions and their outcomes, from the cells of a CSV file."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from safepoint.admin.calibration.observations import Observation
from safepoint.admin.calibration.table import folded, read_columns
from safepoint.core.confidence import as_confidence
from safepoint.core.errors import InvalidArgument

Value = TypeVar("Value")

WHOLE_FILE = "all"

_NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{1,3})?) ?(%?)")
# Spreadsheets write TRUE and FALSE in their own language.
_RIGHT = frozenset({"true", "t", "yes", "y", "1", "correct", "right", "wahr", "vrai", "verdadero", "vero"})
_WRONG = frozenset({"false", "f", "no", "n", "0", "incorrect", "wrong", "falsch", "faux", "falso"})


@dataclass(frozen=True, slots=True)
class Columns:
    confidence: str
    outcome: tuple[str] | tuple[str, str]  # Whether it was correct; or the predicted and the actual value.
    by: str | None = None


def parse_share(text: str, *, in_percent: bool = False) -> float:
    """Read 0.82, 0,82 or 82%. A comma can only be a decimal mark, as no share reaches a thousand."""
    if match := _NUMBER.fullmatch(folded(text)):
        # In decimal, so that 57% is the same number as 0.57.
        share = Decimal(match[1].replace(",", ".")) / (100 if match[2] or in_percent else 1)
        with contextlib.suppress(InvalidArgument):
            return as_confidence(share)
    raise ValueError("expected a number from 0 to 1, such as 0.82, or a percentage with its sign, such as 82%")


def read_observations(path: Path, columns: Columns, encoding: str = "utf-8-sig") -> dict[str, list[Observation]]:
    """The rows of each group, in the order of the groups' names."""
    names = [columns.confidence, *columns.outcome, *([] if columns.by is None else [columns.by])]
    groups: dict[str, list[Observation]] = defaultdict(list)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for number, cells in read_columns(path, names, encoding):
        row = _Row(path, number, dict(zip(names, cells, strict=True)))
        confidence = row.read(columns.confidence, lambda cell: parse_share(cell, in_percent="%" in columns.confidence))
        match columns.outcome:
            case (predicted, actual):
                correct = row.read(predicted, _label) == row.read(actual, _label)
            case (marked,):
                correct = row.read(marked, _yes_or_no)
        group = WHOLE_FILE if columns.by is None else row.read(columns.by, str)
        groups[folded(group)].append(Observation(f"row {number}", confidence, correct))
        spellings[folded(group)][group] += 1
    if not groups:
        raise InvalidArgument(f"{path} has no rows below its header.")
    return {spellings[group].most_common(1)[0][0]: groups[group] for group in sorted(groups)}


@dataclass(frozen=True, slots=True)
class _Row:
    path: Path
    number: int
    cells: dict[str, str]

    def read(self, column: str, parse: Callable[[str], Value]) -> Value:
        try:
            if not self.cells[column]:
                raise ValueError("the cell is empty. Fill it in, or remove the row")
            return parse(self.cells[column])
        except ValueError as error:
            raise InvalidArgument(f"{self.path}, row {self.number}, column {column!r}: {error}.") from None


def _label(cell: str) -> str:
    """A column of whole numbers is often exported as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", folded(cell))


def _yes_or_no(cell: str) -> bool:
    if (word := _label(cell)) not in _RIGHT | _WRONG:
        raise ValueError("expected true or false, yes or no, or 1 or 0")
    return word in _RIGHT
