"""A Pipecat call for the measure `voice`, on the scripted pipeline of the tests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from pipecat.frames import frames
from pipecat.services.llm_service import FunctionCallParams

from benchmarks.measures.voice import Ask
from benchmarks.timing import clock
from safepoint import Safepoint
from safepoint.integrations.pipecat import attach
from tests.frameworks.model import ScriptedModel
from tests.frameworks.pipecat_driver import Phone

# The caller's own words take time, in which the last turn's end is written.
_SPEAKING_SECONDS = 0.05
_ANSWER_SECONDS = 30


@contextlib.asynccontextmanager
async def dial(sp: Safepoint | None, refund: Callable[..., Awaitable[Any]]) -> AsyncIterator[Ask]:
    phone, audio, stopped = Phone(ScriptedModel()), list[float](), asyncio.Event()
    phone.line.on_audio = lambda: audio.append(clock())
    phone.line.add_event_handler(
        "on_after_push_frame", lambda _, frame: isinstance(frame, frames.BotStoppedSpeakingFrame) and stopped.set()
    )

    async def handle(params: FunctionCallParams) -> None:
        await params.result_callback(await refund(**params.arguments))

    async def ask(words: str) -> float:
        await phone.talk_over()
        await asyncio.sleep(_SPEAKING_SECONDS)
        audio.clear()
        stopped.clear()
        began = clock()
        await phone.stop_talking(words)
        await asyncio.wait_for(stopped.wait(), _ANSWER_SECONDS)
        await phone.worker.flush_pipeline()
        return audio[0] - began

    if sp is None:
        phone.llm.register_function("refund", handle)
    else:
        await attach(sp, "pipecat", phone.worker, tools=[refund])
    await phone.run()
    try:
        yield ask
    finally:
        await phone.hang_up()
