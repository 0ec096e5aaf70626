"""Tells a model's call from any other recorded call, and describes it in OpenTelemetry's GenAI attributes.

The attributes go in a header and a span, so they hold only counts and models' names.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from safepoint.core.log.usage import ModelUsage
from safepoint.core.policy.prices import TOKENS_MAX, Price
from safepoint.core.state.callables import underlying
from safepoint.core.state.values import Json

_MODEL_NAME = re.compile(r"[A-Za-z0-9_.:/@+-]{1,200}")
UNNAMED_MODEL = "unknown"
_CLIENT_MODULE = re.compile(r"(openai|anthropic)\.resources\.(beta\.)?(chat|responses|messages)\b")


def chat_attributes(
    *,
    provider: str | None = None,
    request_model: object = None,
    response_model: object = None,
    input_tokens: object = None,
    output_tokens: object = None,
    cache_read_tokens: object = None,
    cache_creation_tokens: object = None,
) -> dict[str, Json]:
    """Return a model call's attributes, less any value that is not a name or a count. Input includes cached tokens."""
    found = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": _name(request_model),
        "gen_ai.response.model": _name(response_model),
        "gen_ai.usage.input_tokens": _count(input_tokens),
        "gen_ai.usage.output_tokens": _count(output_tokens),
        "gen_ai.usage.cache_read.input_tokens": _count(cache_read_tokens),
        "gen_ai.usage.cache_creation.input_tokens": _count(cache_creation_tokens),
    }
    return {key: value for key, value in found.items() if value is not None}


def request_attributes(call: functools.partial[Any]) -> dict[str, Json]:
    """Describe a call of OpenAI's or Anthropic's own client. Any other function's `model` may be a customer's car."""
    client = _CLIENT_MODULE.match(getattr(underlying(call).function, "__module__", None) or "")
    return chat_attributes(provider=client[1], request_model=call.keywords.get("model")) if client else {}


def asks_a_model(call: functools.partial[Any]) -> bool:
    """Whether this is a call of a provider's own client, or of a function that is given a list of chat messages."""
    firsts = (each[0] for each in (*call.args, *call.keywords.values()) if isinstance(each, list) and each)
    return any(isinstance(each, dict) and "role" in each for each in firsts) or bool(request_attributes(call))


def response_attributes(result: Json) -> dict[str, Json]:
    """Describe a result in the shape of a chat completion, a response of OpenAI's, or a message of Anthropic's."""
    model, usage = _get(result, "model"), _get(result, "usage")
    if _get(result, "object") == "chat.completion" or _has_counts(usage, "prompt_tokens", "completion_tokens"):
        return chat_attributes(
            provider="openai",
            response_model=model,
            input_tokens=_get(usage, "prompt_tokens"),
            output_tokens=_get(usage, "completion_tokens"),
            cache_read_tokens=_get(usage, "prompt_tokens_details", "cached_tokens"),
        )
    if not _has_counts(usage, "input_tokens", "output_tokens"):
        return {}
    read, created = _get(usage, "cache_read_input_tokens"), _get(usage, "cache_creation_input_tokens")
    is_openai, is_anthropic = _get(result, "object") == "response", _get(result, "type") == "message"
    return chat_attributes(
        provider="openai" if is_openai else "anthropic" if is_anthropic else None,
        response_model=model,
        input_tokens=usage["input_tokens"] + (_count(read) or 0) + (_count(created) or 0),  # Anthropic counts apart.
        output_tokens=usage["output_tokens"],
        cache_read_tokens=_get(usage, "input_tokens_details", "cached_tokens") if is_openai else read,
        cache_creation_tokens=created,
    )


def usage_of(
    attributes: Mapping[str, Json], prices: Mapping[str, Price], *, returned: bool = True
) -> ModelUsage | None:
    """Return what the call with these attributes used, or None if it asked no model or failed with no counts.

    It goes under the name that was asked for, and the name that answered has the first say on its price. A call that
    returned no counts, as a stream may, has no known cost.
    """
    asked, answered = attributes.get("gen_ai.request.model"), attributes.get("gen_ai.response.model")
    parts = ("input_tokens", "output_tokens", "cache_read.input_tokens", "cache_creation.input_tokens")
    read, written, cached, cache_written = (attributes.get(f"gen_ai.usage.{part}", 0) for part in parts)
    if "gen_ai.operation.name" not in attributes or not (read or written or returned):
        return None
    price = (prices.get(answered or "") or prices.get(asked or "")) if read or written else None
    return ModelUsage(
        model=asked or answered or UNNAMED_MODEL,
        calls=1,
        input_tokens=read,
        output_tokens=written,
        cached_tokens=cached,
        cost=price.of(read, written, cached, cache_written) if price else 0.0,
        priced_calls=int(price is not None),
    )


def _get(value: Json, *path: str) -> Json:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _has_counts(usage: Json, *keys: str) -> bool:
    return all(_count(_get(usage, key)) is not None for key in keys)


def _name(value: object) -> str | None:
    return str.__str__(value) if isinstance(value, str) and _MODEL_NAME.fullmatch(value) else None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= TOKENS_MAX else None
