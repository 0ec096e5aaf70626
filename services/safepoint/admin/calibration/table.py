"""Finds named columns in a CSV file as spreadsheets save it: any usual separator, titles above, empty rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from safepoint.core.errors import InvalidArgument

_SEPARATORS = ",;\t|"
_HEADER_ROW_MAX = 100
# The csv module's own limit is too small for a column that holds a conversation.
_CELL_CHARS_MAX = 64 * 1024 * 1024


def folded(text: str) -> str:
    """Return the form in which cells are compared, where letter case and spacing make no difference."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_columns(path: Path, columns: Sequence[str], encoding: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number, as a spreadsheet shows it, and its cells in `columns`."""
    csv.field_size_limit(_CELL_CHARS_MAX)
    text = _text_of(path, encoding)
    separator, number, header = _find_header(path, text, columns)
    indexes = [_index_of(path, column, header) for column in columns]
    try:
        for row in islice(_rows(text, separator, strict=True), number, None):
            number += 1
            if not any(cell.strip() for cell in row) or row == header:
                continue
            if any(cell.strip() for cell in row[len(header) :]):
                raise InvalidArgument(
                    f"{path}, row {number}: it has {len(row)} cells and the header has {len(header)}. "
                    f"Put double quotes around a cell that holds {separator!r}."
                )
            yield number, [row[index].strip() if index < len(row) else "" for index in indexes]
    except csv.Error as error:
        raise InvalidArgument(f"{path}, row {number + 1}: {error}. Check that row's double quotes.") from None


def _text_of(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding=encoding)
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise InvalidArgument(f"There is no text encoding {encoding!r}. Try cp1252 or utf-16.") from None
    except UnicodeError:
        raise InvalidArgument(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, "
            "or name its encoding, such as `--encoding cp1252` or `--encoding utf-16`."
        ) from None


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _heading(text: str) -> str:
    return re.sub(r"[ _-]+", " ", folded(text))


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the separator, the number and the cells of the first row that names every column."""
    nearest: list[str] = []
    missing = list(columns)
    for separator in _SEPARATORS:
        for number, row in enumerate(islice(_rows(text, separator, strict=False), _HEADER_ROW_MAX), 1):
            headings = set(map(_heading, row))
            absent = [column for column in columns if _heading(column) not in headings]
            if not absent:
                return separator, number, row
            if len(absent) < len(missing):
                nearest, missing = row, absent
    advice = (
        f"Its columns are {', '.join(repr(cell) for cell in nearest if cell)}"
        if nearest
        else f"It needs a header among its first {_HEADER_ROW_MAX} rows, with commas, semicolons, tabs or bars between"
    )
    raise InvalidArgument(f"{path} has no column {' or '.join(map(repr, missing))}. {advice}.")


def _index_of(path: Path, column: str, header: list[str]) -> int:
    exact = [index for index, cell in enumerate(header) if cell == column]
    indexes = exact or [index for index, cell in enumerate(header) if _heading(cell) == _heading(column)]
    if len(indexes) > 1:
        raise InvalidArgument(f"{path} has {len(indexes)} columns named {column!r}. Rename all but the one to read.")
    return indexes[0]
