"""Finds what a function changed in a state, and makes those changes in a state that may since have moved on.

Unlike a patch, an edit fits any state, and making it twice does no harm. Functions that overlap share one state, so the
edits of each may include the other's.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from safepoint.core.log.asked import Edit
from safepoint.core.state.values import Json, same, thaw


def edits_between(old: Json, new: Json, path: tuple[str, ...] = ()) -> Iterator[Edit]:
    if same(new, old):
        return
    if type(old) is type(new) is dict:
        yield from (Edit(path=[*path, key], removes=True) for key in old if key not in new)
        for key, value in new.items():
            yield from (
                edits_between(old[key], value, (*path, key)) if key in old else [Edit(path=[*path, key], value=value)]
            )
    elif type(old) is type(new) is list and same(new[: len(old)], old):
        yield Edit(path=list(path), value=new[len(old) :], appends_at=len(old))
    else:
        yield Edit(path=list(path), value=new)


def edited(frozen: Json, edits: list[Edit]) -> Json:
    """Return a copy of the tree with the edits made."""
    root = {"": thaw(frozen)}
    for edit in edits:
        parent, (*above, key) = root, ["", *edit.path]
        for each in above:
            if not isinstance(parent.get(each), dict):
                parent[each] = {}
            parent = parent[each]
        if edit.removes:
            parent.pop(key, None)
        elif edit.appends_at is not None and isinstance(items := parent.get(key), list):
            added = items[edit.appends_at :]
            for item in thaw(edit.value):
                if item in added:
                    added.remove(item)
                else:
                    items.append(item)
        else:
            parent[key] = thaw(edit.value)
    return root[""]


def update_in_place(live: Any, new: Any) -> Any:
    """Return `live` made equal to `new`, so that references to its parts stay good, or `new` if it cannot change."""
    if type(live) is not type(new):
        return new
    if isinstance(live, BaseModel) and not live.model_config.get("frozen"):
        update_in_place(vars(live), vars(new))
        update_in_place(live.model_extra, new.model_extra)
    elif isinstance(live, dict):
        for key in live.keys() - new.keys():
            del live[key]
        live.update({key: update_in_place(live.get(key), value) for key, value in new.items()})
    elif isinstance(live, list):
        live[:] = [*map(update_in_place, live, new), *new[len(live) :]]
    elif isinstance(live, set):
        live.intersection_update(new)
        live.update(new)
    else:
        return new
    return live
