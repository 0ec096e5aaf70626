"""Middleware that bounds each request's body, counts the request, and turns any exception into an error response."""

import asyncio
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from safepoint import metrics
from safepoint.common.trace_context import called_from
from safepoint.gateway.problems import Refused, problem_response
from safepoint.gateway.settings import GatewaySettings


class Guard:
    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app = app
        self._settings = settings
        self._in_flight = 0
        self._prefix = urlsplit(settings.url).path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, headers = time.perf_counter(), Headers(scope=scope)
        # Routed before it is decoded, so that an id may hold a slash.
        scope["path"] = _without_prefix(scope["raw_path"].decode("latin-1"), self._prefix)

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = _route_of(scope)
                metrics.GATEWAY_REQUESTS.labels(route, str(message["status"])).inc()
                metrics.GATEWAY_SECONDS.labels(route).observe(time.perf_counter() - began)
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        self._in_flight += 1
        try:
            if self._in_flight > self._settings.requests_at_once:
                raise Refused(503, "overloaded", "This copy of the gateway is full. Wait and retry, or start more.")
            self._check_size(int(headers.get("content-length", 0)))
            with called_from(headers.get("traceparent")):
                await self._app(scope, self._bounded(receive), send_counted)
        except ClientDisconnect:
            pass
        except Exception as error:
            # Not left to the server, whose traceback could quote the customer.
            await problem_response(error)(scope, receive, send_counted)
        finally:
            self._in_flight -= 1

    def _bounded(self, receive: Receive) -> Receive:
        seconds = self._settings.body_seconds
        deadline: float | None = asyncio.get_running_loop().time() + seconds
        size = 0

        async def receive_bounded() -> Message:
            nonlocal deadline, size
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise Refused(408, "body_too_slow", f"The body took over {seconds:g} s. Send it again.") from None
            size += len(message.get("body", b""))
            self._check_size(size)
            if not message.get("more_body"):
                deadline = None  # From here on, a stream reads only to learn that its client has gone.
            return message

        return receive_bounded

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.body_bytes_max):
            raise Refused(413, "body_too_large", f"The body is over the limit of {limit:,} bytes. Send less at once.")


def _without_prefix(path: str, prefix: str) -> str:
    """Take the public address's prefix off a path. A proxy that does so itself decodes the ids in the path too."""
    return path.removeprefix(prefix) if path.startswith((f"{prefix}/v1/", f"{prefix}/openapi.json")) else path


def _route_of(scope: Scope) -> str:
    """Return the metrics label for a request. It is a declared route or "other", so no request can add a series."""
    route = scope.get("route")
    return f"{scope['method']} {route.path_format}" if route and scope["method"] in route.methods else "other"
