"""Encodes a graph's values as JSON, and decodes them.

{"$type": "AIMessage", "value": {"content": "Hello"}}     an instance of a class; it may also have "attributes"
{"$list": "messages", "items": "0-40,42"}                 a list, by its items' numbers in a group
{"a": 1, "b": 2, "$order": ["b", "a"]}                    a dict, as 0.1.0 stored it; only ever read
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import orjson
import ormsgpack
from langgraph.types import Send
from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from safepoint.core.errors import BadRecord, SafepointError, StateMismatch, UnstorableValue
from safepoint.core.limits import DEPTH_MAX
from safepoint.core.state.values import EXACT_TYPES, Json, subscript
from safepoint.integrations.langgraph.converter import Refused
from safepoint.integrations.langgraph.data_classes import set_attributes
from safepoint.integrations.langgraph.list_items import LIST, Items, ListItemStore, numbers_in
from safepoint.integrations.langgraph.secret_names import names_a_secret
from safepoint.integrations.langgraph.type_registry import TypeRegistry
from safepoint.integrations.langgraph.unstored import Unstored

TYPE = "$type"
_ORDER = "$order"
_RESERVED = frozenset({TYPE, LIST, _ORDER})

# A list of shorter strings, or of numbers, is smaller than its entries in a group would be.
_ITEM_CHARS_MIN = 64
_INLINE = (type(None), int, float, Send)  # A `Send` may carry the whole conversation, whose own list is stored by item.
_OBJECTS = " (objects)"
_MODEL = ormsgpack.Ext(0, b"")


class _TooDeep(Refused):
    """The whole value or list item is refused, as a value that contains itself has no innermost part to leave out."""


class Codec:
    def __init__(self, types: TypeRegistry, on_refusal: Callable[[UnstorableValue], None] | None = None) -> None:
        """With `on_refusal`, a value that cannot be stored is reported to that, and an `Unstored` takes its place."""
        self.types = types
        self._on_refusal = on_refusal

    def encode(self, value: Any, channel: str, lists: ListItemStore | None = None, depth: int = 0) -> Json:
        try:
            return self._encode(value, channel, lists, depth)
        except _TooDeep as refused:
            return self._refuse(channel, refused)

    def _refuse(self, group: str, refused: Refused) -> Json:
        error = UnstorableValue(f"state{subscript(group.removesuffix(_OBJECTS))}", str(refused))
        if self._on_refusal is None:
            raise error from None
        self._on_refusal(error)
        return unstored(str(refused))

    def _encode(self, value: Any, group: str, lists: ListItemStore | None, depth: int) -> Json:
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_unicode(value):
                return value
        elif value is None or cls is bool:
            return value
        elif cls is int:
            if -(2**63) <= value < 2**64:
                return value
        elif cls is float:
            if math.isfinite(value):
                return value
        elif depth >= DEPTH_MAX:
            raise _TooDeep(f"it contains itself, or is nested more than {DEPTH_MAX} deep")
        elif cls is dict:
            if _has_plain_keys(value):
                return self._dict(value, group, lists, depth + 1)
            lists = None
        elif cls is list:
            return self._list(value, group, lists, depth + 1)
        try:
            if (converter := self.types.converter_of(cls)) is None:
                raise Refused(_why_not_storable(value))
            parts = converter.dump(value)
        except Refused as refused:
            return self._refuse(group, refused)
        stored = {TYPE: converter.name, "value": self._encode(parts, group, lists, depth + 1)}
        if converter.attributes and (attributes := converter.attributes(value)):
            stored["attributes"] = {key: self._attribute(cls, key, each, depth) for key, each in attributes.items()}
        return stored

    def _attribute(self, cls: type, key: str, value: Any, depth: int) -> Json:
        """Encode what a constructor set. That may be a client or a secret, which the code may never need again."""
        if not names_a_secret(key):
            with contextlib.suppress(UnstorableValue):
                return Codec(self.types).encode(value, key, depth=depth + 1)
        return unstored(f"only the code of {cls.__name__} can make its {key}, and that runs if `types=` lists it")

    def _dict(self, value: dict[str, Any], group: str, lists: ListItemStore | None, depth: int) -> Json:
        # A graph's input and a `Send` hold the state's lists under the channels' names.
        known = lists.items if lists else ()
        stored = dict(value)
        for key, each in value.items():
            if not (type(each) is str and each.isascii()):
                stored[key] = self._encode(each, key if key in known else group, lists, depth)
        return stored

    def _list(self, value: list[Any], group: str, lists: ListItemStore | None, depth: int) -> Json:
        if lists is None or not any(map(_is_worth_numbering, value)):
            return [self._encode(each, group, lists, depth) for each in value]
        # An input's messages are dicts until the reducer has seen them. In one group they would break up its ranges.
        lists.items.setdefault(group, {})
        if type(value[0]) is not dict and isinstance(value[0], BaseModel):  # The first test is far quicker.
            group = group + _OBJECTS
        return lists.store(group, value, self._pack, lambda item: self.encode(item, group, None, depth))

    def _pack(self, value: Any) -> bytes | None:
        """Return bytes that tell values apart, far quicker than encoding would. The bytes are never decoded."""
        try:
            return ormsgpack.packb(value, default=self._pack_object, option=EXACT_TYPES)
        except ormsgpack.MsgpackEncodeError:
            return None

    def _pack_object(self, value: Any) -> Any:
        converter = self.types.converter_of(type(value))
        if converter and not converter.attributes and isinstance(value, BaseModel):
            return [_MODEL, converter.name, value.__dict__, value.__pydantic_extra__]
        return ormsgpack.Ext(1, orjson.dumps(Codec(self.types).encode(value, "")))

    def decode(self, stored: Json, items: Items) -> Any:
        """Return a fresh copy, which the graph may change."""
        cls = type(stored)
        if cls is list:
            return [self.decode(each, items) for each in stored]
        if cls is not dict:
            return stored
        if LIST in stored:
            try:
                found = [items[stored[LIST]][str(number)][1] for number in numbers_in(stored)]
            except KeyError:
                raise BadRecord("A stored list lacks an item. Run `safepoint runs verify`.") from None
            return [self.decode(each, items) for each in found]
        if _ORDER in stored:
            return {key: self.decode(stored[key], items) for key in stored[_ORDER]}
        if TYPE not in stored:
            return {key: each if type(each) is str else self.decode(each, items) for key, each in stored.items()}
        converter = self.types.named(stored[TYPE])
        parts = self.decode(stored["value"], items)
        try:
            made = converter.load(parts)
            if converter.attributes and "attributes" in stored:
                set_attributes(made, self.decode(stored["attributes"], items))
            return made
        except SafepointError:
            raise
        except Exception as error:  # Its message may quote the customer.
            raise StateMismatch(
                f"A stored {converter.name} does not fit the class as it is now ({type(error).__name__}). "
                "Keep its old members, and give new fields defaults."
            ) from None


def unstored(why: str) -> Json:
    return {TYPE: Unstored.__name__, "value": why}


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or key in _RESERVED or not (key.isascii() or _is_unicode(key)):
            return False
    return True


def _is_worth_numbering(item: object) -> bool:
    if isinstance(item, str):
        return len(item) >= _ITEM_CHARS_MIN
    return not isinstance(item, _INLINE)


def _why_not_storable(value: object) -> str:
    cls = type(value)
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return (
            f"a {cls.__name__} is never stored; pass it in the invocation's `context` or `configurable`, "
            "or store its `get_secret_value()` if it may be kept"
        )
    return f"{cls.__name__} is not a data class; convert it to JSON's types, a pydantic model or a dataclass"
