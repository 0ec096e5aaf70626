"""Streams a CSV file as spreadsheets save it: any usual separator, titles above the header, empty rows."""

import contextlib
import csv
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from safepoint.core.errors import InvalidArgument

_SEPARATORS = ",;\t|"
_HEADER_ROW_MAX = 100
# The csv module's own limit is too small for a column that holds a conversation.
_CELL_CHARS_MAX = 64 * 1024 * 1024

_NEEDS_A_HEADER = (
    f"It needs a header among its first {_HEADER_ROW_MAX} rows, with commas, semicolons, tabs or bars between"
)


class Row(NamedTuple):
    number: int  # As a spreadsheet shows it.
    line: int  # Where it begins in a text editor, which differs once a cell has held a line break.
    cells: list[str]  # Stripped. There may be fewer than the header has, or more.


def folded(text: str) -> str:
    """Return the form in which cells are compared, where letter case and spacing make no difference."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def count_named(columns: Iterable[str], header: Sequence[str]) -> int:
    """Return how many of the columns the header has."""
    headings = set(map(_heading, header))
    return sum(_heading(column) in headings for column in columns)


class Table:
    """A file whose header is the first row with the highest `score`. If none scores, `header` is empty."""

    def __init__(self, path: Path, lines: Iterator[str], score: Callable[[list[str]], int]) -> None:
        csv.field_size_limit(_CELL_CHARS_MAX)
        first = list(islice(lines, _HEADER_ROW_MAX))
        self.path = path
        self.header: list[str] = []
        self._lines = chain(first, lines)
        self._separator, self._header_number, best = ",", 0, 0
        for separator in _SEPARATORS:
            for number, row in enumerate(csv.reader(first, delimiter=separator, skipinitialspace=True), 1):
                if (points := score(row)) > best:
                    best, self._separator, self._header_number = points, separator, number
                    self.header = [cell.strip() for cell in row]

    def indexes_of(self, columns: Sequence[str]) -> list[int]:
        if missing := [column for column in columns if not count_named([column], self.header)]:
            raise InvalidArgument(f"{self.path} has no column {' or '.join(map(repr, missing))}. {self.contents()}.")
        return list(map(self._index_of, columns))

    def _index_of(self, column: str) -> int:
        exact = [index for index, cell in enumerate(self.header) if cell == column]
        indexes = exact or [index for index, cell in enumerate(self.header) if _heading(cell) == _heading(column)]
        if len(indexes) > 1:
            raise InvalidArgument(
                f"{self.path} has {len(indexes)} columns named {column!r}. Rename all but the one to read."
            )
        return indexes[0]

    def contents(self) -> str:
        """Return a sentence, with no full stop, for someone whose column was not found."""
        names = ", ".join(repr(cell) for cell in self.header if cell)
        return f"Its columns are {names}" if names else _NEEDS_A_HEADER

    def rows(self) -> Iterator[Row]:
        """Yield the rows below the header, less those that are empty or repeat it. It can be called once."""
        reader = csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        number, line = 1, 1
        try:
            for row in reader:
                cells = [cell.strip().removeprefix("\ufeff") for cell in row]  # Joined files keep each one's mark.
                if number > self._header_number and any(cells) and cells != self.header:
                    yield Row(number, line, cells)
                number, line = number + 1, reader.line_num + 1
        except csv.Error as error:
            where = f"row {number}" if line == number else f"row {number} (line {line})"
            raise InvalidArgument(f"{self.path}, {where}: {error}. Check that row's double quotes.") from None

    def overflow(self, row: Row) -> str | None:
        """Return what is wrong with a row that has text beyond the last column, if it has."""
        if not any(row.cells[len(self.header) :]):
            return None
        return (
            f"it has {len(row.cells)} cells and the header has {len(self.header)}. "
            f"Put double quotes around a cell that holds {self._separator!r}."
        )


@contextlib.contextmanager
def open_table(path: Path, encoding: str, score: Callable[[list[str]], int]) -> Iterator[Table]:
    with contextlib.closing(_lines_of(path, encoding)) as lines:
        yield Table(path, lines, score)


def read_columns(path: Path, columns: Sequence[str], encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number, as a spreadsheet shows it, and its cells in `columns`."""
    with open_table(path, encoding, lambda row: count_named(columns, row)) as table:
        indexes = table.indexes_of(columns)
        for row in table.rows():
            if overflow := table.overflow(row):
                raise InvalidArgument(f"{path}, row {row.number}: {overflow}")
            yield row.number, [row.cells[index] if index < len(row.cells) else "" for index in indexes]


def _lines_of(path: Path, encoding: str) -> Generator[str, None, None]:
    try:
        with path.open(encoding=encoding) as file:
            yield from file
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise InvalidArgument(f"There is no text encoding {encoding!r}. Try cp1252 or utf-16.") from None
    except UnicodeError:
        raise InvalidArgument(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, "
            "or name its encoding, such as `--encoding cp1252` or `--encoding utf-16`."
        ) from None


def _heading(text: str) -> str:
    return re.sub(r"[ _-]+", " ", folded(text))
