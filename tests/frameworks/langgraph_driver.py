"""A stock LangChain agent."""

import json
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, convert_to_openai_messages
from langchain_core.outputs import ChatGenerationChunk

from safepoint.integrations.langgraph import conversation
from tests.frameworks.drivers import TextDriver
from tests.frameworks.model import Call


class ChatModel(BaseChatModel):
    scripted: Any
    model: str = "scripted-1"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        calls = 0
        async for part in self.scripted.stream(convert_to_openai_messages(messages)):
            calls += isinstance(part, Call)
            yield _chunk(part, calls)
        usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=usage))

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return generate_from_stream(iter([each async for each in self._astream(messages)]))

    def _generate(self, messages, stop=None, run_manager=None, **options):
        try:
            self._agenerate(messages).send(None)  # It waits for nothing, unless the script has a PAUSE.
        except StopIteration as ended:
            return ended.value
        raise AssertionError("A plain call cannot pause.")


def _chunk(part, index):
    if isinstance(part, str):
        return ChatGenerationChunk(message=AIMessageChunk(part))
    call = {"name": part.name, "args": json.dumps(part.arguments), "id": part.id, "index": index}
    return ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))


class Driver(TextDriver):
    def register(self, sp):
        conversation(sp, "support", create_agent(ChatModel(scripted=self.model), self.tools, system_prompt="Help."))
