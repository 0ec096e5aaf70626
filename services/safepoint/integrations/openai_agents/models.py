"""Passes each call of a model through the turn, which records it and sends its text to the listeners."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, cast

import agents
import openai
from agents import ItemHelpers, Model, ModelResponse, ModelRetryAdvice, ModelRetryAdviceRequest
from agents.usage import deserialize_usage
from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent

from safepoint.core.state.values import Json
from safepoint.sdk.conversation.model_calls import chat_attributes
from safepoint.sdk.hosting.agent_turn import AgentTurn

_PARAMETERS = list(inspect.signature(Model.get_response).parameters)[1:]
_USAGE = ("input_tokens", "output_tokens", "total_tokens", "input_tokens_details", "output_tokens_details")


@dataclass
class ModelCalls(agents.ModelProvider):
    """The calls of models in one `Runner.run`. As a provider, it gives the recorded form of `provider`'s models."""

    turn: AgentTurn
    provider: agents.ModelProvider
    branch: str | None
    may_stream: Callable[[], bool]  # Whether the present agent's text may reach the customer as it comes.
    has_asked: bool = False
    _streamed: str = ""  # By the latest call.

    def get_model(self, model_name: str | None) -> Model:
        return cast(Model, self.recorded(self.provider.get_model(model_name)))

    def recorded(self, model: Model | str | None) -> Model | str | None:
        """Return a copy whose calls are recorded. A wrapper would lose the defaults that the SDK picks by class."""
        if not isinstance(model, Model):
            return model

        async def get_response(*args: Any, **kwargs: Any) -> ModelResponse:
            return await self._call(model, dict(zip(_PARAMETERS, args, strict=False)) | kwargs)

        async def stream_response(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:  # For `as_tool(on_stream=...)`.
            answer = await get_response(*args, **kwargs)
            yield ResponseTextDeltaEvent.construct(type="response.output_text.delta", delta=_text_of(answer))
            response = Response.construct(id=answer.response_id, usage=_usage_of(answer))
            response.output = answer.output
            yield ResponseCompletedEvent.construct(type="response.completed", response=response)

        def get_retry_advice(request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
            if self._streamed:  # Only a new attempt at the turn has the listeners discard that text.
                return ModelRetryAdvice(suggested=False, replay_safety="unsafe", response_started=True)
            return model.get_retry_advice(request)

        twin = copy.copy(model)
        vars(twin).update(get_response=get_response, stream_response=stream_response, get_retry_advice=get_retry_advice)
        return twin

    async def _call(self, model: Model, request: dict[str, Any]) -> ModelResponse:
        self.has_asked, self._streamed, streams = True, "", self.may_stream()
        is_openai = isinstance(model, agents.OpenAIResponsesModel | agents.OpenAIChatCompletionsModel)
        attributes = chat_attributes(
            provider="openai" if is_openai else None, request_model=getattr(model, "model", None)
        )

        async def ask_model() -> Json:
            answer = await self._ask(model, request, streams=streams)
            usage = _usage_of(answer)
            counts = {name: usage.get(name) for name in ("input_tokens", "output_tokens")}
            cached = usage.get("input_tokens_details", {}).get("cached_tokens")
            attributes.update(chat_attributes(**counts, cache_read_tokens=cached))
            _check_final_output(answer, request["output_schema"])
            output = [item.model_dump(mode="json", exclude_unset=True, by_alias=True) for item in answer.output]
            return {"output": _with_new_call_ids(output, request["input"]), "tokens": usage}

        stored = await self.turn.call_model(ask_model, attributes, self.branch, delegate=self.branch)
        usage = deserialize_usage({"requests": 1, **stored["tokens"]})
        answer = ModelResponse(Response.construct(output=stored["output"]).output, usage, None)
        if streams and (text := _text_of(answer)):
            if not self._streamed:  # The call was an earlier attempt's, or the model cannot stream.
                self.turn.turn.emit(text)
            if _has_calls(answer):
                self.turn.turn.preface(text)
        return answer

    async def _ask(self, model: Model, request: dict[str, Any], *, streams: bool) -> Response | ModelResponse:
        """Ask in the way that suits the answer, or else in the only way that the model has."""
        if streams:
            return await self._stream(model, request, emits=True) or await model.get_response(**request)
        with contextlib.suppress(NotImplementedError):
            if answer := await model.get_response(**request):
                return answer
        if (streamed := await self._stream(model, request, emits=False)) is None:
            raise NotImplementedError("The model answered by neither `get_response` nor `stream_response`.")
        return streamed

    async def _stream(self, model: Model, request: dict[str, Any], *, emits: bool) -> Response | None:
        """Return None if the model cannot stream."""
        if type(model).stream_response is Model.stream_response:
            return None
        response, items, events = None, [], 0
        try:
            stream: Any = model.stream_response(**request)
            if not isinstance(stream, AsyncIterator):
                return await stream if inspect.isawaitable(stream) else None
            async with (
                contextlib.aclosing(cast(Any, stream)) if inspect.isasyncgen(stream) else contextlib.nullcontext()
            ):
                async for event in stream:
                    events += 1
                    if event.type == "response.output_text.delta" and event.delta and emits:
                        self._streamed += event.delta
                        self.turn.turn.emit(event.delta)
                    elif event.type == "response.output_item.done":
                        items.append(event.item)
                    elif event.type == "response.completed":
                        response = event.response.model_copy(update={"output": event.response.output or items})
        except (NotImplementedError, openai.BadRequestError) as error:
            if events or getattr(error, "param", "stream") != "stream":
                raise
        if events and response is None:
            raise agents.ModelBehaviorError("The model's stream ended before its answer did.")
        return response


def _text_of(answer: Response | ModelResponse) -> str:
    return "".join(ItemHelpers.extract_text(item) or "" for item in answer.output)


def _has_calls(answer: Response | ModelResponse) -> bool:
    return any(item.type in ("function_call", "custom_tool_call") for item in answer.output)


def _usage_of(answer: Response | ModelResponse) -> dict[str, Any]:
    found = {name: getattr(answer.usage, name, None) for name in _USAGE}
    return {name: each if isinstance(each, int) else each.model_dump() for name, each in found.items() if each}


def _check_final_output(answer: Response | ModelResponse, schema: agents.AgentOutputSchemaBase | None) -> None:
    """Raise before a malformed answer is recorded, or every attempt at the turn would be given it again."""
    messages = [item for item in answer.output if item.type == "message"]
    if schema is not None and not schema.is_plain_text() and messages and not _has_calls(answer):
        text = ItemHelpers.extract_text(messages[-1])
        if text:
            schema.validate_json(text)


def _with_new_call_ids(output: list[dict[str, Any]], shown: Any) -> list[dict[str, Any]]:
    """Give a new id to each tool call whose id the history already has.

    Some endpoints number each answer's calls from 0. The SDK would then drop the earlier call from the history.
    """
    used = {item.get("call_id") for item in shown if isinstance(item, dict)}
    for item in output:
        if item["type"] == "function_call" and (given := item["call_id"]) in used:
            item["call_id"] = next(new for n in itertools.count(len(used)) if (new := f"{given}_{n}") not in used)
    return output
