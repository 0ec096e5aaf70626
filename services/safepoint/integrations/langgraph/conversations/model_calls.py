"""Records each call of a chat model that a graph makes in a turn, and streams its tokens."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import ensure_config
from langgraph.constants import TAG_NOSTREAM

from safepoint.core.errors import OutsideTurn
from safepoint.core.state.values import Json, fingerprint
from safepoint.integrations.langgraph.conversations.interception import (
    Original,
    Scope,
    current_scope,
    intercept,
    within,
)
from safepoint.integrations.langgraph.conversations.messages import encode
from safepoint.integrations.langgraph.message_usage import attributes_of
from safepoint.sdk.conversation.model_calls import chat_attributes

_NAMESPACE = "langgraph_checkpoint_ns"
_STRUCTURED = ("response_format", "ls_structured_output_format", "structured_output_format")
_BRANCH_CHARS = 16


class TaskNamer(BaseCallbackHandler):
    """Names each of a graph's tasks by its place. A task's own id is new in every attempt."""

    run_inline = True

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def on_chain_start(self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        if metadata and (namespace := metadata.get(_NAMESPACE)):
            place = [metadata.get(f"langgraph_{each}") for each in ("step", "node", "path")]
            self._names.setdefault(namespace, repr(place))


class _Tokens(BaseCallbackHandler):
    run_inline = True

    def __init__(self, scope: Scope) -> None:
        self._agent, self.has_sent = scope.agent, False

    def send(self, text: str) -> None:
        if text and not self._agent.is_over:
            self.has_sent = True
            self._agent.turn.emit(text)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self.send(chunk.text if chunk else token)

    def tap_output_iter(self, _: Any, output: Any) -> Any:
        """A model streams only for a handler that has these two methods."""
        return output

    tap_output_aiter = tap_output_iter


@functools.cache
def intercept_models() -> None:
    """A node's own `stream` of a model gets the answer as one chunk. The customer still gets each token."""
    intercept(BaseChatModel, "generate", "agenerate", _generate)
    stream, astream = BaseChatModel.stream, BaseChatModel.astream

    @functools.wraps(stream)
    def whole_stream(model: BaseChatModel, *args: Any, **kwargs: Any) -> Iterator[AIMessageChunk]:
        if current_scope() is None:
            return stream(model, *args, **kwargs)
        return (_as_chunk(model.invoke(*args, **kwargs)) for _ in range(1))

    @functools.wraps(astream)
    def whole_astream(model: BaseChatModel, *args: Any, **kwargs: Any) -> AsyncIterator[AIMessageChunk]:
        async def whole() -> AsyncIterator[AIMessageChunk]:
            yield _as_chunk(await model.ainvoke(*args, **kwargs))

        return astream(model, *args, **kwargs) if current_scope() is None else whole()

    BaseChatModel.stream, BaseChatModel.astream = whole_stream, whole_astream  # type: ignore[assignment]


def _as_chunk(message: AIMessage) -> AIMessageChunk:
    return AIMessageChunk(**{name: value for name, value in message if name != "type"}, chunk_position="last")


async def _generate(
    scope: Scope,
    original: Original,
    model: BaseChatModel,
    messages: list[list[BaseMessage]],
    stop: list[str] | None = None,
    callbacks: Any = None,
    **options: Any,
) -> LLMResult:
    metadata = ensure_config()["metadata"] | (options.get("metadata") or {})
    tags = [*(model.tags or ()), *(options.get("tags") or ()), *getattr(callbacks, "tags", ())]
    is_internal = scope.is_in_tool or TAG_NOSTREAM in tags or "lc_internal_call" in metadata or len(messages) != 1
    tokens = None if is_internal or any(map(options.get, _STRUCTURED)) else _Tokens(scope)
    if tokens and isinstance(callbacks, BaseCallbackManager):
        (callbacks := callbacks.copy()).add_handler(tokens, inherit=False)
    elif tokens:
        callbacks = [*(callbacks or ()), tokens]
    described = model._get_ls_params(stop=stop, **options)  # noqa: SLF001
    attributes = chat_attributes(provider=described.get("ls_provider"), request_model=described.get("ls_model_name"))
    made: list[LLMResult] = []

    async def chat() -> Json:
        with within(None):  # The model may be a wrapper of another.
            made.append(await original(model, messages, stop, callbacks, **options))
        answers: list[list[Any]] = made[0].generations
        attributes.update(attributes_of(answers[0][0].message) if answers else {})
        return [[encode(scope.codec, each.message) for each in choices] for choices in answers]

    delegate = str(metadata.get("lc_tool_call_id")) if scope.is_in_tool else None
    try:
        stored = await scope.agent.call_model(chat, attributes, _branch(scope, metadata, messages), delegate=delegate)
    except (asyncio.CancelledError, OutsideTurn):
        # A tool that has started outlives its turn. So do its calls of a model, which are then not recorded.
        if not (scope.action and scope.agent.is_over) or ((task := asyncio.current_task()) and task.cancelling()):
            raise
        if not made:
            await chat()
            scope.agent.count_unrecorded_call(attributes)
        return made[0]
    if not made:
        replayed = scope.codec.decode(stored, {})
        made.append(LLMResult(generations=[[ChatGeneration(message=each) for each in choices] for choices in replayed]))
    if tokens:
        answer = made[0].generations[0][0]
        tokens.send("" if tokens.has_sent else answer.text)
        if isinstance(answer, ChatGeneration) and getattr(answer.message, "tool_calls", None):
            scope.agent.turn.preface(answer.text)
    return made[0]


def _branch(scope: Scope, metadata: dict[str, Any], prompts: list[list[BaseMessage]]) -> str:
    """Name a call by its task and what it answers. The system prompt is left out, as it may hold the time."""
    parts = metadata.get(_NAMESPACE, "").split("|")
    tasks = [scope.tasks.get("|".join(parts[: index + 1])) for index in range(len(parts))]
    last = [next((ascii(each.text) for each in reversed(prompt) if each.type != "system"), "") for prompt in prompts]
    return fingerprint([tasks, metadata.get("lc_tool_call_id"), last])[:_BRANCH_CHARS]
