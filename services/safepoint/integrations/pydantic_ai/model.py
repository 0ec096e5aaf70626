"""Records a model's calls in the turn, and sends its tokens to the conversation's listeners."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from safepoint.core.state.values import Json
from safepoint.integrations.pydantic_ai.messages import dump, load, without_false_removals
from safepoint.sdk.conversation.model_calls import chat_attributes
from safepoint.sdk.hosting.agent_turn import AgentTurn


class RecordedModel(WrapperModel):
    def __init__(self, wrapped: Model, turn: AgentTurn, branch: str | None) -> None:
        """`branch` is None for the conversation's own agent. No other agent's words are meant for the customer."""
        super().__init__(wrapped)
        self._turn, self._branch = turn, branch

    def prepare_messages(
        self, messages: list[ai.ModelMessage], model_request_parameters: ModelRequestParameters | None = None
    ) -> list[ai.ModelMessage]:
        return super().prepare_messages(without_false_removals(messages), model_request_parameters)

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        turn, request = self._turn, (messages, model_settings, model_request_parameters)
        speaks = self._branch is None and model_request_parameters.output_mode not in ("native", "prompted")
        attributes = chat_attributes(provider=self.system, request_model=self.model_name)
        has_streamed = False

        async def ask_model() -> Json:
            nonlocal has_streamed
            if has_streamed := _can_stream(self.wrapped):
                async with self.wrapped.request_stream(*request) as stream:
                    async for event in stream:
                        if speaks and (text := _text_of(event)):
                            turn.turn.emit(text)
                response = stream.get()
            else:
                response = await self.wrapped.request(*request)
            attributes.update(_attributes_of(response))
            return dump([response])

        try:
            (response,) = load(await turn.call_model(ask_model, attributes, self._branch, delegate=self._branch))
        except asyncio.CancelledError:
            if not outlives(turn):
                raise
            (response,) = load(await ask_model())
            turn.count_unrecorded_call(attributes)
        assert isinstance(response, ai.ModelResponse)
        if speaks and response.text and not has_streamed:
            turn.turn.emit(response.text)
        if speaks and response.tool_calls:
            turn.turn.preface(response.text)
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters, replay_events=True)


def outlives(turn: AgentTurn) -> bool:
    """Whether the turn was cancelled and the caller was not: it is an agent inside a tool, which runs to its end."""
    return turn.is_over and (task := asyncio.current_task()) is not None and not task.cancelling()


def _can_stream(model: Model) -> bool:
    """Whether the model can stream, and would skip nothing by doing so, such as a subclass's own `request`."""
    nearest = next(each for each in type(model).__mro__ if {"request", "request_stream"} & vars(each).keys())
    if "request_stream" not in vars(nearest):
        return False
    if isinstance(model, FallbackModel):  # Only a whole response can be judged.
        return not model._predicates.response_handlers and all(map(_can_stream, model.models))  # noqa: SLF001
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    return not isinstance(model, FunctionModel) or model.stream_function is not None


def _text_of(event: ai.ModelResponseStreamEvent) -> str:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return text
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return text
    return ""


def _attributes_of(response: ai.ModelResponse) -> dict[str, Json]:
    return chat_attributes(
        response_model=response.model_name,
        input_tokens=response.usage.input_tokens,
        output_tokens=response.usage.output_tokens,
        cache_read_tokens=response.usage.cache_read_tokens or None,
        cache_creation_tokens=response.usage.cache_write_tokens or None,
    )
