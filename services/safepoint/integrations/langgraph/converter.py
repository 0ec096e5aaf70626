"""How one class is converted to storable values and back."""

from collections import Counter, deque
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

# The only factories that are called for what is stored, as they run no code but Python's own.
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple, deque, Counter, Decimal)}
SUBCLASSED = (str, int, float, list, tuple, dict, set, frozenset)


class Refused(Exception):
    """A value cannot be stored. The message says why."""


class Converter(NamedTuple):
    name: str
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]
    # For a class whose constructor is not run: gives what that would have set, beside the fields.
    attributes: Callable[[Any], dict[str, Any]] | None = None


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
