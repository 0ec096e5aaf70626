"""Makes a thread's record fit when it would be too large.

LangGraph passes one value to a saver several times: as input, as a task's write, in a channel, and again for each
subgraph. A packed state has each repeated part once, in "shared", and `{"$type": "$shared", "value": KEY}` in its
places. Packing reads the whole state, so it is done only for a record that needs it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import orjson

from safepoint.core.names import hash_of
from safepoint.core.state.values import Json
from safepoint.integrations.langgraph.codec import TYPE, unstored

PACKED = 2  # The state's "langgraph" key. A release that cannot unpack refuses it.

_SHARED = "$shared"
_SHARED_BYTES_MIN = 160  # A reference takes 62.
_LARGE_CHARS_MIN = 64 * 1024


def _children(value: Json) -> Iterable[Json]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def _mapped(value: Json, convert: Callable[[Json], Json]) -> Json:
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    return [convert(each) for each in value] if isinstance(value, list | tuple) else value


def _key_of(value: Json) -> str | None:
    text = orjson.dumps(value)
    return hash_of(text) if len(text) >= _SHARED_BYTES_MIN else None


def pack(state: Json, data: Json) -> tuple[Json, Json]:
    """Return a record's state and data, with their repeated parts in the state's "shared"."""
    counts: Counter[str] = Counter()
    shared: dict[str, Json] = {}

    def count(value: Json) -> None:
        if key := _key_of(value):
            counts[key] += 1
            for each in _children(value) if counts[key] == 1 else ():
                count(each)

    def share(value: Json) -> Json:
        if (key := _key_of(value)) is None:
            return value
        if counts[key] < 2:
            return _mapped(value, share)
        if key not in shared:
            shared[key] = _mapped(value, share)
        return {TYPE: _SHARED, "value": key}

    count([state, data])
    state, data = _mapped(state, share), _mapped(data, share)
    return (state | {"langgraph": PACKED, "shared": shared} if shared else state), data


def unpack(state: Json, data: Json = None) -> tuple[Json, Json]:
    """Return a record's state and data as they were before `pack`."""
    if state["langgraph"] != PACKED:
        return state, data

    def expand(value: Json) -> Json:
        if isinstance(value, dict) and value.get(TYPE) == _SHARED:
            return expand(state["shared"][value["value"]])
        return _mapped(value, expand)

    return expand({key: part for key, part in state.items() if key != "shared"}) | {"langgraph": 1}, expand(data)


def large_texts(value: Json) -> Iterator[str]:
    """Yield the large strings of an encoded value. Binary data is among them, in base64."""
    if isinstance(value, str) and len(value) >= _LARGE_CHARS_MIN:
        yield value
    for each in _children(value):
        yield from large_texts(each)


def without(text: str, value: Json) -> Json:
    """Return `value` with a note in each place of `text`. A string stays a string, so a model can still read it."""
    why = f"its {len(text):,} characters did not fit in the thread"
    if isinstance(value, dict) and TYPE in value and value["value"] == text:
        return unstored(why)
    return f"[Not stored: {why}.]" if value == text else _mapped(value, lambda each: without(text, each))
