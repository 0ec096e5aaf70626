"""Reads recorded conversations: JSON Lines, in the OpenAI chat form."""

import codecs
import json
from pathlib import Path
from typing import Any

import orjson
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.names import check_name
from safepoint.core.state.values import freeze

# A snapshot is one record, and holds the transcript, the writes' results again, and a name for every turn.
CONVERSATION_BYTES_MAX = RECORD_BYTES_MAX // 4
_PROBLEMS_SHOWN_MAX = 10


class ToolCall(BaseModel):
    """A tool call. Its name is its place in the conversation, as recordings reuse both call ids and arguments."""

    name: str
    tool: str
    arguments: Any
    writes: bool
    asked_at: int
    answered_at: int | None = None


class Conversation(BaseModel):
    id: str
    line: int
    customer: str
    messages: list[dict[str, Any]]
    calls: list[ToolCall]

    @property
    def writes(self) -> list[ToolCall]:
        return [call for call in self.calls if call.writes]

    def order_for(self, call: ToolCall) -> dict[str, Any]:
        """Return what the provider is sent. It names the conversation, so the ledger can be checked without keys."""
        return {"conversation": self.id, "call": call.name, "arguments": call.arguments}


class _Form(BaseModel, coerce_numbers_to_str=True):
    """A part of the OpenAI chat form, in which an id may be a number."""


class _Function(_Form):
    name: str
    arguments: Any = Field(None, validation_alias=AliasChoices("arguments", "input"))


class _Call(_Form):
    id: str | None = None
    function: _Function = Field(validation_alias=AliasChoices("function", "custom"))


class _Message(_Form):
    role: str
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Line(_Form):
    id: str | None = None
    customer_id: str | None = None
    messages: list[_Message]
    write_tools: list[str] | None = None


def read_conversations(path: Path) -> list[Conversation]:
    """Read every conversation in the file, or raise an error that lists its bad lines."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}. Check --conversations.") from None
    if [line.removeprefix(codecs.BOM_UTF8).strip() for line in lines[:1]] == [b"["]:
        raise InvalidArgument(f"{path} is one JSON array. Put each conversation on a line, as `jq -c '.[]'` does.")
    found: dict[str, Conversation] = {}
    problems = []
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                conversation = _parse(text, number)
                if (first := found.setdefault(conversation.id, conversation)) is not conversation:
                    raise InvalidArgument(f"its id is also that of line {first.line}. Give each its own, or none.")
        except UnicodeDecodeError:
            problems.append(f"line {number}: it is not UTF-8. Save the file as UTF-8.")
        except InvalidArgument as error:
            problems.append(f"line {number}: {error}")
    if problems:
        hidden = len(problems) - _PROBLEMS_SHOWN_MAX
        shown = problems[:_PROBLEMS_SHOWN_MAX] + ([f"and {hidden:,} more."] if hidden > 0 else [])
        raise InvalidArgument("\n  ".join([f"Nothing was started. Correct {path}:", *shown]))
    if not found:
        raise InvalidArgument(f'{path} holds no conversations. Write one on each line, as {{"messages": [...]}}.')
    return list(found.values())


def _parse(text: str, number: int) -> Conversation:
    try:
        # Not orjson, which would round a very long integer to a float without a word.
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgument(
            f"it is not JSON ({error.msg}: column {error.colno}). Write each conversation on one line."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgument("it is nested too deeply, or holds a number with thousands of digits.") from None
    if not isinstance(data, dict):
        raise InvalidArgument('it must be one object, as {"messages": [...]}.')
    messages = freeze({"messages": data.get("messages")}, "the line")["messages"]
    try:
        form = _Line.model_validate(data)
    except ValidationError as error:
        raise InvalidArgument(_describe(error)) from None
    if (size := len(orjson.dumps(messages))) > CONVERSATION_BYTES_MAX:
        raise InvalidArgument(f"its messages take {size:,} bytes, and the limit is {CONVERSATION_BYTES_MAX:,}.")
    run_id = check_name(form.id or f"line-{number}", "id")
    customer = check_name(form.customer_id or f"customer-of-line-{number}", "customer_id")
    return Conversation(id=run_id, line=number, customer=customer, messages=messages, calls=_calls(form))


def _describe(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    known = {"missing": "is missing", "model_type": "must be an object", "list_type": "must be a list"}
    return f"`{path}` {known.get(first['type'], 'must be a string')}."


def _calls(form: _Line) -> list[ToolCall]:
    """List the tool calls. A tool message answers the first unanswered call with its id, of the latest batch."""
    calls: list[ToolCall] = []
    unanswered: list[tuple[str | None, ToolCall]] = []
    for position, message in enumerate(form.messages):
        if message.tool_calls:
            unanswered = []
            for index, each in enumerate(message.tool_calls):
                tool = check_name(each.function.name, f"name of a tool in `messages[{position}]`")
                call = ToolCall(
                    name=f"{position}.{index} {tool[:64]}",
                    tool=tool,
                    arguments=each.function.arguments,
                    writes=tool in (form.write_tools or ()),
                    asked_at=position,
                )
                calls.append(call)
                unanswered.append((each.id, call))
        elif message.role == "tool":
            for index, (call_id, call) in enumerate(unanswered):
                if call_id == message.tool_call_id:
                    call.answered_at = position
                    del unanswered[index]
                    break
    return calls
