"""Reads predictions and their outcomes from a CSV file."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from safepoint.admin.calibration.observations import Observation
from safepoint.admin.table import folded, read_columns
from safepoint.core.confidence import as_confidence
from safepoint.core.errors import InvalidArgument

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
    """Return the rows of each group, in the order of the groups' names."""
    names = [columns.confidence, *columns.outcome, *([] if columns.by is None else [columns.by])]
    groups: dict[str, list[Observation]] = defaultdict(list)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for number, cells in read_columns(path, names, encoding):
        read = partial(_read_cell, f"{path}, row {number}", dict(zip(names, cells, strict=True)))
        confidence = read(columns.confidence, partial(parse_share, in_percent="%" in columns.confidence))
        match columns.outcome:
            case (predicted, actual):
                correct = read(predicted, _label) == read(actual, _label)
            case (verdict,):
                correct = read(verdict, _yes_or_no)
        group = WHOLE_FILE if columns.by is None else read(columns.by, str)
        groups[folded(group)].append(Observation(f"row {number}", confidence, correct))
        spellings[folded(group)][group] += 1
    if not groups:
        raise InvalidArgument(f"{path} has no rows below its header.")
    return {spellings[group].most_common(1)[0][0]: groups[group] for group in sorted(groups)}


def _read_cell(where: str, row: dict[str, str], column: str, parse: Callable[[str], Any]) -> Any:
    try:
        if not row[column]:
            raise ValueError("the cell is empty. Fill it in, or remove the row")
        return parse(row[column])
    except ValueError as error:
        raise InvalidArgument(f"{where}, column {column!r}: {error}.") from None


def _label(cell: str) -> str:
    """Return a cell in the form that is compared. A column of whole numbers is often exported as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", folded(cell))


def _yes_or_no(cell: str) -> bool:
    if (word := _label(cell)) not in _RIGHT | _WRONG:
        raise ValueError("expected true or false, yes or no, or 1 or 0")
    return word in _RIGHT
