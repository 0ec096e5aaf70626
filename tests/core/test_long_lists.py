"""A state's long lists are not captured whole at each boundary. That must never hide a change."""

import collections
import dataclasses
import enum
import math
from typing import Any

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, model_validator

from safepoint import UnstorableValue
from safepoint.core.state.patch import make_patch
from safepoint.core.state.typed import state_type
from tests.support.work import lines_run


@dataclasses.dataclass
class Tag:
    name: str


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", validate_assignment=True)

    text: str = ""
    meta: dict[str, Any] = {}
    tag: Tag | None = None


class Subclass(Message):
    pass


class Chat(BaseModel):
    title: str = ""
    messages: list[Message] = []


CHANGES = {
    "nothing": lambda chat, message: None,
    "append": lambda chat, message: chat.messages.append(Message(meta={"a": 1, "list": [None]})),
    "append a dataclass": lambda chat, message: chat.messages.append(Message(tag=Tag("a"))),
    "drop the first": lambda chat, message: len(chat.messages) > 1 and chat.messages.pop(0),
    "drop the last": lambda chat, message: len(chat.messages) > 1 and chat.messages.pop(),
    "reverse": lambda chat, message: chat.messages.reverse(),
    "title": lambda chat, message: setattr(chat, "title", chat.title + "x"),
    "text": lambda chat, message: setattr(message, "text", message.text + "x"),
    "extra": lambda chat, message: setattr(message, "read", not getattr(message, "read", False)),
    "1 to True": lambda chat, message: message.meta.update(a=True),
    "rename a key": lambda chat, message: message.meta.update(b=message.meta.pop("list", 0)),
    "nested append": lambda chat, message: message.meta.setdefault("list", []).append(2),
    "inside a dataclass": lambda chat, message: message.tag and setattr(message.tag, "name", message.tag.name + "x"),
}


def long_chat():
    return Chat(messages=[Message(text=str(number), meta={"a": 1, "list": [None]}) for number in range(8)])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), st.integers(0, 20)), max_size=8))
def test_each_capture_is_what_a_whole_one_would_be(changes):
    kind, chat, checked = state_type(Chat), long_chat(), {}
    frozen = kind.capture(chat, None, checked)
    assert set(checked) == {"messages"}
    for name, index in changes:
        CHANGES[name](chat, chat.messages[index % len(chat.messages)])
        previous, frozen = frozen, kind.capture(chat, frozen, checked)
        assert orjson.dumps(frozen) == orjson.dumps(kind.capture(chat, None, {}))
        assert (frozen is previous) == (orjson.dumps(frozen) == orjson.dumps(previous))


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda chat: chat.messages.append(None), "state.messages[8]"),
        (lambda chat: chat.messages[3].meta["list"].__setitem__(0, math.nan), "[3]"),
        (lambda chat: chat.messages.__setitem__(3, Subclass(**dict(chat.messages[3]))), "state.messages[3]"),
    ],
)
def test_a_bad_item_is_refused_with_its_index_in_the_whole_list(change, path):
    kind, chat, checked = state_type(Chat), long_chat(), {}
    frozen = kind.capture(chat, None, checked)
    change(chat)
    with pytest.raises(UnstorableValue) as refused:
        kind.capture(chat, frozen, checked)
    assert path in refused.value.path


class Limited(BaseModel):
    items: list[int] = Field(max_length=8)


class Validated(BaseModel):
    items: list[int]

    @model_validator(mode="after")
    def short(self):
        assert len(self.items) <= 8
        return self


@pytest.mark.parametrize("model", [Limited, Validated])
def test_a_rule_about_the_whole_list_still_sees_it(model):
    kind, state, checked = state_type(model), model(items=list(range(8))), {}
    frozen = kind.capture(state, None, checked)
    state.items.append(8)
    with pytest.raises(UnstorableValue):
        kind.capture(state, frozen, checked)


class Role(enum.StrEnum):
    USER = "user"


class Plain(BaseModel):
    role: str = "user"
    meta: dict[str, Any] = {}


class PlainSubclass(Plain):
    pass


class PlainChat(BaseModel):
    messages: list[Plain] = []


class ChatOfDicts(BaseModel):
    messages: list[dict[str, Any]] = []


def message_of(declared, chars=0):
    fields = {"role": "user", "meta": {"one": 1, "zero": 0.0, "a": None, "b": None, "text": "x" * chars}}
    return Plain(**fields) if declared is PlainChat else fields


def chat_of(declared, length, chars=0):
    """Return a state, and its list of messages."""
    chat = declared(messages=[message_of(declared, chars) for _ in range(length)])
    return chat, fields_of(chat)["messages"]


def fields_of(value):
    return value if isinstance(value, dict) else vars(value)


def outcome(kind, chat, previous, checked):
    try:
        return orjson.dumps(kind.capture(chat, previous, checked))
    except UnstorableValue as refused:
        return str(refused)


# All but the first two leave the message equal to what it was.
EDITS = {
    "another text": lambda fields: fields.update(role="assistant"),
    "a new key": lambda fields: fields["meta"].update(c=None),
    "1 to True": lambda fields: fields["meta"].update(one=True),
    "1 to 1.0": lambda fields: fields["meta"].update(one=1.0),
    "the sign of zero": lambda fields: fields["meta"].update(zero=-0.0),
    "the order of keys": lambda fields: fields["meta"].update(a=fields["meta"].pop("a")),
    "an enum": lambda fields: fields.update(role=Role.USER),
    "a subclass": lambda fields: fields.update(meta=collections.OrderedDict(fields["meta"])),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("chars", [0, 5000], ids=["small", "large"])
@pytest.mark.parametrize("declared", [dict, PlainChat, ChatOfDicts])
def test_an_edit_in_place_to_an_old_message_is_saved_or_refused_as_in_a_whole_capture(declared, chars, edit):
    kind, (chat, messages), checked = state_type(declared), chat_of(declared, 70, chars), {}
    frozen = kind.capture(chat, None, checked)
    messages.append(message_of(declared))
    frozen = kind.capture(chat, frozen, checked)
    assert kind.capture(chat, frozen, checked) is frozen and set(checked) == {"messages"}
    EDITS[edit](fields_of(messages[3]))
    assert outcome(kind, chat, frozen, checked) == outcome(kind, chat, None, {}) != orjson.dumps(frozen)


@pytest.mark.parametrize(
    "twin",
    [lambda old: PlainSubclass(**vars(old)), lambda old: Plain.model_validate(vars(old) | {"a": 1}, extra="allow")],
)
def test_an_old_message_is_not_mistaken_for_another_with_the_same_fields(twin):
    kind, (chat, messages), checked = state_type(PlainChat), chat_of(PlainChat, 70), {}
    frozen = kind.capture(chat, None, checked)
    messages[3] = twin(messages[3])
    assert outcome(kind, chat, frozen, checked) == outcome(kind, chat, None, {}) != orjson.dumps(frozen)


@pytest.mark.parametrize(("chars", "copied"), [(0, False), (0, True), (5000, False)])
@pytest.mark.parametrize("declared", [dict, PlainChat, ChatOfDicts])
def test_a_late_turn_runs_no_more_python_than_an_early_one(declared, chars, copied):
    def turn(length):
        kind, (chat, _), checked = state_type(declared), chat_of(declared, length, chars), {}
        frozen = kind.capture(chat, None, checked)
        chat = kind.restore(frozen) if copied else chat
        fields_of(chat)["messages"].append(message_of(declared))
        return lines_run(lambda: make_patch(frozen, kind.capture(chat, frozen, checked)))

    assert turn(70) >= turn(700)
