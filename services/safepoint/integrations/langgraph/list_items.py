"""Stores each item of a thread's lists once, however many checkpoints, writes and subgraphs hold it.

An item never changes, and has a number in a named group. A list is ranges of numbers. Items are recognised by
their content, so an item that a node has changed in place counts as new.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel

from safepoint.core.names import hash_of
from safepoint.core.state.unchanged_prefix import array_header_bytes
from safepoint.core.state.values import Json

LIST = "$list"
DROPPED: Json = ["", None]  # In place of an item that only the history has.

Items = dict[str, dict[str, Json]]  # By group and number: the item's digest, and the item.
_Ranges = list[tuple[int, int]]

_DIGEST_CHARS = 20
# A shorter list is as quick to look up item by item, and is mostly one step's addition to a long list.
_CACHED_ITEMS_MIN = 8
_SWEEP_EVERY_RECORDS = 16
_SWEEP_AFTER_BYTES = 64 * 1024


class _CachedList(NamedTuple):
    packed: memoryview
    length: int
    ranges: _Ranges
    binary_types: dict[int, str]  # Of the items that hold binary data, by index.

    def is_prefix_of(self, values: Sequence[Any], packed: bytes) -> bool:
        """Whether `values` is the cached list, with or without more items after it."""
        # After the array's header, a list that has only grown starts with the bytes that it had.
        if not packed.startswith(self.packed, array_header_bytes(values)):
            return False
        return not self.binary_types or all(_binary_types(values[at]) == each for at, each in self.binary_types.items())


def _may_hold_binary(packed: bytes) -> bool:
    """Whether it has one of the bytes that start binary data in msgpack."""
    return 0xC4 in packed or 0xC5 in packed or 0xC6 in packed


def _binary_types(value: Any) -> str:
    """Name the type of each piece of binary data in `value`, as msgpack packs `bytes` and `bytearray` alike."""
    if isinstance(value, bytes | bytearray | memoryview):
        return f"{type(value).__name__} "
    if isinstance(value, BaseModel):
        value = [vars(value), value.model_extra]
    if isinstance(value, dict | list):
        return "".join(map(_binary_types, value.values() if isinstance(value, dict) else value))
    return ""


def numbers_in(stored: Json) -> Iterator[int]:
    for part in stored["items"].split(","):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


class ListItemStore:
    def __init__(self, saved: Items) -> None:
        self.items: Items = {name: dict(group) for name, group in saved.items()}
        self._saved = saved
        self._changed: set[str] = set()
        self._unsaved: set[tuple[str, str]] = set()
        self._last_frozen: set[tuple[str, str]] = set()  # What was unsaved at the last `freeze`.
        self._added_bytes = 0
        self._numbers: dict[str, dict[str, list[int]]] = {}  # By group and digest.
        self._next: dict[str, int] = {}
        self._last: dict[str, _CachedList] = {}

    def store(
        self, name: str, values: Sequence[Any], pack: Callable[[Any], bytes | None], encode: Callable[[Any], Json]
    ) -> Json:
        ranges: _Ranges = []
        binary_types: dict[int, str] = {}
        known = 0
        packed = pack(values) if len(values) >= _CACHED_ITEMS_MIN else None
        if packed is not None and (last := self._last.get(name)) and last.is_prefix_of(values, packed):
            ranges, known, binary_types = last.ranges.copy(), last.length, last.binary_types.copy()
        for index, value in enumerate(values[known:], known):
            content = pack(value)
            if content and _may_hold_binary(content) and (types := _binary_types(value)):
                binary_types[index] = types
                content += types.encode()
            number = self._number(name, content or orjson.dumps(encode(value)), ranges, value, encode)
            if ranges and ranges[-1][1] == number - 1:
                ranges[-1] = (ranges[-1][0], number)
            else:
                ranges.append((number, number))
        if packed is not None:
            body = memoryview(packed)[array_header_bytes(values) :]
            self._last[name] = _CachedList(body, len(values), ranges, binary_types)
        return {LIST: name, "items": ",".join([str(a) if a == b else f"{a}-{b}" for a, b in ranges])}

    def _number(self, name: str, content: bytes, taken: _Ranges, value: Any, encode: Callable[[Any], Json]) -> int:
        """Return the item's number. A repeat within a list gets a new number, or each "yes" would split a range."""
        group, digest = self.items.setdefault(name, {}), hash_of(content)[:_DIGEST_CHARS]
        if name not in self._numbers:
            self._index(name)
        numbers = self._numbers[name].setdefault(digest, [])
        for number in numbers:
            if not any(first <= number <= last for first, last in taken):
                return number
        number = self._next[name]
        group[str(number)] = [digest, encode(value)]
        numbers.append(number)
        self._next[name] += 1
        self._changed.add(name)
        self._unsaved.add((name, str(number)))
        self._added_bytes += len(content)
        return number

    def _index(self, name: str) -> None:
        group, numbers = self.items[name], self._numbers.setdefault(name, {})
        in_order = sorted(map(int, group))
        for number in in_order:
            numbers.setdefault(group[str(number)][0], []).append(number)
        self._next[name] = in_order[-1] + 1 if in_order else 0

    def restore(self, items: Items, state: Json) -> None:
        """Bring back from the history the items that `state` refers to."""
        for name, numbers in _used_by(state).items():
            self.items[name] |= {number: items[name][number] for number in numbers}
            self._invalidate(name)

    def freeze(self, state: Json, depth: int) -> Items:
        """Return the items that the record at `depth` saves. Now and then, drop the items that `state` does not use."""
        if depth % _SWEEP_EVERY_RECORDS == 0 or self._added_bytes > _SWEEP_AFTER_BYTES:
            self._sweep(_used_by(state))
        if self._changed or len(self._saved) != len(self.items):
            self._saved = {
                name: dict(group) if name in self._changed else self._saved.get(name, {})
                for name, group in self.items.items()
            }
        self._changed, self._unsaved, self._last_frozen = set(), set(), self._unsaved
        return self._saved

    def shrink(self, state: Json) -> Items:
        """Do the last `freeze` again, with no saved item that `state` does not use. A last item keeps its number."""
        self._unsaved, used = self._last_frozen, _used_by(state)
        self._sweep(used)
        for name, group in self.items.items():
            for number in group.keys() - used.get(name, set()):
                if (name, number) not in self._unsaved:
                    group[number] = DROPPED
                    self._invalidate(name)
        return self.freeze(state, 1)

    def rewrite(self, change: Callable[[Json], Json]) -> None:
        """Change the items that the last `freeze` added. They keep their digests, so the live values still match."""
        for name, number in self._last_frozen:
            self.items[name][number] = change(self.items[name][number])
            self._changed.add(name)

    def _sweep(self, used: dict[str, set[str]]) -> None:
        """Drop the unused items that have been saved. A group's last item stays, so that no number is used twice."""
        self._added_bytes = 0
        for name, group in self.items.items():
            if unused := group.keys() - used.get(name, set()):
                unused.discard(max(group, key=int))
            if unused := {number for number in unused if (name, number) not in self._unsaved}:
                for number in unused:
                    del group[number]
                self._invalidate(name)

    def _invalidate(self, name: str) -> None:
        self._changed.add(name)
        self._numbers.pop(name, None)
        self._last.pop(name, None)


def _used_by(state: Json) -> dict[str, set[str]]:
    used: dict[str, set[str]] = {}
    parts = [state]
    while parts:
        part = parts.pop()
        if type(part) is list:
            parts += part
        elif type(part) is dict:
            if LIST in part:
                used.setdefault(part[LIST], set()).update(map(str, numbers_in(part)))
            else:
                parts += part.values()
    return used
