"""Holds a file's rows and problems on disk, so that rows of one customer meet with no more memory for a larger file."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator
from dataclasses import astuple, dataclass

import orjson

from safepoint.admin.profile_import.report import Problem
from safepoint.core.errors import ConfigError

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE entries (customer TEXT, line INTEGER, body BLOB);
CREATE TABLE addresses (address TEXT, customer TEXT, line INTEGER);
CREATE TABLE problems (line INTEGER, row INTEGER, heading TEXT, left_out TEXT, cause TEXT);
"""


@dataclass(slots=True)
class Entry:
    """What one row, or all the rows of one customer, say. An empty or bad cell says nothing."""

    customer: str
    line: int
    row: int
    fields: dict[str, str]
    addresses: dict[str, dict[str, str]]  # For each field of addresses: each as it is shown, and its normal form.
    has_bad_cell: bool = False


class Spool:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_TABLES)

    def add(self, entry: Entry) -> None:
        self._database.execute(
            "INSERT INTO entries VALUES (?, ?, ?)", (entry.customer, entry.line, orjson.dumps(entry))
        )
        addresses = [(each, entry.customer, entry.line) for cell in entry.addresses.values() for each in cell.values()]
        self._database.executemany("INSERT INTO addresses VALUES (?, ?, ?)", addresses)

    def by_customer(self) -> Iterator[Iterator[Entry]]:
        """Yield each customer's rows, in the file's order."""
        rows = self._database.execute("SELECT customer, body FROM entries ORDER BY customer, line")
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            yield (Entry(**orjson.loads(body)) for _, body in group)

    def customer_count(self) -> int:
        return int(self._database.execute("SELECT count(DISTINCT customer) FROM entries").fetchone()[0])

    def lines_of_shared_addresses(self) -> Iterator[int]:
        """Yield the first line of each address that several customers have."""
        query = "SELECT min(line) FROM addresses GROUP BY address HAVING min(customer) < max(customer)"
        return (line for (line,) in self._database.execute(query))

    def add_problem(self, problem: Problem) -> None:
        self._database.execute("INSERT INTO problems VALUES (?, ?, ?, ?, ?)", astuple(problem))

    def problems(self) -> Iterator[Problem]:
        return itertools.starmap(Problem, self._database.execute("SELECT * FROM problems ORDER BY line, rowid"))

    def problem_count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM problems").fetchone()[0])


@contextlib.contextmanager
def open_spool() -> Iterator[Spool]:
    """SQLite unlinks a database that has no name as it creates it, so not even a kill leaves customers on the disk."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            yield Spool(database)
    except sqlite3.OperationalError as error:
        raise ConfigError(
            f"The import's temporary file failed: {error}. Set TMPDIR to a folder with more room, and run it again."
        ) from None
