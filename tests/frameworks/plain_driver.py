"""A handler that uses no framework. The adapters must behave as it does."""

from tests.frameworks.drivers import TextDriver
from tests.frameworks.model import Call


class Driver(TextDriver):
    def register(self, sp):
        tools = {each.__name__: each for each in self.tools}

        async def ask(turn) -> tuple[str, list[Call]]:
            text, calls = "", []
            async for part in self.model.stream(turn.transcript):
                if isinstance(part, Call):
                    calls.append(part)
                else:
                    text += part
                    turn.emit(part)
            turn.usage(model="scripted-1", input_tokens=7, output_tokens=3)
            return text, calls

        @sp.conversation("support")
        async def support(turn):
            while True:
                text, calls = await turn.call(ask, turn)
                if not calls:
                    return text
                turn.preface(text)
                for call in calls:
                    await tools[call.name](**call.arguments)
