"""Makes and applies JSON Patches (RFC 6902) between frozen trees, with one more operation: `append` extends a string.

The jsonpatch library applies patches. It does not make them: its diff reads the whole state, where this one
skips every part that the two trees share.

A patch keeps the order of keys. Adding a key puts it last, so a key that is out of place is moved to a spare key
and back, which does not write its value again. A list's operations come in this order: removals, moves, additions,
and then the edits inside its items.
"""

from itertools import compress, count, groupby
from operator import is_not
from types import MappingProxyType
from typing import Any

import jsonpatch
import orjson
from jsonpointer import resolve_pointer

from safepoint.core.errors import BadRecord
from safepoint.core.state.alignment import align
from safepoint.core.state.block_list import BLOCK_ITEMS, BlockList
from safepoint.core.state.values import Json, same

Patch = list[dict[str, Json]]

# Below this, writing a string again is as small as extending it.
_APPEND_CHARS_MIN = 256
# Up to this many operations are kept even if the list itself is smaller, as people read patches too.
_FEW_OPERATIONS = 32
_MISFITS = (
    *(jsonpatch.JsonPatchException, jsonpatch.JsonPointerException),
    *(AttributeError, LookupError, TypeError, ValueError),
)


def make_patch(old: Json, new: Json, *, standard: bool = False) -> Patch:
    """Return the operations that turn `old` into `new`. With `standard`, none of them is `append`."""
    differ = _Differ(standard)
    differ.compare(old, new, "")
    return differ.patch


class _Differ:
    def __init__(self, standard: bool) -> None:
        self.standard = standard
        self.patch: Patch = []

    def compare(self, old: Json, new: Json, path: str) -> None:
        if old is new:
            return
        kind = type(new) if type(old) is type(new) else None
        if kind is dict:
            self._dicts(old, new, path)
        elif kind is list:
            self._lists(old, new, path)
        elif old == new if kind is str or kind is int else same(new, old):
            return
        elif kind is str and not self.standard and len(old) >= _APPEND_CHARS_MIN and new.startswith(old):
            self.patch.append({"op": "append", "path": path, "value": new[len(old) :]})
        else:
            self.patch.append(_replacement(path, new))

    def _dicts(self, old: dict[str, Json], new: dict[str, Json], path: str) -> None:
        start = len(self.patch)
        for key in old:
            if key not in new:
                self.patch.append({"op": "remove", "path": _child(path, key)})
        # The search uses up the iterator. So from the first key that is new or out of place, each key goes last.
        keys_ahead, spare = iter(old), None
        for key, value in new.items():
            in_place = key in keys_ahead
            if key not in old:
                self.patch.append({"op": "add", "path": _child(path, key), "value": value})
                continue
            if not in_place:
                spare, child = spare or _child(path, _spare_key(old, new)), _child(path, key)
                self.patch += [
                    {"op": "move", "from": child, "path": spare},
                    {"op": "move", "from": spare, "path": child},
                ]
            if old[key] is not value:
                self.compare(old[key], value, _child(path, key))
        if spare is not None:
            self.patch[start:] = min(self.patch[start:], [_replacement(path, new)], key=_size)

    def _lists(self, old: list[Json], new: list[Json], path: str) -> None:
        patch, start = self.patch, len(self.patch)
        shared = next(compress(count(), map(is_not, old, new)), min(len(old), len(new)))
        if shared == len(old):
            for index in range(shared, len(new)):
                patch.append({"op": "add", "path": f"{path}/{index}", "value": new[index]})
        else:
            self._align(old[shared:], new[shared:], shared, path)
        if len(patch) - start > _FEW_OPERATIONS and _size(new) < _size(patch[start:]):
            patch[start:] = [_replacement(path, new)]

    def _align(self, old: list[Json], new: list[Json], offset: int, path: str) -> None:
        """Compare the parts of two lists that begin at `offset`. Their items may have moved."""

        def at(index: int) -> str:
            return f"{path}/{offset + index}"

        found = align(list(map(orjson.dumps, old)), list(map(orjson.dumps, new)))
        self.patch += [{"op": "remove", "path": at(index - done)} for done, index in enumerate(found.removed)]
        self.patch += [{"op": "move", "from": at(before), "path": at(after)} for before, after in found.moves()]
        self.patch += [{"op": "add", "path": at(index), "value": new[index]} for index in found.added]
        for old_index, index in found.edited:
            self.compare(old[old_index], new[index], at(index))


def _replacement(path: str, value: Json) -> dict[str, Json]:
    # On an object `add` replaces too, and the library refuses `replace` for a key named "-".
    return {"op": "add" if path.endswith("/-") else "replace", "path": path, "value": value}


def _spare_key(old: dict[str, Json], new: dict[str, Json]) -> str:
    return next(key for number in count() if (key := f"_{number}") not in old and key not in new)


def _size(value: Json) -> int:
    return len(orjson.dumps(value))


def _child(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


class _Append(jsonpatch.PatchOperation):
    def apply(self, document: Any) -> Any:
        parent, key = self.pointer.to_last(document)
        if key is None:
            return document + self.operation["value"]
        # Python extends a string in place, without copying it, if only a local variable refers to it.
        text, parent[key] = parent[key], None
        text += self.operation["value"]
        parent[key] = text
        return document


class _JsonPatch(jsonpatch.JsonPatch):
    operations = MappingProxyType({**jsonpatch.JsonPatch.operations, "append": _Append})


def apply_patch(document: Json, patch: Patch) -> Json:
    """Apply a patch to `document` in place. The result may share parts with `patch`."""
    try:
        if len(patch) <= _FEW_OPERATIONS:
            return _JsonPatch(patch).apply(document, in_place=True)
        for parent, group in groupby(patch, _resized_parent):
            operations = list(group)
            items = resolve_pointer(document, parent) if parent is not None else None
            if type(items) is list and len(items) > BLOCK_ITEMS and len(operations) > _FEW_OPERATIONS:
                _rearrange(items, operations)
            else:
                document = _JsonPatch(operations).apply(document, in_place=True)
        return document
    except _MISFITS:
        # The library's message quotes the document.
        raise BadRecord("A stored patch does not fit the state before it. Run `safepoint runs verify`.") from None


def _resized_parent(operation: dict[str, Json]) -> str | None:
    """Return the path of the container, if the operation adds, removes or moves one of its members by number."""
    if operation["op"] not in ("add", "remove", "move"):
        return None
    parent, _, index = operation["path"].rpartition("/")
    from_parent, _, from_index = operation["from" if operation["op"] == "move" else "path"].rpartition("/")
    return parent if parent == from_parent and index.isdecimal() and from_index.isdecimal() else None


def _rearrange(items: list[Json], operations: Patch) -> None:
    """Add, remove and move the items of a long list. The library would shift the whole list for each operation."""
    blocks = BlockList(items)
    for operation in operations:
        kind, index = operation["op"], _index(operation["path"])
        if kind == "remove":
            blocks.pop(index)
        else:
            blocks.insert(index, blocks.pop(_index(operation["from"])) if kind == "move" else operation["value"])
    items[:] = blocks.items()


def _index(path: str) -> int:
    return int(path.rpartition("/")[2])
