"""Rewrites a column's dates as 2024-03-15, so that an agent reads a date of birth alike whoever saved the file."""

import contextlib
import functools
import re
from datetime import datetime
from enum import StrEnum


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


# A date, and any time of day, which stays as it is written.
_DATE = re.compile(
    r"(\d{1,2}([/.-])\d{1,2}\2\d{4}|\d{4}([/.])\d{1,2}\3\d{1,2}"
    r"|\d{1,2}[ -][a-z]{3,9}[ -]\d{4}|[a-z]{3,9} \d{1,2},? \d{4})"
    r"(,? \d{1,2}:\d\d[\d:.]*(?: ?[ap]m)?)?",
    re.IGNORECASE,
)
_EITHER_ORDER = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_FORMATS = {DateOrder.DAY_FIRST: ("%d %m %Y", *_EITHER_ORDER), DateOrder.MONTH_FIRST: ("%m %d %Y", *_EITHER_ORDER)}
_DATE_FIELD = re.compile(r"(?:^|_)(?:dob|birthday|since|created|updated|modified)(?:_|$)|date(?:_|$)")
# The year has two digits, or the date is a spreadsheet's count of days, which begins in 1900 or in 1904.
_WITHOUT_CENTURY = re.compile(r"\d{1,2}[/.-](?:\d{1,2}|[a-z]{3})[/.-]\d\d(?: .*)?|\d{5}(?:[.,]\d+)?", re.IGNORECASE)


def readings(cell: str) -> dict[DateOrder, str]:
    """Return the cell's date in ISO form, for each order in which it is a date."""
    if len(cell) > 50 or (found := _DATE.fullmatch(cell)) is None:
        return {}
    return {order: day + (found[4] or "").removeprefix(",") for order, day in _days(found[1]).items()}


def lacks_century(field: str, cell: str) -> bool:
    return bool(_WITHOUT_CENTURY.fullmatch(cell) and _DATE_FIELD.search(field))


@functools.lru_cache(maxsize=50_000)
def _days(text: str) -> dict[DateOrder, str]:
    days, spaced = {}, re.sub(r"\W+", " ", text)
    for order, formats in _FORMATS.items():
        for each in formats:
            with contextlib.suppress(ValueError):
                days[order] = datetime.strptime(spaced, each).date().isoformat()
                break
    return days


class DateOrders:
    """The order of day and month in each field: as the user gave it, or as dates such as 15/03/2024 prove."""

    def __init__(self, given: DateOrder | None) -> None:
        self._given = given
        self._proved: dict[str, set[DateOrder]] = {}

    def learn(self, field: str, cell: str) -> None:
        if len(found := readings(cell)) == 1:
            self._proved.setdefault(field, set()).update(found)

    def rewritten(self, field: str, cell: str) -> str | None:
        """Return the cell with its date in ISO form, as it is if it has none, or None if it could be two dates."""
        if not (found := readings(cell)):
            return cell
        if len(set(found.values())) > 1:
            orders = {self._given} if self._given else self._proved.get(field, set())
            return found[next(iter(orders))] if len(orders) == 1 else None
        return next(iter(found.values()))
