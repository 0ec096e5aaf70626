"""The base of the record types, which maps a type's fields to a record's header and data, and back."""

import dataclasses
from collections import defaultdict
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from safepoint.core.errors import BadRecord
from safepoint.core.log.records import Header, Kind
from safepoint.core.state.values import Json

T = TypeVar("T")


class _Location(NamedTuple):
    in_header: bool = False
    in_data: bool = False
    key: str | None = None  # The stored name, if it is not the field's own.


# A field with none of these annotations is a key of `content.data`, which is encrypted. The header is not.
InHeader = Annotated[T, _Location(in_header=True)]
InBoth = Annotated[T, _Location(in_header=True, in_data=True)]
AsName = Annotated[T, _Location(in_header=True, key="name")]
AsSubject = Annotated[T, _Location(in_header=True, key="subject")]
AsSeen = Annotated[T, _Location(in_header=True, key="seen")]
AsError = Annotated[T, _Location(in_header=True, key="error")]
WholeData = Annotated[T, _Location()]

_TYPES: dict[Kind, list[type["Body"]]] = defaultdict(list)
_REQUIRED = dataclasses.MISSING


@dataclass_transform(kw_only_default=True)
class Body:
    """What a record says, apart from its run, its time and its place in the chain.

    A subclass gives its kind and its constant header fields as class keywords. A field at its default is not stored.
    """

    kind: ClassVar[Kind]
    _constants: ClassVar[dict[str, Any]]
    # Each field's name, its stored key, whether it is in the header and in the data, and its default. Plain tuples, as
    # Python unpacks those fastest.
    _layout: ClassVar[list[tuple[str, str, bool, bool, Any]]]

    def __init_subclass__(cls, kind: Kind, **constants: Any) -> None:
        cls.kind, cls._constants, cls._layout = kind, constants, []
        for field in dataclasses.fields(dataclasses.dataclass(cls, kw_only=True, repr=False)):  # type: ignore[arg-type]
            ((in_header, in_data, key),) = getattr(field.type, "__metadata__", [_Location(in_data=True)])
            cls._layout.append((field.name, key or field.name, in_header, in_data, field.default))
        _TYPES[kind].append(cls)

    @property
    def event_name(self) -> str:
        return str(self._constants.get("event") or vars(self)["event"])

    def to_wire(self) -> tuple[dict[str, Any], Json]:
        """Return the header's fields, and the data or None."""
        values, header, data = vars(self), self._constants.copy(), {}
        for name, key, in_header, in_data, default in self._layout:
            if (value := values[name]) is not default:
                if in_header:
                    header[key] = value
                if in_data:
                    data[key] = value
                elif not in_header:
                    data = value
        return header, data or None

    @classmethod
    def _from_wire(cls, header: Header, data: Json) -> Self | None:
        """Return None if the record is of another type of the same kind."""
        for key, constant in cls._constants.items():
            if getattr(header, key) != constant:
                return None
        values, fields = {}, data or {}
        for name, key, in_header, in_data, default in cls._layout:
            if in_data:
                value = fields.get(key, default)
            else:
                value = getattr(header, key) if in_header else data
                value = default if value is None or value == default else value
            if value is _REQUIRED:
                return None
            values[name] = value
        return cls(**values)


def read_body(header: Header, data: Json) -> Body:
    """Return a record as the first type of its kind, in order of definition, whose required fields it has."""
    for candidate in _TYPES[header.kind]:
        if (body := candidate._from_wire(header, data)) is not None:
            return body
    raise BadRecord(f"invalid_record: a {header.kind} record lacks a field that its kind requires")
