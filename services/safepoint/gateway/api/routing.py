"""What every route of the API does first: the token, the rate, and only then the body."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.convertors import Convertor, register_url_convertor

from safepoint.core.errors import InvalidArgument
from safepoint.core.limits import NAME_BYTES_MAX
from safepoint.gateway.bodies import parse_json
from safepoint.gateway.problems import Refused, problems
from safepoint.gateway.serving import gateway_of

_BEARER = HTTPBearer(auto_error=False, description="From `safepoint tokens issue NAME --role agent`.")


class _Name(Convertor[str]):
    """Paths are routed as they were sent, so that an id may hold a slash."""

    regex = "[^/]+"

    def convert(self, value: str) -> str:
        try:
            return unquote(value, errors="strict")
        except UnicodeError:
            raise InvalidArgument("An id in the path is not percent-encoded UTF-8.") from None

    def to_string(self, value: str) -> str:
        return quote(value, safe="")


register_url_convertor("name", _Name())


class _JsonRequest(Request):
    async def json(self) -> Any:
        return parse_json(await self.body())


class _AgentRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def admit_and_handle(request: Request) -> Response:
            gateway, bearer = await gateway_of(request), await _BEARER(request)
            caller = request.state.caller = await gateway.callers.identify(bearer.credentials if bearer else None)
            gateway.admit("agent", caller.tenant, caller.name)
            request = _JsonRequest(request.scope, request.receive)
            media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            if await request.body() and media_type != "application/json":
                raise Refused(415, "unsupported_media_type", "Send the body with `Content-Type: application/json`.")
            await gateway.callers.check(caller)  # Again, as the body may have been slow to arrive.
            return await handle(request)

        return admit_and_handle


def agent_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/v1", tags=[tag], route_class=_AgentRoute, responses=problems(409, 415))


async def _tenant(request: Request, _: Annotated[object, Depends(_BEARER)]) -> str:
    tenant: str = request.state.caller.tenant
    return tenant


Tenant = Annotated[str, Depends(_tenant)]
Id = Annotated[str, Path(min_length=1, max_length=NAME_BYTES_MAX, description="Percent-encoded.")]
