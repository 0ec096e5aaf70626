"""A verified caller of a stock LiveKit agent."""

from livekit.agents import Agent, function_tool

from safepoint.integrations.livekit import attach
from safepoint.testing.process import Process
from tests.frameworks.drivers import BaseDriver
from tests.frameworks.livekit_line import Line
from tests.support.waiting import until


class Driver(BaseDriver):
    customer = "c-1"

    def __init__(self, *args):
        super().__init__(*args)
        self.lines = []

    def agent(self):
        return Agent(instructions="Help the caller.", tools=[function_tool(each) for each in self.tools])

    @property
    def session(self):
        return self.lines[-1].session

    async def start(self):
        async def job():
            self.lines.append(Line(self.model))
            self.call = await attach(self.world.sp, "support", self.session, customer=self.customer)
            await self.lines[-1].start(self.agent())

        self._job = Process()  # It has the session's tasks, so that a crash can end them.
        await self._job.spawn(job())

    async def say(self, text):
        self._last = text
        self.lines[-1].say(text)

    async def repeat(self):
        await self.say(self._last)

    async def barge_in(self, heard=None):
        self._job.run(self.session.interrupt)
        await until(lambda: self.session.current_speech is None)

    async def crash(self):
        await self.world.crash("worker")
        self._job.kill()
        await self.world.crash()
        await self._job.unwound()
        await self.world.advance(60)
        await self.start()

    def heard(self):
        return "".join(each.speaker.heard for each in self.lines)

    async def close(self):
        await self._job.spawn(self.session.aclose())
        await self.call.close()
        await self.world.settle()
