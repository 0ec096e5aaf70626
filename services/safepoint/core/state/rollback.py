"""Restores a state in place, so that references to its lists, dicts and models stay valid after a failed step."""

from collections import deque
from itertools import islice
from typing import Any

from pydantic import BaseModel

# Code keeps references to the outermost containers. Copying all of them would cost each step the whole state.
_CONTAINERS_MAX = 64

# For each container, by id: itself, and a shallow copy of it.
ShallowCopies = dict[int, tuple[Any, Any]]


def shallow_copies(state: Any) -> ShallowCopies:
    """Take shallow copies of the state's outermost containers."""
    found: ShallowCopies = {}
    waiting = deque([state])
    while waiting and len(found) < _CONTAINERS_MAX:
        node = waiting.popleft()
        if type(node) in (dict, list):
            members = node.copy()
        elif isinstance(node, BaseModel):
            members = node.__dict__.copy()
        else:
            continue
        found[id(node)] = (node, members)
        # Long lists are not searched: their items are still restored in place, but what is inside those is replaced.
        if type(members) is dict or len(members) < 8:
            waiting.extend(islice(members.values() if type(members) is dict else members, _CONTAINERS_MAX))
    return found


def restore_in_place(original: Any, wanted: Any, before: ShallowCopies, done: set[int] | None = None) -> Any:
    """Make `original`, an object that was in the state when `before` was taken, equal `wanted`."""
    done = set() if done is None else done
    if type(original) is not type(wanted) or id(original) in done:
        return wanted
    _, members = before.get(id(original), (None, ()))
    if isinstance(original, list):
        done.add(id(original))
        kept = [restore_in_place(old, new, before, done) for old, new in zip(members, wanted, strict=False)]
        original[:] = kept + wanted[len(kept) :]
    elif isinstance(original, dict | BaseModel):
        done.add(id(original))
        fields = wanted if isinstance(wanted, dict) else wanted.__dict__
        fields = {
            key: restore_in_place(members[key], new, before, done) if key in members else new
            for key, new in fields.items()
        }
        if isinstance(original, dict):
            original.clear()
            original.update(fields)
        else:
            object.__setattr__(original, "__dict__", fields)
            object.__setattr__(original, "__pydantic_extra__", wanted.__pydantic_extra__)
    else:
        return wanted
    return original
