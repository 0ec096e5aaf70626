"""A LiveKit call for the measure `voice`, on the scripted session of the tests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from livekit.agents import Agent, function_tool

from benchmarks.measures.voice import Ask
from benchmarks.timing import clock
from safepoint import Safepoint
from safepoint.integrations.livekit import attach
from tests.frameworks.livekit_line import Line
from tests.frameworks.model import ScriptedModel

# The caller's own words take time, in which the last turn's end is written.
_SPEAKING_SECONDS = 0.05
_ANSWER_SECONDS = 30


@contextlib.asynccontextmanager
async def dial(sp: Safepoint | None, refund: Callable[..., Awaitable[Any]]) -> AsyncIterator[Ask]:
    line = Line(ScriptedModel())

    async def ask(words: str) -> float:
        line.recognizer.send("START_OF_SPEECH")
        await asyncio.sleep(_SPEAKING_SECONDS)
        line.speaker.began.clear()
        began = clock()
        line.finish_saying(words)
        async with asyncio.timeout(_ANSWER_SECONDS):
            await line.speaker.began.wait()
            seconds = clock() - began
            await line.session.wait_for_idle()
        return seconds

    call = None if sp is None else await attach(sp, "livekit", line.session)
    await line.start(Agent(instructions="", tools=[function_tool(refund)]))
    try:
        yield ask
    finally:
        await line.session.aclose()
        if call is not None:
            await call.close()
