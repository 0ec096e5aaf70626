"""Checks each row of an export, and joins the rows of each customer."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

from safepoint.admin.profile_import.cells import BadCell, looks_like_an_address, read_addresses, read_id
from safepoint.admin.profile_import.columns import Layout
from safepoint.admin.profile_import.dates import DateOrder, DateOrders, lacks_century
from safepoint.admin.profile_import.report import Note, Notes, Problem, Progress
from safepoint.admin.profile_import.spool import Entry, Spool
from safepoint.admin.table import Row, Table
from safepoint.core.errors import InvalidArgument
from safepoint.sdk.customers.calls import ADDRESSES_MAX

_ROWS_PER_REPORT = 1000
# What a report ends with, in its first column: "Total", "Grand Totals (12 records)", or a comment.
_FOOTER = re.compile(r"(?:grand |sub)?totals?(?::| \(.*\))?|# .*", re.IGNORECASE)


class CrmExport:
    """A file's customers. Nothing is stored until all of it has been read, as any row may repeat an id."""

    def __init__(self, layout: Layout, spool: Spool, region: str | None, dates: DateOrder | None = None) -> None:
        self.layout = layout
        self.spool = spool
        self.region = region
        self.notes = Notes()
        self._dates = DateOrders(dates)
        self._headings = {each.field: each.heading for each in layout.columns}

    def read(self, table: Table, progress: Progress) -> int:
        """Check and spool every row, and return how many there are."""
        rows = 0
        for row in table.rows():
            if overflow := table.overflow(row):
                self.spool.add_problem(Problem(row.line, row.number, None, "row", overflow))
            elif self._is_footer(row):
                self.notes.add(Note.NO_DATA, row.line)
                continue
            else:
                if missing := max(0, len(table.header) - len(row.cells)):
                    self.notes.add(Note.SHORT, row.line)
                self._read_row(row._replace(cells=row.cells + [""] * missing))
            if (rows := rows + 1) % _ROWS_PER_REPORT == 0:
                progress(rows)
        if not rows:
            raise InvalidArgument(f"{table.path} has no customers below its header.")
        for line in self.spool.lines_of_shared_addresses():
            self.notes.add(Note.SHARED, line)
        return rows

    def _is_footer(self, row: Row) -> bool:
        """Whether the row is no customer's. Salesforce ends a report with several lines of one cell each."""
        filled = [index for index, cell in enumerate(row.cells) if cell]
        is_alone = filled in ([0], [self.layout.id_index]) and not self._is_address_column(filled[0])
        has_id = self.layout.id_index > 0 and self.layout.id_index in filled
        return is_alone or (not has_id and _FOOTER.fullmatch(row.cells[0]) is not None)

    def _is_address_column(self, index: int) -> bool:
        return any(each.index == index and each.kind != "field" for each in self.layout.columns)

    def _read_row(self, row: Row) -> None:
        layout, note = self.layout, partial(self.notes.add, line=row.line)
        try:
            entry = Entry(read_id(row.cells[layout.id_index]), row.line, row.number, {}, {})
        except BadCell as error:
            self.spool.add_problem(Problem(row.line, row.number, layout.id_heading, "row", str(error)))
            return
        for column in layout.columns:
            if not (cell := row.cells[column.index]):
                continue
            if column.kind == "field":
                entry.fields[column.field] = unicodedata.normalize("NFC", cell)
                self._dates.learn(column.field, cell)
                if lacks_century(column.field, cell):
                    note(Note.DATE_CENTURY, column=column.heading)
                if looks_like_an_address(cell):
                    note(Note.UNMATCHED, column=column.heading)
                continue
            try:
                if found := read_addresses(column.kind, cell, self.region, partial(note, column=column.heading)):
                    entry.addresses[column.field] = found
            except BadCell as error:
                entry.has_bad_cell = True
                self.spool.add_problem(Problem(row.line, row.number, column.heading, "cell", str(error)))
        for index in layout.unnamed:
            if row.cells[index]:
                note(Note.UNNAMED, column=str(index + 1))
        self.spool.add(entry)

    def customers(self) -> Iterator[Entry]:
        """Yield each customer with the addresses of all their rows. Rows that disagree may be two people's."""
        for group in self.spool.by_customer():
            rows = map(self._with_iso_dates, group)
            first, agree = next(rows), True
            for other in rows:
                differing = (name for name, value in other.fields.items() if first.fields.get(name, value) != value)
                if (name := next(differing, None)) is None:
                    self.notes.add(Note.REPEATED, other.line)
                    _join(first, other)
                    continue
                agree = False
                cause = f"an earlier row of this id (first on line {first.line}) has another value. Keep one row."
                self.spool.add_problem(Problem(other.line, other.row, self._headings[name], "customer", cause))
            if agree:
                yield first

    def _with_iso_dates(self, entry: Entry) -> Entry:
        for name, cell in entry.fields.items():
            if (rewritten := self._dates.rewritten(name, cell)) is None:
                self.notes.add(Note.DATE_ORDER, entry.line, self._headings[name])
            entry.fields[name] = rewritten or cell
        return entry


def _join(first: Entry, other: Entry) -> None:
    first.fields |= other.fields
    first.has_bad_cell |= other.has_bad_cell
    for name, addresses in other.addresses.items():
        joined = first.addresses.setdefault(name, {})
        if len(joined) <= ADDRESSES_MAX:  # Past that the customer is refused, so more would only take memory.
            joined |= addresses
