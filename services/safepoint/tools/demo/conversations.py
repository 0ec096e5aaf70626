"""Reads recorded conversations: JSON Lines, in the OpenAI chat form."""

import codecs
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import orjson
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from safepoint.core.conversation.results import as_text
from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.names import check_name
from safepoint.core.state.values import freeze
from safepoint.tools.demo.recording import Conversation, RecordedTurn, ToolCall

# So that each of a conversation's messages, answers and replies fits in a record with room to spare.
CONVERSATION_BYTES_MAX = RECORD_BYTES_MAX // 4
_PROBLEMS_SHOWN_MAX = 10
_PROMPT_ROLES = ("system", "developer")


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
    content: Any = None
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
    write_tools = {call.tool for each in found.values() for call in each.writes}
    for call in (call for each in found.values() for call in each.calls):
        call.writes = call.tool in write_tools  # One agent answers every line, and its tool either writes or does not.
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
    return Conversation(
        id=check_name(form.id or f"line-{number}", "id"),
        line=number,
        customer=check_name(form.customer_id or f"customer-of-line-{number}", "customer_id"),
        length=len(form.messages),
        prompts=sum(each.role in _PROMPT_ROLES for each in form.messages),
        turns=_turns(form),
    )


def _describe(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    known = {"missing": "is missing", "model_type": "must be an object", "list_type": "must be a list"}
    return f"`{path}` {known.get(first['type'], 'must be a string')}."


def _turns(form: _Line) -> list[RecordedTurn]:
    """Cut the messages into turns. A tool message answers the first unanswered call with its id, of the last batch."""
    turns: list[RecordedTurn] = []
    unanswered: list[tuple[str | None, ToolCall]] = []
    for position, message in enumerate(form.messages):
        if message.role == "user":
            turns.append(RecordedTurn(message=_said(message.content), sent_at=position))
        elif message.role == "assistant":
            if not turns or turns[-1].replied_at is not None:  # The agent speaks unasked, and a turn needs a message.
                turns.append(RecordedTurn(message="", sent_at=position))
            if message.tool_calls:
                calls = _calls(message, position, form.write_tools or [])
                turns[-1].calls += calls
                unanswered = [(asked.id, call) for asked, call in zip(message.tool_calls, calls, strict=True)]
            else:
                turns[-1].reply, turns[-1].replied_at = _said(message.content) or None, position
        elif message.role == "tool":
            ids = [call_id for call_id, _ in unanswered]
            if message.tool_call_id not in ids:
                raise InvalidArgument(f"`messages[{position}]` answers no open call. Check its `tool_call_id`.")
            _, call = unanswered.pop(ids.index(message.tool_call_id))
            call.answer, call.answered_at = message.content, position
        elif message.role not in _PROMPT_ROLES:
            raise InvalidArgument(f"`messages[{position}].role` must be user, assistant, tool, system or developer.")
    if not turns:
        raise InvalidArgument("it has no message of the customer or the agent, so there is nothing to play.")
    return turns


def _calls(message: _Message, position: int, write_tools: list[str]) -> list[ToolCall]:
    calls = []
    for index, each in enumerate(message.tool_calls or []):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool := each.function.name):
            raise InvalidArgument(
                f"the name of a tool in `messages[{position}]` must be 1 to 64 letters, digits, dashes or underscores."
            )
        call = ToolCall(
            name=f"{position}.{index} {tool}",
            tool=tool,
            arguments=_by_name(each.function.arguments),
            writes=tool in write_tools,
            preface=_text(message.content) if index == 0 else None,
            asked_at=position,
        )
        calls.append(call)
    return calls


def _said(content: Any) -> Any:
    """Return a message's content as text, unless it is a list of parts."""
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        return content
    return "" if content is None else as_text(content)


def _text(content: Any) -> str | None:
    said = _said(content)
    return (said if isinstance(said, str) else "".join(as_text(part.get("text", "")) for part in said)) or None


def _by_name(arguments: Any) -> dict[str, Any]:
    """Return a call's arguments by name. Anything but a JSON object is one argument, `input`."""
    if arguments in (None, ""):
        return {}
    with contextlib.suppress(ValueError, RecursionError, InvalidArgument):
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(parsed, dict):
            freeze(parsed, "the arguments")
            return parsed
    return {"input": arguments}
