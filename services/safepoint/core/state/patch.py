"""Makes and applies JSON Patches (RFC 6902) between frozen trees, with one more operation: `append` extends a string.

The jsonpatch library applies patches. It does not make them: its diff reads the whole state, where this one
skips every part that the two trees share.

A patch keeps the order of keys. Adding a key puts it last, so a key that is out of place is moved to a spare key
and back, which does not write its value again.
"""

from difflib import SequenceMatcher
from itertools import count
from operator import is_
from types import MappingProxyType
from typing import Any

import jsonpatch
import orjson

from safepoint.core.errors import BadRecord
from safepoint.core.state.values import Json, same

Patch = list[dict[str, Json]]

# Below this, writing a string again is as small as extending it.
_APPEND_CHARS_MIN = 256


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
        self.patch += [{"op": "remove", "path": _child(path, key)} for key in old if key not in new]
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
        if len(new) >= len(old) and all(map(is_, old, new)):
            self._splice([], new[len(old) :], len(old), path)
            return
        # Items may have moved, as when a window slides over a conversation.
        matcher = SequenceMatcher(None, list(map(orjson.dumps, old)), list(map(orjson.dumps, new)))
        for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if tag != "equal":
                self._splice(old[old_start:old_end], new[new_start:new_end], new_start, path)

    def _splice(self, old: list[Json], new: list[Json], start: int, path: str) -> None:
        for index, value in enumerate(new):
            if index < len(old):
                self.compare(old[index], value, f"{path}/{start + index}")
            else:
                self.patch.append({"op": "add", "path": f"{path}/{start + index}", "value": value})
        self.patch.extend({"op": "remove", "path": f"{path}/{start + len(new)}"} for _ in old[len(new) :])


def _replacement(path: str, value: Json) -> dict[str, Json]:
    # On an object `add` replaces too, and the library refuses `replace` for a key named "-".
    return {"op": "add" if path.endswith("/-") else "replace", "path": path, "value": value}


def _spare_key(old: dict[str, Json], new: dict[str, Json]) -> str:
    return next(key for number in count() if (key := f"_{number}") not in old and key not in new)


def _size(patch: Patch) -> int:
    return len(orjson.dumps(patch))


def _child(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"


class _Append(jsonpatch.PatchOperation):
    def apply(self, document: Any) -> Any:
        parent, key = self.pointer.to_last(document)
        if key is None:
            return document + self.operation["value"]
        parent[key] += self.operation["value"]
        return document


class _JsonPatch(jsonpatch.JsonPatch):
    operations = MappingProxyType({**jsonpatch.JsonPatch.operations, "append": _Append})


def apply_patch(document: Json, patch: Patch) -> Json:
    """Apply a patch to `document` in place. The result may share parts with `patch`."""
    try:
        return _JsonPatch(patch).apply(document, in_place=True)
    except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException, LookupError, TypeError):
        # The library's message quotes the document.
        raise BadRecord("A stored patch does not fit the state before it. Run `safepoint runs verify`.") from None
