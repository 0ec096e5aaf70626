"""The API's callers, and the tokens that identify them."""

import time

from pydantic import BaseModel

from safepoint.core.names import check_name
from safepoint.gateway.problems import Refused
from safepoint.gateway.settings import GatewaySettings
from safepoint.pipeline.runtime.tokens import Tokens, expiry


class Caller(BaseModel, frozen=True):
    name: str
    tenant: str
    expires: float  # Seconds since 1970.


class Callers:
    def __init__(self, settings: GatewaySettings) -> None:
        self._tokens = Tokens(Caller, "gateway.token", settings.secrets)
        self._off = not settings.secrets

    def token_for(self, name: str, tenant: str, hours: float) -> str:
        caller = Caller(name=check_name(name, "name"), tenant=check_name(tenant, "tenant"), expires=expiry(hours))
        return self._tokens.issue(caller)

    def identify(self, token: str | None) -> Caller:
        if self._off:
            raise _unauthorized("This gateway takes no tokens. Start it with SAFEPOINT_GATEWAY_SECRET.")
        if token is None or (caller := self._tokens.read(token)) is None:
            raise _unauthorized("Send `Authorization: Bearer` with a token of `safepoint tokens issue --role agent`.")
        if time.time() >= caller.expires:
            raise _unauthorized("The token has expired. Issue another with `safepoint tokens issue --role agent`.")
        return caller


def _unauthorized(message: str) -> Refused:
    return Refused(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
