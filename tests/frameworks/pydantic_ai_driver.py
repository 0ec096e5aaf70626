"""A stock Pydantic AI agent, on the scripted model."""

import json

from pydantic_ai import Agent
from pydantic_ai import messages as ai
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from safepoint.integrations.pydantic_ai import conversation
from tests.frameworks.drivers import TextDriver
from tests.frameworks.model import Call


def chat_messages(messages, instructions=None):
    shown = [{"role": "system", "content": instructions}] if instructions else []
    for message in messages:
        if isinstance(message, ai.ModelResponse):
            calls = [{"id": each.tool_call_id, "name": each.tool_name} for each in message.tool_calls]
            shown.append({"role": "assistant", "content": message.text, "tool_calls": calls})
            continue
        for part in message.parts:
            if isinstance(part, ai.ToolReturnPart):
                shown.append({"role": "tool", "tool_call_id": part.tool_call_id, "content": part.model_response_str()})
            else:
                role = "user" if isinstance(part, ai.UserPromptPart) else "system"
                shown.append({"role": role, "content": str(part.content)})
    return shown


def pydantic_model(scripted):
    async def stream(messages, info):
        async for part in scripted.stream(chat_messages(messages, info.instructions)):
            if isinstance(part, Call):
                yield {part.id: DeltaToolCall(part.name, json.dumps(part.arguments), tool_call_id=part.id)}
            else:
                yield part

    return FunctionModel(stream_function=stream, model_name="scripted")


class Driver(TextDriver):
    def register(self, sp):
        conversation(sp, "support", Agent(pydantic_model(self.model), tools=self.tools))
