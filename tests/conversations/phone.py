"""A voice framework with no audio and no model. A test plays both the caller and the agent."""

from safepoint.sdk.hosting.live_call import AttachedCall
from tests.support.waiting import until


class Phone:
    def __init__(self, world, sp=None, **options):
        self.world, self.restored, self.announced, self.is_disconnected = world, [], [], False
        self.call = AttachedCall(sp or world.sp, "support", self, **options)
        self.speech = self.call.speech

    @classmethod
    async def ring(cls, world, sp=None, **options):
        phone = cls(world, sp, **options)
        await phone.call.ready()
        return phone

    async def restore(self, messages):
        self.restored[:0] = messages

    async def announce(self, messages):
        self.announced.append(messages)

    async def disconnect(self):
        self.is_disconnected = True

    def use(self, tool, *args, on_late=None):
        self.speech.model_asked()
        return self.call.call_tool(tool.__name__, lambda _: tool(*args), on_late)

    def answer(self, text):
        self.speech.agent_said(text)
        self.speech.agent_finished()

    async def exchange(self, message, reply, tool=None, *args):
        self.speech.caller_said(message)
        result = tool and await self.use(tool, *args)
        self.answer(reply)
        await self.world.settle()
        return result

    async def transcript(self):
        await until(lambda: not self.call.recorder.waiting)
        return await self.world.sp.transcript(self.call.run)
