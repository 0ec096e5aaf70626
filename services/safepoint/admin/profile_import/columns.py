"""Decides what each column of a CRM's export holds, from its heading or from the user's options."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from safepoint.admin.table import Table, count_named, folded
from safepoint.core.errors import InvalidArgument

Kind = Literal["phone", "email", "address", "field"]

# These match a heading with nothing left but its letters and digits. An id of the second rank may be of the company or
# the account that the person belongs to, so it serves only when there is none of the first.
_IDS = (
    re.compile(
        r"(?:customer|cust|client|contact|record|user|member|person|external|hsobject)?id|vid"
        r"|(?:customer|client|member)(?:number|no|ref|reference)|recordidcontact|donotmodifycontact|kundennummer"
    ),
    re.compile(r"(?:account|lead)id|account(?:number|no)|customer|donotmodify(?:account|lead)"),
)
# The whole heading must be made of these words. So "Assistant Phone", "Owner Email" and "Email Opt Out" are fields.
_BEFORE = (
    "home|work|business|office|other|main|primary|secondary|alternate|alternative|alt|additional|personal|private"
    "|person|contact|customer|direct|daytime|evening|preferred|hs"
)
_AFTER = rf"{_BEFORE}|numbers?|num|no|nr|nummer|address|addresses|adresse|value|\d|c"  # Salesforce's custom `__c`.
_PHONE = "phones?|telephone|tel|mobile?|cell|landline|whatsapp|msisdn|telefono?|telefone|handy|movil|celular|portable"
_ADDRESSES: dict[Kind, re.Pattern[str]] = {
    "phone": re.compile(rf"(?:{_BEFORE})*(?:{_PHONE})+(?:{_AFTER})*"),
    "email": re.compile(rf"(?:{_BEFORE})*(?:e?mails?|courriel|correo(?:electronico)?)(?:{_AFTER})*"),
}


@dataclass(frozen=True, slots=True)
class Choices:
    """The columns that the user has named. Those named for a kind replace the ones that its headings would give."""

    id: str | None = None
    phones: Sequence[str] = ()
    emails: Sequence[str] = ()
    addresses: Sequence[str] = ()
    fields: Sequence[str] = ()
    skip: Sequence[str] = ()

    def by_kind(self) -> dict[Kind, Sequence[str]]:
        return {"phone": self.phones, "email": self.emails, "address": self.addresses, "field": self.fields}

    def score(self, row: list[str]) -> int:
        """Return how much a row looks like the header. A title may name a column, but has few cells."""
        if sum(bool(cell.strip()) for cell in row) < 2:
            return 0
        named = [name for names in self.by_kind().values() for name in names]
        has_id = count_named([self.id], row) if self.id else bool(_id_candidates(row))
        return 2 * has_id + any(map(address_kind, row)) + count_named(named, row)


@dataclass(frozen=True, slots=True)
class Column:
    index: int
    heading: str
    kind: Kind
    field: str  # Its name in the profile.


@dataclass(frozen=True, slots=True)
class Layout:
    id_index: int
    id_heading: str
    columns: list[Column]
    skipped: list[str]
    unnamed: list[int]  # The columns that have no heading.


def address_kind(heading: str) -> Kind | None:
    """Return whether a heading, or the field that is named after it, is of phone numbers or of e-mail addresses."""
    letters = _letters(heading)
    return next((kind for kind, pattern in _ADDRESSES.items() if pattern.fullmatch(letters)), None)


def layout_of(table: Table, choices: Choices) -> Layout:
    header, id_index = table.header, _id_index(table, choices.id)
    chosen: dict[int, Kind] = {}
    for kind, names in choices.by_kind().items():
        for index in table.indexes_of(names):
            if chosen.setdefault(index, kind) != kind:
                raise InvalidArgument(f"The column {header[index]!r} is given to two options. Keep one.")
    table.indexes_of([name for name in choices.skip if not count_named([name], header)])
    columns, skipped = [], []
    for index, heading in enumerate(header):
        found = address_kind(heading)
        by_heading = found if found and not choices.by_kind()[found] else None
        is_field = index != id_index and not choices.fields
        taken = chosen.get(index) or by_heading or ("field" if is_field else None)
        if heading and taken and not count_named(choices.skip, [heading]):
            columns.append(Column(index, heading, taken, _field_name(heading)))
        elif heading and index != id_index:
            skipped.append(heading)
    _refuse_clashes(table, columns)
    return Layout(id_index, header[id_index], columns, skipped, [at for at, name in enumerate(header) if not name])


def _id_index(table: Table, chosen: str | None) -> int:
    if chosen is not None:
        return table.indexes_of([chosen])[0]
    if len(found := _id_candidates(table.header)) == 1:
        return found[0]
    advice = "Name the one that your agents give to `identify`, with --id COLUMN."
    if found:
        names = " or ".join(repr(table.header[index]) for index in found)
        raise InvalidArgument(f"In {table.path}, the customer's id could be {names}. {advice}")
    raise InvalidArgument(f"{table.path} has no column that is plainly the customer's id. {table.contents()}. {advice}")


def _id_candidates(header: Sequence[str]) -> list[int]:
    headings = list(map(_letters, header))
    ranks = ([index for index, each in enumerate(headings) if pattern.fullmatch(each)] for pattern in _IDS)
    return next(filter(None, ranks), [])


def _refuse_clashes(table: Table, columns: Sequence[Column]) -> None:
    seen: dict[str, Column] = {}
    for column in columns:
        if (first := seen.setdefault(column.field, column)) is not column:
            raise InvalidArgument(
                f"In {table.path}, columns {first.index + 1} and {column.index + 1} would both be the field "
                f"{column.field!r}. Rename one, or leave it out with --skip {column.heading!r}."
            )


def _letters(heading: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", heading.casefold())))


def _field_name(heading: str) -> str:
    """Return "account_status" for "Account Status". Marks are kept, as many scripts write their vowels with them."""
    spaced = "".join(each if unicodedata.category(each)[0] in "LNM" else " " for each in folded(heading))
    name = "_".join(spaced.split())
    return "email" + name.removeprefix("e_mail") if name.startswith("e_mail") else name or heading
