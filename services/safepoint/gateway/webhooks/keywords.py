"""Reads the keyword fields of a vendor's event, and collects each keyword that the reader does not know."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from safepoint.gateway.webhooks.fields import field, text

# A value that does not look like this may be an address or a message in the wrong field.
_SAFE_TO_QUOTE = re.compile(r"(?!.*\d{3})[A-Za-z][\w.:{}-]{0,79}", re.ASCII)
_HEADER_KEYWORDS_MAX = 10


class UnknownKeyword(NamedTuple):
    field: str
    value: str | None  # None if the field is absent, or holds no text.


class Keywords:
    def __init__(self) -> None:
        self._unknown: dict[UnknownKeyword, None] = {}  # A set that keeps its order.

    @property
    def unknown(self) -> list[UnknownKeyword]:
        return list(self._unknown)

    def read(self, event: Any, *path: str, known: Container[str] | re.Pattern[str], optional: bool = False) -> str:
        """Return the keyword at `path` in lower case, and collect it unless it is `known`.

        An absent keyword is collected too, unless it is `optional`. Vendors' own samples spell one keyword in several
        cases, so write `known` in lower case.
        """
        value = text(event, *path)
        keyword = (value or "").lower()
        is_known = known.fullmatch(keyword) if isinstance(known, re.Pattern) else keyword in known
        if not is_known and not (optional and field(event, *path) in (None, "")):
            self._unknown[UnknownKeyword(".".join(path), value)] = None
        return keyword

    def as_header(self) -> str:
        """Return `field=value` for each unknown keyword, or only the field if its value is not safe to quote."""
        named = (
            f"{name}={value}" if value and _SAFE_TO_QUOTE.fullmatch(value) else name for name, value in self._unknown
        )
        return ", ".join(list(dict.fromkeys(named))[:_HEADER_KEYWORDS_MAX])
