"""Reports a pipeline's frames to a live call, from the hooks of its processors. It adds no processor, and no wait."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from pipecat.frames import frames
from pipecat.metrics.metrics import LLMTokenUsage
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator, LLMUserAggregator
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import LLMService

from safepoint.core.conversation.transcript import ChatMessage
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.pipecat.functions import Functions
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.model_calls import chat_attributes
from safepoint.sdk.hosting.live_call import AttachedCall, LiveCall

Processor = TypeVar("Processor")

# A call whose pipeline has not started by then is hung up, so that it does not keep its run.
_START_SECONDS = 300


async def attach(
    sp: Safepoint,
    name: str,
    worker: PipelineWorker,
    *,
    tools: Sequence[Callable[..., Any]] = (),
    customer: str | None = None,
    labels: Mapping[str, str] | None = None,
    tenant: str | None = None,
) -> LiveCall[Any]:
    """Make the worker's call a conversation of this name, until its pipeline finishes. Call it before the worker runs.

    `tools` are `@sp.tool` functions to offer to the model, beside those that its context has. `customer` is a caller
    whom you have verified, and never a caller ID.
    """
    if not isinstance(worker, PipelineWorker):
        raise InvalidArgument(f"`attach` takes the call's PipelineWorker, not a {type(worker).__name__}.")
    attachment = _Attachment(sp, worker, tools)
    attachment.follow(call := AttachedCall[Any](sp, name, attachment, customer=customer, labels=labels, tenant=tenant))
    return await call.ready()


def _find(processor: FrameProcessor, kind: type[Processor]) -> Iterator[Processor]:
    if isinstance(processor, kind):
        yield processor
    for each in processor.processors:
        yield from _find(each, kind)


def _is_speech_to_speech(llm: LLMService[Any]) -> bool:
    # OpenAI's Live service does not declare itself, and importing it needs packages that may not be installed.
    is_live = any(each.__name__ == "OpenAILiveLLMService" for each in type(llm).__mro__)
    return is_live or llm.service_metadata_frame().is_realtime_service


def _broadcast_id(frame: frames.Frame) -> int:
    """Return a number that rises with each frame, and that both directions of a broadcast share."""
    return min(frame.id, frame.broadcast_sibling_id or frame.id)


class _Attachment:
    def __init__(self, sp: Safepoint, worker: PipelineWorker, tools: Sequence[Callable[..., Any]]) -> None:
        users, assistants = (list(_find(worker.pipeline, each)) for each in (LLMUserAggregator, LLMAssistantAggregator))
        self._llms: list[LLMService[Any]] = list(_find(worker.pipeline, LLMService))
        if len(users) != 1 or len(assistants) != 1 or not self._llms:
            raise InvalidArgument(
                "The pipeline must have an LLM service, and both halves of one LLMContextAggregatorPair."
            )
        if any(map(_is_speech_to_speech, self._llms)):
            raise InvalidArgument(
                "A speech-to-speech service keeps the conversation on its own server, where safepoint cannot record "
                "or restore it. Use a pipeline of an STT, an LLM and a TTS service."
            )
        if getattr(worker, "has_safepoint_call", False):
            raise InvalidArgument("This worker is attached already. Make a worker for each call.")
        self._worker, self._user, self._assistant = worker, users[0], assistants[0]
        self._context = self._user.context
        self._functions = Functions(sp, self._context, self._llms, tools)
        self._last_text = self._last_interruption = -1
        self._end_interrupted: Callable[[str], None] = lambda _: None
        self._heard_before_interruption: list[str] | None = None  # While the assistant's aggregator takes one in.
        # The agent has finished once none of these is left.
        self._is_reply_owed = self._is_speaking = False
        self._responses = 0
        self._calls: set[str] = set()

    def follow(self, call: AttachedCall[Any]) -> None:
        self._call, self._speech = call, call.speech
        self._speech.caller_speaking(True)  # No event can be told until the pipeline runs.
        self._starting: asyncio.TimerHandle | None = asyncio.get_running_loop().call_later(_START_SECONDS, call.hang_up)
        vars(self._worker)["has_safepoint_call"] = True
        self._user.add_event_handler("on_before_process_frame", self._on_typed)
        self._user.add_event_handler("on_before_push_frame", self._on_callers_frame)
        for llm in self._llms:
            llm.add_event_handler("on_before_process_frame", self._on_request)
            llm.add_event_handler("on_before_push_frame", self._on_models_frame)
            vars(llm)["start_llm_usage_metrics"] = functools.partial(self._on_usage, llm, llm.start_llm_usage_metrics)
        self._assistant.add_event_handler("on_before_process_frame", self._before_agents_frame)
        self._assistant.add_event_handler("on_before_push_frame", self._on_spoken)
        self._assistant.add_event_handler("on_after_process_frame", self._after_agents_frame)
        self._worker.add_event_handler("on_pipeline_finished", self._on_finished)

    # --- For the call ---

    async def restore(self, messages: list[ChatMessage]) -> None:
        present = self._context.get_messages()
        is_instruction = [isinstance(each, dict) and each["role"] in ("system", "developer") for each in present]
        first = [*is_instruction, False].index(False)
        self._context.set_messages([*present[:first], *cast(list[Any], messages), *present[first:]])

    async def announce(self, messages: list[ChatMessage]) -> None:
        self._is_reply_owed = True
        self._context.add_messages(cast(list[Any], messages))
        await self._worker.queue_frame(frames.LLMRunFrame())

    async def disconnect(self) -> None:
        await self._worker.cancel(reason="The customer's later call has taken over.")

    # --- The pipeline's hooks ---

    def _on_typed(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMMessagesAppendFrame) and frame.run_llm:
            for each in frame.messages:
                if isinstance(each, dict) and each["role"] == "user" and isinstance(each["content"], str):
                    self._on_utterance(each["content"])

    def _on_callers_frame(self, _: FrameProcessor, frame: frames.Frame) -> None:
        match frame:
            case frames.UserStartedSpeakingFrame() | frames.UserStoppedSpeakingFrame():
                self._speech.caller_speaking(isinstance(frame, frames.UserStartedSpeakingFrame))
            case frames.InterruptionFrame():
                self._on_interruption(frame)
            case frames.LLMContextUserTurnFrame(speculation=False) if self._is_new_text(frame):
                self._on_utterance(frame.text)

    def _is_new_text(self, frame: frames.Frame) -> bool:
        last, self._last_text = self._last_text, max(self._last_text, _broadcast_id(frame))
        return self._last_text > last

    def _on_utterance(self, text: str) -> None:
        self._is_reply_owed = not self._responses  # A reply may have begun on a guess at these words.
        self._speech.caller_said(text)

    def _on_interruption(self, frame: frames.Frame) -> None:
        """End the exchange where the frame is first seen, as the caller's next words may overtake it."""
        if _broadcast_id(frame) > self._last_interruption:
            self._last_interruption, self._end_interrupted = _broadcast_id(frame), self._speech.interrupt()
            self._is_reply_owed, self._is_speaking, self._responses, self._calls = False, False, 0, set()

    def _on_request(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMContextFrame):
            self._functions.correct_cancelled(frame.context)
            if not frame.speculation:
                self._is_reply_owed = True
                self._speech.model_asked()

    def _on_models_frame(self, llm: LLMService[Any], frame: frames.Frame) -> None:
        match frame:
            case frames.LLMFullResponseStartFrame():
                self._is_reply_owed, self._responses = False, self._responses + 1
                self._speech.agent_began()
            case frames.FunctionCallsStartedFrame():
                self._calls.update(each.tool_call_id for each in frame.function_calls)
            case frames.FunctionCallInProgressFrame():
                self._functions.intercept(llm, frame.function_name, self._call)

    async def _on_usage(self, llm: LLMService[Any], report: Callable[..., Any], tokens: LLMTokenUsage) -> None:
        """Count a response's tokens. Pipecat pushes a frame for them only if its usage metrics are turned on."""
        attributes = chat_attributes(
            request_model=llm._settings.model,  # noqa: SLF001
            # Only the total includes the cached tokens for every service.
            input_tokens=max(tokens.prompt_tokens, tokens.total_tokens - tokens.completion_tokens),
            output_tokens=tokens.completion_tokens,
            cache_read_tokens=tokens.cache_read_input_tokens,
            cache_creation_tokens=tokens.cache_creation_input_tokens,
        )
        self._call.model_answered(attributes)
        await report(tokens)

    def _before_agents_frame(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if self._starting is not None:
            self._starting.cancel()
            self._starting = None
            self._speech.caller_speaking(False)
        match frame:
            case frames.InterruptionFrame():
                self._on_interruption(frame)
                self._heard_before_interruption = []
            case frames.BotStartedSpeakingFrame():
                self._is_speaking = True
                self._speech.agent_began()
            case frames.FunctionCallResultFrame() if frame.properties is None or frame.properties.is_final:
                runs_model = frame.properties.run_llm if frame.properties else None
                self._is_reply_owed |= bool(frame.result) and runs_model is not False

    def _on_spoken(self, _: FrameProcessor, frame: frames.Frame) -> None:
        if isinstance(frame, frames.LLMContextAssistantTurnFrame) and self._is_new_text(frame):
            if self._heard_before_interruption is None:
                self._speech.agent_said(frame.text)
            else:
                self._heard_before_interruption.append(frame.text)

    def _after_agents_frame(self, _: FrameProcessor, frame: frames.Frame) -> None:
        match frame:
            case frames.InterruptionFrame():
                heard, self._heard_before_interruption = self._heard_before_interruption, None
                return self._end_interrupted(" ".join(heard or ()))
            case frames.LLMFullResponseEndFrame():
                self._responses = max(self._responses - 1, 0)
            case frames.BotStoppedSpeakingFrame():
                self._is_speaking = False
            case frames.FunctionCallResultFrame() if frame.properties is None or frame.properties.is_final:
                self._calls.discard(frame.tool_call_id)
            case frames.FunctionCallCancelFrame():
                self._calls.discard(frame.tool_call_id)
                self._is_reply_owed |= bool(frame.run_llm)
            case frames.LLMAssistantPushAggregationFrame() | frames.EndFrame():
                self._is_speaking &= not isinstance(frame, frames.EndFrame)
            case _:
                return None
        if not (self._is_reply_owed or self._is_speaking or self._responses or self._calls):
            self._speech.agent_finished()
        return None

    async def _on_finished(self, *_: object) -> None:
        await self._call.close()
