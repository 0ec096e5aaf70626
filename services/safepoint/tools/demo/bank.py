"""A stand-in provider in its own process. It honours idempotency keys, and keeps a ledger of every call.

`async with running_bank() as bank` starts one. Other processes reach it with `async with Bank(bank.url)`.
"""

import contextlib
import sys
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import quote, unquote

import httpx2
import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from safepoint.core.errors import EffectRejected, Unavailable
from safepoint.tools.demo.loopback import Request, serving
from safepoint.tools.demo.processes import announce, running, start_python

_TIMEOUT_SECONDS = 30


class Order(BaseModel):
    operation: str
    arguments: Any = None
    key: str | None = None
    reply: Any = None


class Call(Order):
    """A line of the ledger. A call whose key was seen before is not `applied`."""

    applied: bool
    result: Any


_CALLS = TypeAdapter(list[Call])


class Ledger:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._applied: dict[str, Call] = {}

    def answer(self, request: Request) -> tuple[HTTPStatus, bytes]:
        if (request.method, request.path) == ("POST", "/calls"):
            try:
                return self._take(Order.model_validate_json(request.body))
            except ValidationError:
                return HTTPStatus.BAD_REQUEST, b"null"
        if request.path == "/calls":
            return HTTPStatus.OK, _CALLS.dump_json(self.calls)
        first = self._applied.get(unquote(request.path.removeprefix("/results?key=")))
        return HTTPStatus.OK, orjson.dumps(first and first.result)

    def _take(self, order: Order) -> tuple[HTTPStatus, bytes]:
        first = None if order.key is None else self._applied.get(order.key)
        result = {"reference": f"BK-{len(self.calls) + 1:05}"} if order.reply is None else order.reply
        call = Call(**dict(order), applied=first is None, result=first.result if first else result)
        self.calls.append(call)
        if first and (first.operation, first.arguments) != (call.operation, call.arguments):
            return HTTPStatus.UNPROCESSABLE_ENTITY, b"null"
        if order.key is not None:
            self._applied.setdefault(order.key, call)
        return HTTPStatus.OK, orjson.dumps(call.result)


class Bank:
    """The bank's client. `call` fits `run.effect`, and `look_up` fits its `in_doubt=`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._http = httpx2.AsyncClient(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.aclose()

    async def call(
        self, operation: str, arguments: Any = None, reply: Any = None, *, idempotency_key: str | None
    ) -> Any:
        """Return `reply`, or else `{"reference": ...}`. A repeated key gets the first call's result again.

        With a key of None the call is always applied, as at a provider that has no keys.
        """
        order = Order(operation=operation, arguments=arguments, key=idempotency_key, reply=reply)
        return orjson.loads(await self._request("POST", "/calls", order.model_dump_json()))

    async def look_up(self, idempotency_key: str) -> Any:
        """Return the result of the call with this key, or None if there was no such call."""
        return orjson.loads(await self._request("GET", f"/results?key={quote(idempotency_key, safe='')}"))

    async def ledger(self) -> list[Call]:
        """Return every call, in the order of arrival."""
        return _CALLS.validate_json(await self._request("GET", "/calls"))

    async def _request(self, method: str, path: str, body: str | None = None) -> bytes:
        try:
            response = await self._http.request(method, path, content=body)
            if response.status_code == HTTPStatus.UNPROCESSABLE_ENTITY:
                raise EffectRejected("This idempotency key was used before, for another call.")
            return response.raise_for_status().content
        except httpx2.HTTPError as error:
            raise Unavailable(f"The stand-in bank at {self.url} did not answer ({type(error).__name__}).") from None


@contextlib.asynccontextmanager
async def running_bank() -> AsyncIterator[Bank]:
    child = await start_python("stand-in bank", "-m", "safepoint.tools.demo.bank")
    async with running(child), Bank((await child.expect("ready"))["url"]) as bank:
        yield bank


if __name__ == "__main__":
    with serving(Ledger().answer, "application/json") as url:
        announce("ready", url=url)
        sys.stdin.read()  # Ends when the parent does, however that goes.
