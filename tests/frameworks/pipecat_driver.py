"""A caller of a real Pipecat pipeline. Its speech, its model and its phone line are scripted."""

import asyncio
import contextlib
import json

from loguru import logger
from pipecat.frames import frames
from pipecat.metrics.metrics import LLMTokenUsage
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.services.llm_service import LLMService
from pipecat.services.settings import LLMSettings, TTSSettings
from pipecat.services.tts_service import TTSService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.turns.user_turn_strategies import ExternalUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from safepoint.integrations.pipecat import attach
from tests.frameworks.drivers import BaseDriver
from tests.frameworks.model import Call
from tests.support.waiting import until

logger.disable("pipecat")


def unset(settings):
    return settings(**{name: None for name in settings.__dataclass_fields__ if name[0] != "_" and name != "extra"})


class Model(LLMService):
    def __init__(self, model, **options):
        super().__init__(settings=unset(LLMSettings), **options)
        self.scripted = model

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if not isinstance(frame, frames.LLMContextFrame):
            return await self.push_frame(frame, direction)
        await self.push_frame(frames.LLMFullResponseStartFrame())
        calls = []
        async for part in self.scripted.stream(json.loads(json.dumps(frame.context.get_messages()))):
            if isinstance(part, Call):
                calls.append(frames.FunctionCallFromLLM(part.name, part.id, part.arguments, frame.context))
            else:
                await self.push_frame(frames.LLMTextFrame(part))
        await self.start_llm_usage_metrics(LLMTokenUsage(prompt_tokens=7, completion_tokens=3, total_tokens=10))
        await self.run_function_calls(calls)
        return await self.push_frame(frames.LLMFullResponseEndFrame())


class Voice(TTSService):
    def __init__(self):
        super().__init__(push_start_frame=True, push_stop_frames=True, settings=unset(TTSSettings))

    async def run_tts(self, text, context_id):
        yield frames.TTSAudioRawFrame(b"\1\0" * (self.sample_rate // 25), self.sample_rate, 1, context_id=context_id)


class Line(BaseOutputTransport):
    def __init__(self):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self.on_audio = lambda: None

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self.on_audio()
        return True


class Phone:
    """One call, built as Pipecat's own examples build theirs."""

    is_talking = False

    def __init__(self, model, functions=(), **options):
        self.context = LLMContext([{"role": "system", "content": "You are a support agent."}], list(functions))
        strategies = LLMUserAggregatorParams(user_turn_strategies=ExternalUserTurnStrategies(), empty_user_turn=None)
        user, assistant = LLMContextAggregatorPair(self.context, user_params=strategies)
        self.llm, self.line, self.spoken, self._seen = Model(model, **options), Line(), [], []
        pipeline = Pipeline([user, self.llm, Voice(), self.line, assistant])
        self.worker = PipelineWorker(pipeline, enable_rtvi=False, idle_timeout_secs=None)
        assistant.add_event_handler("on_after_process_frame", self._on_frame)

    def _on_frame(self, _, frame):
        self._seen.append(type(frame))
        if isinstance(frame, frames.TTSTextFrame):
            self.spoken.append(frame.text.strip())

    async def run(self):
        await (runner := WorkerRunner(handle_sigint=False)).add_workers(self.worker)
        self.running = asyncio.create_task(runner.run())
        await until(lambda: frames.StartFrame in self._seen)

    async def talk_over(self):
        before = self._seen.count(frames.InterruptionFrame)
        await self.worker.queue_frame(frames.ProposedUserStartedSpeakingFrame())
        await until(lambda: self._seen.count(frames.InterruptionFrame) > before)
        self.is_talking = True

    async def say(self, text):
        if not self.is_talking:
            await self.talk_over()
        await self.stop_talking(text)

    async def stop_talking(self, text):
        self.is_talking = False
        heard = frames.TranscriptionFrame(text, "caller", "", finalized=True)
        await self.worker.queue_frames([heard, frames.ProposedUserStoppedSpeakingFrame()])

    async def hang_up(self):
        await self.worker.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.running


class Driver(BaseDriver):
    _earlier = ()

    async def start(self):
        self.phone = Phone(self.model)
        self.call = await attach(self.world.sp, "support", self.phone.worker, tools=self.tools, customer="c-1")
        await self.phone.run()

    async def say(self, text):
        self._last = text
        await self.phone.say(text)

    async def repeat(self):
        await self.say(self._last)

    async def barge_in(self, heard=None):
        await self.phone.talk_over()

    async def crash(self):
        await self.world.crash("worker")
        await self.world.crash()
        self._earlier = [*self._earlier, *self.phone.spoken]
        await self.phone.hang_up()
        await self.world.advance(60)
        await self.start()

    def heard(self):
        return " ".join([*self._earlier, *self.phone.spoken])

    async def close(self):
        await self.phone.hang_up()
