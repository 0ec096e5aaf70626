"""An OpenAI-compatible endpoint that streams the answers which a test gives it, and is as strict as a real one."""

import asyncio
import contextlib
import json
import socket

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

BREAK_OFF = object()


def problem_with(messages):
    unanswered = []
    for each in messages:
        if each["role"] == "tool":
            if not unanswered or each["tool_call_id"] != unanswered.pop(0):
                return "An answer has no call."
        elif unanswered:
            break
        for call in each.get("tool_calls", ()):
            json.loads(call["function"]["arguments"])
            unanswered.append(call["id"])
    return "A call has no answer." if unanswered else None


class ModelServer:
    def __init__(self):
        self.url = ""
        self.requests, self.keys, self.refusals = [], set(), []
        self._answers = []

    def will(self, *parts):
        """Queue an answer. A part is text, a call as (name, arguments), an event to wait for, or BREAK_OFF."""
        self._answers.append(parts)

    async def complete(self, request: Request):
        body = await request.json()
        self.requests.append(body)
        self.keys.add(request.headers["authorization"])
        if problem := problem_with(body["messages"]) or (not self._answers and "The test has no answer left."):
            self.refusals.append(problem)
            return JSONResponse({"error": {"message": problem}}, 400)
        return StreamingResponse(_stream(self._answers.pop(0)), media_type="text/event-stream")


async def _stream(parts):
    def chunk(reason=None, **delta):
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        body = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "test", "choices": choices}
        return f"data: {json.dumps(body)}\n\n"

    calls = 0
    yield chunk(role="assistant", content="")
    for part in parts:
        if part is BREAK_OFF:
            return
        if isinstance(part, asyncio.Event):
            await part.wait()
        elif isinstance(part, str):
            yield chunk(content=part)
        else:
            (name, arguments), index, calls = part, calls, calls + 1
            function = {"name": name, "arguments": arguments[:5]}
            yield chunk(tool_calls=[{"index": index, "id": f"c{index}", "type": "function", "function": function}])
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": arguments[5:]}}])
    yield chunk("tool_calls" if calls else "stop")
    yield "data: [DONE]\n\n"


@contextlib.asynccontextmanager
async def model_server():
    model, app = ModelServer(), FastAPI()
    app.post("/v1/chat/completions")(model.complete)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        model.url = f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
        serving = asyncio.create_task(server.serve([listening]))
        try:
            yield model
        finally:
            server.should_exit = True
            await serving
