"""Restate: a conversation is a virtual object, and a saved step is `ctx.run_typed`.

Its handlers are served by Hypercorn, as its documentation advises, in this process as the other contenders' code is.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import restate
from hypercorn.asyncio import serve
from hypercorn.config import Config

from benchmarks.chat import Customer, model
from benchmarks.contenders.base import Contender, new_id
from benchmarks.contenders.restate_server import Server, restate_server
from benchmarks.timing import check, clock, until
from benchmarks.workload import Conversation
from safepoint.local import Stack
from safepoint.local.ports import HOST, free_ports

RESTATE = "Restate"

_chat = restate.VirtualObject("Chat")
# Turns and clock readings pass beside the handler, or Restate would store them as its input and output.
_live: dict[str, tuple[Conversation, list[float]]] = {}


async def _turn(message: dict[str, Any]) -> dict[str, Any]:
    return dict(message)


@_chat.handler("converse")
async def _converse(ctx: restate.ObjectContext, prompt: dict[str, Any]) -> None:
    talk, stamps = _live[ctx.key()]
    messages = [prompt]
    stamps.append(clock())
    for turn in talk.turns:
        messages.append(await ctx.run_typed("turn", _turn, message=turn))
        stamps.append(clock())


@_chat.handler("say")
async def _say(ctx: restate.ObjectContext, message: str) -> str:
    transcript = [*(await ctx.get("transcript") or []), {"role": "user", "content": message}]
    reply = await ctx.run_typed("model", model, transcript=transcript)
    ctx.set("transcript", [*transcript, {"role": "assistant", "content": reply}])
    return reply


class Restate(Contender):
    name = RESTATE

    def __init__(self, http: aiohttp.ClientSession, ingress: str) -> None:
        self._http, self._ingress = http, ingress

    async def _converse(self, talk: Conversation, run_id: str) -> list[float]:
        _live[run_id] = talk, []
        await self._call(run_id, "converse", talk.prompt)
        return _live.pop(run_id)[1]

    def customer(self) -> Customer:
        """Return the other side of a new conversation. A message's id is its idempotency key."""
        key = new_id()
        return Customer(lambda message, message_id: self._call(key, "say", message, {"idempotency-key": message_id}))

    async def _call(self, key: str, handler: str, argument: Any, headers: dict[str, str] | None = None) -> Any:
        async with self._http.post(f"{self._ingress}/Chat/{key}/{handler}", json=argument, headers=headers) as reply:
            check(reply.ok, f"Restate answers a call, and not with {reply.status}")
            return await reply.json(content_type=None)


@contextlib.asynccontextmanager
async def _handlers() -> AsyncIterator[str]:
    """Serve the handlers, and yield their URL."""
    config, stopping = Config(), asyncio.Event()
    config.bind, config.errorlog = [f"{HOST}:{free_ports(1)[0]}"], logging.getLogger("hypercorn")
    # As in the Restate SDK's own example and test harness.
    config.h2_max_concurrent_streams = config.keep_alive_max_requests = config.keep_alive_timeout = 2**31 - 1
    serving = asyncio.create_task(serve(restate.app([_chat]), config, shutdown_trigger=stopping.wait))
    try:
        yield f"http://{config.bind[0]}"
    finally:
        stopping.set()
        await asyncio.wait([serving], timeout=5)


async def _register(http: aiohttp.ClientSession, server: Server, url: str) -> None:
    async def registered() -> bool:
        server.process.check_alive()
        with contextlib.suppress(aiohttp.ClientError):
            async with http.post(f"{server.admin}/deployments", json={"uri": url}) as reply:
                if reply.ok:
                    async with http.post(f"{server.ingress}/Chat/{new_id()}/say", json="Hello") as answer:
                        return answer.ok
        return False

    await until(registered, "Restate starts and calls the handlers", every=0.2)


@contextlib.asynccontextmanager
async def open_restate(stack: Stack) -> AsyncIterator[list[Contender]]:
    async with _handlers() as url, restate_server(stack) as server, aiohttp.ClientSession() as http:
        await _register(http, server, url)
        yield [Restate(http, server.ingress)]
