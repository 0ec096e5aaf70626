"""The web server: one page, and four routes for it. Run it with `python examples/web_chat/app.py`."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from agent import sp
from fastapi import Body, Cookie, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from model import MODEL

from safepoint import InvalidArgument, MessageConflict, RunErased, RunNotFound, SafepointError

PAGE = Path(__file__).with_name("index.html").read_text(encoding="utf-8")


@contextlib.asynccontextmanager
async def connected(_: FastAPI) -> AsyncIterator[None]:
    async with sp:  # While connected, this process also takes up decisions, and the turns of a process that died.
        yield


app = FastAPI(lifespan=connected, openapi_url=None)


def visitor_id(chat_token: Annotated[str, Cookie()] = "") -> str:
    """Return who is asking. Put your own sign-in here. Operators see this id, so it is not the cookie itself."""
    if len(chat_token) < 32:
        raise HTTPException(401, "Allow cookies, and reload the page.")
    return "visitor-" + hashlib.sha256(chat_token.encode()).hexdigest()[:32]


Visitor = Annotated[str, Depends(visitor_id)]


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    response.set_cookie(name, value, httponly=True, samesite="lax", secure=request.url.scheme == "https")


@app.exception_handler(SafepointError)
async def refused(_: Request, error: SafepointError) -> Response:
    """The page tries again after a 503. An error's text is for operators, so a visitor gets only its code."""
    status = 400 if isinstance(error, InvalidArgument | MessageConflict) else 503
    return JSONResponse({"detail": error.code}, status)


@app.get("/")
async def page(request: Request, chat_token: Annotated[str, Cookie()] = "") -> Response:
    response = HTMLResponse(PAGE, headers={"cache-control": "no-store"})
    if len(chat_token) < 32:
        set_cookie(request, response, "chat_token", secrets.token_urlsafe(32))
    return response


@app.post("/messages")
async def send(
    request: Request,
    response: Response,
    visitor: Visitor,
    id: Annotated[str, Body()],
    text: Annotated[str, Body(min_length=1, max_length=4000)],
    wait: Annotated[bool, Body()] = False,
) -> dict[str, str]:
    """The page chooses the id, so it can send a message again whenever it is unsure of it."""
    reply = await sp.send("support", visitor, text, message_id=id, customer=visitor, wait=20 if wait else 0)
    set_cookie(request, response, "chat_run", reply.run)
    return {"status": reply.status}


@app.get("/history")
async def history(response: Response, visitor: Visitor, chat_run: Annotated[str, Cookie()] = "") -> dict[str, Any]:
    """What was said, without the calls of tools, which may hold a supervisor's notes."""
    transcript = []
    with contextlib.suppress(InvalidArgument, RunNotFound, RunErased):
        if (await sp.show(chat_run)).customer == visitor:  # A run's id is no secret.
            transcript = await sp.transcript(chat_run)
    response.headers["cache-control"] = "no-store"
    said = [each for each in transcript if each["role"] != "tool" and "tool_calls" not in each]
    return {"model": MODEL, "messages": said}


@app.get("/events", response_class=EventSourceResponse)
async def events(
    visitor: Visitor, last_event_id: Annotated[str | None, Header()] = None
) -> AsyncIterator[ServerSentEvent]:
    async for item in sp.listen("support", visitor, after=last_event_id):
        yield ServerSentEvent(event=item.kind, data={"value": item.value}, id=item.cursor)


@app.post("/stop")
async def stop(visitor: Visitor, shown: Annotated[int, Body(embed=True, ge=0)]) -> dict[str, str]:
    """`shown` counts characters. If it were their text, a visitor could put words in the agent's mouth."""
    await sp.interrupt("support", visitor, heard=shown or None)
    return {"status": "stopped"}


if __name__ == "__main__":
    # An open page never ends its stream of events, so a shutdown does not wait for that.
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8000")), timeout_graceful_shutdown=1)
