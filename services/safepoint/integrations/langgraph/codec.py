"""Encodes a graph's values as JSON, and decodes them.

{"$type": "AIMessage", "value": {"content": "Hello"}}     an instance of an allowed class
{"$list": "messages", "items": "0-40,42"}                 a list, by its items' numbers in a group
{"a": 1, "b": 2, "$order": ["b", "a"]}                    a dict, as 0.1.0 stored it; only ever read
"""

import math
from typing import Any

import orjson
import ormsgpack
from langgraph.types import Send
from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from safepoint.core.errors import BadRecord, SafepointError, StateMismatch, UnstorableValue
from safepoint.core.limits import DEPTH_MAX
from safepoint.core.state.values import EXACT_TYPES, Json, subscript
from safepoint.integrations.langgraph.list_items import LIST, Items, ListItemStore, numbers_in
from safepoint.integrations.langgraph.type_registry import Refused, TypeRegistry, can_be_allowed

TYPE = "$type"
_ORDER = "$order"
_RESERVED = frozenset({TYPE, LIST, _ORDER})

# A list of shorter strings, or of numbers, is smaller than its entries in a group would be.
_ITEM_CHARS_MIN = 64
_INLINE = (type(None), int, float, Send)  # A `Send` may carry the whole conversation, whose own list is stored by item.
_MODEL = ormsgpack.Ext(0, b"")


class Codec:
    def __init__(self, types: TypeRegistry) -> None:
        self.types = types

    def encode(self, value: Any, channel: str, lists: ListItemStore | None = None) -> Json:
        try:
            return self._encode(value, channel, lists, 0)
        except Refused as refused:
            raise UnstorableValue(f"state{subscript(channel)}", str(refused)) from None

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
            raise Refused(f"it contains itself, or is nested more than {DEPTH_MAX} deep")
        elif cls is dict:
            if all(map(_is_plain_key, value)):
                return self._dict(value, group, lists, depth + 1)
            lists = None
        elif cls is list:
            return self._list(value, group, lists, depth + 1)
        if converter := self.types.by_class.get(cls):
            return {TYPE: converter.name, "value": self._encode(converter.dump(value), group, lists, depth + 1)}
        raise Refused(_why_not_allowed(value))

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
            group = f"{group} (objects)"
        return lists.store(group, value, self._pack, lambda item: self._encode(item, group, None, depth))

    def _pack(self, value: Any) -> bytes | None:
        """Return bytes that tell values apart, far quicker than encoding would. The bytes are never decoded."""
        try:
            return ormsgpack.packb(value, default=self._pack_object, option=EXACT_TYPES)
        except ormsgpack.MsgpackEncodeError:
            return None

    def _pack_object(self, value: Any) -> Any:
        if (converter := self.types.by_class.get(type(value))) and isinstance(value, BaseModel):
            return [_MODEL, converter.name, value.__dict__, value.__pydantic_extra__]
        return ormsgpack.Ext(1, orjson.dumps(self._encode(value, "", None, 0)))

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
            return converter.load(parts)
        except SafepointError:
            raise
        except Exception as error:  # Its message may quote the customer.
            raise StateMismatch(
                f"A stored {converter.name} does not fit the class as it is now ({type(error).__name__}). "
                "Keep its old members, and give new fields defaults."
            ) from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_plain_key(key: object) -> bool:
    return type(key) is str and key not in _RESERVED and (key.isascii() or _is_unicode(key))


def _is_worth_numbering(item: object) -> bool:
    if isinstance(item, str):
        return len(item) >= _ITEM_CHARS_MIN
    return not isinstance(item, _INLINE)


def _why_not_allowed(value: object) -> str:
    cls = type(value)
    if isinstance(value, BaseException):
        return f"an exception ({cls.__name__}) would not come back as one; store its `str` or `repr`"
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return (
            f"a {cls.__name__} is never stored; pass it in the invocation's `context` or `configurable`, "
            "or store its `get_secret_value()` if it may be kept"
        )
    if can_be_allowed(cls):
        advice = f"list it, or a state schema that names it, as in `SafepointSaver(sp, types=[{cls.__name__}])`"
    else:
        advice = "convert it to JSON's types, or to a pydantic model or dataclass that `types=` lists"
    return f"{cls.__name__} is not an allowed type; {advice}"
