"""Middleware that bounds the memory of all the request bodies that a server has in hand, and the wait for each."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A body counts until its request is answered, and is copied a few times meanwhile.
BODIES_BYTES_MAX = 96 * 1024 * 1024
UNFINISHED_BODIES_MAX = 2000
# Larger bodies leave a part of the total free, so that ordinary requests always have room.
_SMALL_BYTES = 64 * 1024
_LARGE_SHARE = 0.75
# An upload that is younger than this gives way only to small ones, or a burst would let none finish.
_SLOW_SECONDS = 2
# About what a parsed value takes, beyond its text. A body of empty lists grows twenty times.
_VALUE_BYTES = 32

Refusal = Callable[[int, str, str], Exception]  # From a status, a code and a message.


def _plain_refusal(status: int, code: str, message: str) -> Exception:
    return HTTPException(status, message, {"Retry-After": "1"} if status == 503 else None)


@dataclass(slots=True, eq=False)
class _Upload:
    began: float = 0
    size: int = 0  # As it counts towards the total.
    chunks: list[bytes] = field(default_factory=list)
    deadline: asyncio.Timeout | None = None
    is_dropped: bool = False


class Uploads:
    """ASGI middleware that bounds the memory of request bodies that are still arriving.

    When there is no room, the slow uploads that have kept the most memory for longest are refused first.
    """

    def __init__(self, app: ASGIApp, seconds: float | None, refusal: Refusal = _plain_refusal) -> None:
        self._app = app
        self._seconds = seconds
        self._refusal = refusal
        self._total = 0
        self._unfinished: dict[_Upload, None] = {}  # Oldest first.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        upload = _Upload()

        async def receive_whole() -> Message:
            return await (receive() if upload.deadline else self._read(upload, receive))

        try:
            await self._app(scope, receive_whole, send)
        finally:
            self._total -= upload.size

    async def _read(self, upload: _Upload, receive: Receive) -> Message:
        """Return the whole body as one message. Its chunks stay here until then, so that a refusal frees them."""
        upload.began = asyncio.get_running_loop().time()
        if len(self._unfinished) >= UNFINISHED_BODIES_MAX:
            self._drop(next(iter(self._unfinished)))
        self._unfinished[upload] = None
        try:
            async with asyncio.timeout(self._seconds) as upload.deadline:
                while (message := await receive())["type"] == "http.request" and not upload.is_dropped:
                    self._add(upload, message.get("body", b""))
                    if not message.get("more_body") and not upload.is_dropped:
                        return {"type": "http.request", "body": b"".join(upload.chunks)}
                    if upload.is_dropped:
                        break
        except TimeoutError:
            if not upload.is_dropped:
                advice = f"The body took over {self._seconds:g} s. Send it again."
                raise self._refusal(408, "body_too_slow", advice) from None
        finally:
            self._unfinished.pop(upload, None)
            upload.chunks.clear()
        if upload.is_dropped:
            raise self._refusal(503, "overloaded", "This copy has no room for the body. Wait and retry, or start more.")
        return message

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        size = len(chunk) + _VALUE_BYTES * sum(map(chunk.count, b",[{"))
        upload.chunks.append(chunk)
        upload.size += size
        self._total += size
        limit = BODIES_BYTES_MAX * (1 if upload.size <= _SMALL_BYTES else _LARGE_SHARE)
        while size and self._total - upload.size > _room_for_others(upload, limit) and not upload.is_dropped:
            self._drop(self._first_to_go(upload))

    def _first_to_go(self, growing: _Upload) -> _Upload:
        now = asyncio.get_running_loop().time()
        if slow := [each for each in self._unfinished if each.size and now - each.began > _SLOW_SECONDS]:
            return max(slow, key=lambda each: each.size * (now - each.began))
        return next((each for each in reversed(self._unfinished) if each.size > _SMALL_BYTES), growing)

    def _drop(self, upload: _Upload) -> None:
        del self._unfinished[upload]
        self._total -= upload.size
        upload.size, upload.is_dropped = 0, True
        upload.chunks.clear()
        if upload.deadline:
            with contextlib.suppress(RuntimeError):  # It is already timing out.
                upload.deadline.reschedule(0)


def _room_for_others(upload: _Upload, limit: float) -> float:
    """Return what the other bodies may take. One body counts for half at most, so any that is allowed can be sent."""
    return limit - min(upload.size, limit / 2)
