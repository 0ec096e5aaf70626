"""Finds the model calls behind a graph's state. The saver sees no call of a model, only the messages that they made."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from langchain_core.messages import AIMessage, BaseMessage

from safepoint.core.state.values import Json
from safepoint.integrations.langgraph.latest import LatestCheckpoints
from safepoint.sdk.conversation.model_calls import chat_attributes


def attributes_of(message: AIMessage) -> dict[str, Json]:
    usage: dict[str, Any] = dict(getattr(message, "usage_metadata", None) or {})
    details = usage.get("input_token_details", {})
    return chat_attributes(
        response_model=message.response_metadata.get("model_name"),
        input_tokens=usage.get("input_tokens"),
        output_tokens=usage.get("output_tokens"),
        cache_read_tokens=details.get("cache_read"),
        cache_creation_tokens=details.get("cache_creation"),
    )


def new_answers(latest: LatestCheckpoints, values: Iterable[Any]) -> list[dict[str, Json]]:
    """Return the attributes of each model's message in these channel values that the thread does not have yet.

    A message is in a task's writes and then in checkpoints, which may arrive in either order, and a subgraph writes
    it again. Its id tells that, and LangChain gives one to every answer of a model.
    """
    new: dict[str, AIMessage] = {}
    stored: bytes | None = None
    for value in values:
        for message in _latest_answers(value):
            stored = stored or orjson.dumps([latest.graphs, latest.writes, latest.lists.items], default=str)
            if orjson.dumps(message.id) not in stored:
                new[str(message.id)] = message
    return [attributes_of(each) for each in new.values()]


def _latest_answers(value: Any) -> Iterator[AIMessage]:
    """Yield the answers since the person's last message. Earlier ones may be history that the caller brought."""
    for each in reversed(value) if isinstance(value, list | tuple) else [value]:
        if not isinstance(each, BaseMessage) or each.type == "human":
            return
        if isinstance(each, AIMessage) and each.id and each.usage_metadata:
            yield each
