"""Follows the chat messages in a run's state, record by record, so that each has its time and its place."""

import difflib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import orjson

from safepoint.core.chat.chat_forms import Part, parts_of
from safepoint.core.chat.thread_state import channels_of, is_a_thread
from safepoint.core.state.values import Json

_DEPTH_MAX = 3
_KEYS_MAX = 200  # Of one object. A larger one is a table, not a set of fields.
_ENDS = 3  # So many messages at a list's end tell what the list is, and whether it has only grown.


class _Messages(NamedTuple):
    """A list that is read an item at a time, as a record's cost must not grow with the conversation."""

    length: int
    item: Callable[[int], Json]


class Change(NamedTuple):
    parts: list[Part]
    replaces_last: bool


class StateChat:
    def __init__(self) -> None:
        self._known: list[bytes] = []  # The list as the last record had it.

    @property
    def has_messages(self) -> bool:
        return bool(self._known)

    def changes(self, state: Json) -> list[Change]:
        """Return the messages that this state adds. Those that an agent trims from its state were still said."""
        messages = max(filter(_is_chat, _lists(state)), key=lambda each: each.length, default=None)
        if messages is None:
            return []
        known, start = self._known, max(0, len(self._known) - _ENDS)
        if start and (messages.length <= start or any(_key(messages.item(i)) != known[i] for i in (0, start))):
            start = 0
        tail = [messages.item(index) for index in range(start, messages.length)]
        old, new = known[start:], [_key(each) for each in tail]
        known[start:] = new
        if new[: len(old)] == old:
            return [Change(parts_of(each) or [], False) for each in tail[len(old) :]]
        changes = []
        for verb, _, old_end, first, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            # A message that changed before the end of the list was edited for the model, not said again.
            is_last = old_end == len(old)
            if verb == "insert" or (verb == "replace" and is_last):
                changes += [
                    Change(parts_of(tail[i]) or [], verb == "replace" and i == first) for i in range(first, end)
                ]
        return changes


def _key(message: Json) -> bytes:
    """Return what a message says. LangGraph gives a message its id only after it is first saved."""
    return orjson.dumps(parts_of(message), default=list)


def _is_chat(messages: _Messages) -> bool:
    last = range(max(0, messages.length - _ENDS), messages.length)
    return 2 * sum(parts_of(messages.item(index)) is not None for index in last) > len(last)


def _lists(state: Json) -> Iterator[_Messages]:
    if is_a_thread(state):
        yield from (_Messages(*each) for each in channels_of(state))
    else:
        yield from _lists_within(state, _DEPTH_MAX)


def _lists_within(value: Json, depth: int) -> Iterator[_Messages]:
    if isinstance(value, list):
        yield _Messages(len(value), value.__getitem__)
    elif isinstance(value, dict) and depth and len(value) <= _KEYS_MAX:
        for each in value.values():
            yield from _lists_within(each, depth - 1)
