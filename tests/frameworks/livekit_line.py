"""A real `AgentSession` on a scripted line: no room, no network, and no model of speech.

The session has no VAD, ends turns by its scripted STT, and records nothing, so LiveKit loads and contacts nothing.
"""

import asyncio
import json
import time

from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, AgentSession, llm, stt, tokenize, tts
from livekit.agents.voice import io

from tests.frameworks.model import Call

_RATE = 16_000


class Model(llm.LLM):
    def __init__(self, scripted):
        super().__init__()
        self.scripted, self.offered = scripted, []

    def chat(self, *, chat_ctx, tools=None, conn_options=DEFAULT_API_CONNECT_OPTIONS, **_):
        self.offered.append(llm.ToolContext(tools or []).parse_function_tools("openai"))
        return _Answer(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class _Answer(llm.LLMStream):
    async def _run(self):
        async for part in self._llm.scripted.stream(self.chat_ctx.to_provider_format("openai")[0]):
            if isinstance(part, Call):
                call = llm.FunctionToolCall(name=part.name, arguments=json.dumps(part.arguments), call_id=part.id)
                delta = llm.ChoiceDelta(role="assistant", tool_calls=[call])
            else:
                delta = llm.ChoiceDelta(role="assistant", content=part)
            self._event_ch.send_nowait(llm.ChatChunk(id="answer", delta=delta))
        usage = llm.CompletionUsage(prompt_tokens=7, completion_tokens=3, total_tokens=10)
        self._event_ch.send_nowait(llm.ChatChunk(id="answer", usage=usage))


class Recognizer(stt.STT):
    def __init__(self):
        super().__init__(capabilities=stt.STTCapabilities(streaming=True, interim_results=True))
        self.events = asyncio.Queue()

    async def _recognize_impl(self, *_, **__):
        raise NotImplementedError

    def stream(self, *, conn_options=DEFAULT_API_CONNECT_OPTIONS, **_):
        return _Recognized(stt=self, conn_options=conn_options)

    def send(self, kind, text=None):
        alternatives = [] if text is None else [stt.SpeechData(language="en", text=text, confidence=1)]
        self.events.put_nowait(stt.SpeechEvent(type=stt.SpeechEventType[kind], alternatives=alternatives))


class _Recognized(stt.RecognizeStream):
    async def _run(self):
        while True:
            self._event_ch.send_nowait(await self._stt.events.get())


class Synthesizer(tts.TTS):
    """Its audio is each sentence's own bytes, so that the speaker knows which words it has played."""

    def __init__(self):
        super().__init__(capabilities=tts.TTSCapabilities(streaming=False), sample_rate=_RATE, num_channels=1)

    def synthesize(self, text, *, conn_options=DEFAULT_API_CONNECT_OPTIONS):
        return _Synthesized(tts=self, input_text=text, conn_options=conn_options)


class _Synthesized(tts.ChunkedStream):
    async def _run(self, output_emitter):
        output_emitter.initialize(request_id="speech", sample_rate=_RATE, num_channels=1, mime_type="audio/pcm")
        output_emitter.push(f"{self.input_text.strip()} ".encode().ljust(_RATE, b"\0"))


class Speaker(io.AudioOutput):
    """Plays each frame at once. Like a room's output, it says how much of an interrupted reply was played."""

    def __init__(self):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False))
        self.heard, self._playing = "", None
        self.began = asyncio.Event()

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if self._playing is None:
            self._playing = ""
            self.began.set()
            self.on_playback_started(created_at=time.time())
        text = bytes(frame.data).replace(b"\0", b"").decode()
        self._playing += text
        self.heard += text

    def flush(self):
        super().flush()
        self._finish(interrupted=False)

    def clear_buffer(self):
        super().flush()
        self._finish(interrupted=True)

    def _finish(self, interrupted):
        played, self._playing = self._playing, None
        if played is not None:
            self.on_playback_finished(playback_position=1, interrupted=interrupted, synchronized_transcript=played)


class Line:
    def __init__(self, model, **options):
        self.recognizer, self.speaker, self.model = Recognizer(), Speaker(), Model(model)
        sentences = tokenize.basic.SentenceTokenizer(min_sentence_len=1, stream_context_len=1)
        self.session = AgentSession(
            stt=self.recognizer,
            llm=self.model,
            tts=tts.StreamAdapter(tts=Synthesizer(), sentence_tokenizer=sentences),
            vad=None,
            turn_handling={
                "turn_detection": "stt",
                "endpointing": {"min_delay": 0},
                "interruption": {"mode": "vad", "resume_false_interruption": False},
                "preemptive_generation": {"enabled": True},
            },
            aec_warmup_duration=None,
            user_away_timeout=None,
            session_close_transcript_timeout=0,
            **options,
        )
        self.session.output.audio = self.speaker

    async def start(self, agent):
        await self.session.start(agent, record=False)

    def say(self, text):
        self.recognizer.send("START_OF_SPEECH")
        self.finish_saying(text)

    def finish_saying(self, text):
        self.recognizer.send("FINAL_TRANSCRIPT", text)
        self.recognizer.send("END_OF_SPEECH")
