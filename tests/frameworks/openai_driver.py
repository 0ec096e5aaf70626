"""A stock agent of the OpenAI Agents SDK."""

import json

import agents
from agents.models.chatcmpl_converter import Converter
from agents.testing import assistant_message, function_call
from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent

from safepoint.integrations.openai_agents import conversation
from tests.frameworks.drivers import TextDriver
from tests.frameworks.model import Call

agents.set_tracing_disabled(True)  # The SDK would send traces to OpenAI.


def shown(instructions, items):
    return [{"role": "system", "content": instructions or ""}, *Converter.items_to_messages(items)]


def output(text, calls):
    said = [assistant_message(text)] if text else []
    return said + [function_call(each.name, json.dumps(each.arguments), call_id=each.id) for each in calls]


class PlainModel(agents.Model):
    """A model that cannot stream."""

    model = "scripted-1"

    def __init__(self, scripted):
        self.scripted = scripted

    async def get_response(self, system_instructions, input, *args, **kwargs):
        answer = output(*await self.scripted.answer(shown(system_instructions, input)))
        return agents.ModelResponse(answer, agents.Usage(input_tokens=7, output_tokens=3), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


class StreamingModel(PlainModel):
    async def stream_response(self, system_instructions, input, *args, **kwargs):
        text, calls = "", []
        async for part in self.scripted.stream(shown(system_instructions, input)):
            if isinstance(part, Call):
                calls.append(part)
            else:
                text += part
                yield ResponseTextDeltaEvent.construct(type="response.output_text.delta", delta=part)
        usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        response = Response.construct(output=[each.model_dump() for each in output(text, calls)], usage=usage)
        yield ResponseCompletedEvent.construct(type="response.completed", response=response)


class Driver(TextDriver):
    def register(self, sp):
        tools = [agents.function_tool(each) for each in self.tools]
        conversation(sp, "support", agents.Agent("Support", model=StreamingModel(self.model), tools=tools))
