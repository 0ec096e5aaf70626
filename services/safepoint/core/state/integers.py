"""Keeps an integer that a model holds in a `float` field, as in `total: float = 0`.

Pydantic turns it into a float both when it writes JSON and when it reads it, so "5" in a prompt would be "5.0" after a
resume. Python's typing allows an integer there and JSON tells the two apart, so it is kept and not refused.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pydantic import BaseModel, RootModel

from safepoint.core.state.differences import first_difference
from safepoint.core.state.values import Json, same

# A dict or list of the model and a key in it, then the same place in the model's JSON.
_Slot = tuple[Any, Any, Json, Any]

_NOT_NUMBERS = frozenset({str, bool, type(None)})


def keep_integers(model: BaseModel, tree: Json, restored: BaseModel) -> None:
    """Put the model's integers back into `tree`, its JSON form, and into `restored`, which was read from that."""
    fields = [name for name, value in vars(model).items() if first_difference(value, vars(restored).get(name), name)]
    for container, key, node, name in _numbers(model, tree, fields):
        if _was_widened(container[key], node[name]):
            node[name] = container[key]
    _copy_integers(tree, restored, fields)


def restore_integers(model: BaseModel, stored: Json, tree: Json) -> None:
    """Put the integers of `stored` back into the model that was read from it. `tree` is that model's JSON form."""
    if same(stored, tree):
        return
    is_object = type(stored) is dict and type(tree) is dict
    _copy_integers(stored, model, [name for name in stored if not same(stored[name], tree[name])] if is_object else [])


def _copy_integers(tree: Json, model: BaseModel, fields: Collection[str]) -> None:
    for container, key, node, name in _numbers(model, tree, fields):
        if _was_widened(node[name], container[key]):
            container[key] = node[name]


def _was_widened(before: object, after: object) -> bool:
    return type(before) is int and type(after) is float and before == after


def _numbers(value: Any, tree: Json, fields: Collection[str] | None = None) -> Iterator[_Slot]:
    """Yield the slot of each number that can be replaced. A member of a tuple or a set cannot.

    `fields` limits the search to some fields of a model, so that a long conversation beside them is not walked.
    """
    keys: Iterable[tuple[Any, Any]]
    if isinstance(value, RootModel):
        yield from _numbers(value.root, tree)
        return
    if (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)) and type(tree) is dict:
        value = getattr(value, "__dict__", {})
        keys = [(name, name) for name in value if name in tree and (fields is None or name in fields)]
    elif isinstance(value, dict) and type(tree) is dict and len(value) == len(tree):
        # A key that is no string has another form in JSON, so it is matched by its position.
        keys = [(key, key if key in tree else name) for key, name in zip(value, tree, strict=True)]
    elif isinstance(value, list | tuple) and type(tree) is list and len(value) == len(tree):
        keys = enumerate(range(len(value)))
    else:
        return
    for key, name in keys:
        kind = type(value[key])
        if kind is int or kind is float:
            if not isinstance(value, tuple):
                yield value, key, tree, name
        elif kind not in _NOT_NUMBERS:
            yield from _numbers(value[key], tree[name])
