"""Joins several writes into one statement, which takes one round trip and is a transaction by itself."""

import functools
import re

from safepoint.adapters.postgres.database import sql

_COMMENT = re.compile(r"--.*")
_PARAMETER = re.compile(r"(?<=\$)\d+")


@functools.cache
def joined(namespace: str, writes: tuple[str, ...], last: str) -> str:
    """Return a statement that takes the writes' arguments in order. No write sees the rows of another.

    The query `last` may read what a write returns, under that write's name.
    """
    parts, parameters = [], 0
    for name in writes:
        query = _COMMENT.sub("", sql(namespace, f"queries/{name}.sql"))
        parts.append(f"{name} AS ({_renumbered(query, parameters)})")
        parameters += len(set(_PARAMETER.findall(query)))
    return f"WITH {', '.join(parts)}\n{sql(namespace, f'queries/{last}.sql')}"


def _renumbered(query: str, after: int) -> str:
    return _PARAMETER.sub(lambda number: str(int(number[0]) + after), query)
