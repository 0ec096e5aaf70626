"""Copies of the gateway's real ASGI application, behind a load balancer that sends each request to any copy."""

import asyncio
import json

from safepoint import Unavailable
from safepoint.adapters.memory.link import Server
from tests.gateway.copies import Copy, token

# The rate limit counts in real time, which would let the machine's speed change a schedule.
_REQUESTS_PER_SECOND = 10**9
_HEADERS = [(b"authorization", f"Bearer {token(hours=240)}".encode()), (b"content-type", b"application/json")]

# By the copy's name. Building an application takes longer than a schedule, so a restarted copy reuses the routes.
_applications = {}


class Gateways(Server):
    name = "The load balancer"

    def __init__(self, schedule, ledger):
        self._schedule, self._ledger = schedule, ledger
        self._copies = {}

    async def serve(self, sp, process):
        """Run one copy until its process is killed."""
        copy = Copy(sp, _applications.get(process.name), requests_per_second=_REQUESTS_PER_SECOND)
        _applications[process.name] = copy.app
        self._copies[process.name] = process, copy.app
        await asyncio.Event().wait()

    async def post(self, caller, path, body, timeout_seconds):
        """Send one try of a request from the process `caller`, and return the status and the body of its response.

        Raise `Unavailable` if no response comes. The copy carries on with a request whose caller has given up.
        """
        action, sent = f"post {path.partition('/runs/')[2]} {body.get('seq', '')}", json.dumps(body).encode()
        serving = await caller.call(self, action, lambda: self._dispatch(path, sent))
        await asyncio.wait([serving], timeout=timeout_seconds)
        if not serving.done() or serving.cancelled():
            raise Unavailable("The gateway did not answer.")
        return await caller.call(self, f"response {serving.result()[0]}", serving.result)

    def _dispatch(self, path, body):
        alive = [(process, app) for process, app in self._copies.values() if not process.dead]
        if not alive:
            raise Unavailable("No copy of the gateway is up.")
        process, app = self._schedule.random.choice(alive)
        return process.spawn(self._respond(app, path, body))

    async def _respond(self, app, path, body):
        messages = []

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            messages.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "raw_path": path.encode(), "query_string": b""}
        await app(scope | {"headers": _HEADERS}, receive, send)
        status, response = messages[0]["status"], json.loads(messages[1]["body"])
        self._ledger.require(status in (200, 409, 503), "no surprise", path, response)
        return status, response
