"""The API's callers, and the tokens that identify them."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from pydantic import BaseModel

from safepoint.adapters.frozen import live_log
from safepoint.core.access.events import AGENT_ROLE, Credential
from safepoint.core.names import check_name
from safepoint.gateway.problems import Refused
from safepoint.gateway.settings import GatewaySettings
from safepoint.pipeline.runtime.access_list import AccessList
from safepoint.pipeline.runtime.tokens import Tokens, expiry
from safepoint.sdk.connection import Connection

_ISSUE_ANOTHER = "Issue another with `safepoint tokens issue --role agent`."


class Caller(BaseModel, frozen=True):
    name: str
    tenant: str
    expires: float  # Seconds since 1970.
    issued: float = 0
    recorded: bool = False

    @property
    def credential(self) -> Credential:
        return Credential.of_token(
            self.tenant, self.name, AGENT_ROLE, self.issued, self.expires, has_record=self.recorded
        )

    @classmethod
    def lasting(cls, hours: float, name: str, tenant: str) -> Self:
        name, tenant = check_name(name, "name"), check_name(tenant, "tenant")
        return cls(name=name, tenant=tenant, expires=expiry(hours), issued=time.time())


def issue_token(settings: GatewaySettings, name: str, tenant: str, hours: float) -> str:
    return token_of(settings, Caller.lasting(hours, name, tenant))


def token_of(settings: GatewaySettings, caller: Caller) -> str:
    return _tokens(settings).issue(caller)


def _tokens(settings: GatewaySettings) -> Tokens[Caller]:
    return Tokens(Caller, "gateway.token", settings.secrets)


class Callers:
    def __init__(self, settings: GatewaySettings, connection: Connection) -> None:
        self._tokens = _tokens(settings)
        self._access: AccessList | None = None
        if settings.secrets:
            backend, background = connection.backend, connection.background
            self._access = AccessList(live_log(backend), background, backend.timeout_seconds, with_sessions=False)

    async def identify(self, token: str | None) -> Caller:
        self._require_access()
        if token is None or (caller := self._tokens.read(token)) is None:
            raise _unauthorized("Send `Authorization: Bearer` with a token of `safepoint tokens issue --role agent`.")
        await self.check(caller)
        return caller

    async def check(self, caller: Caller) -> None:
        """Refuse a caller whose token has expired or been revoked."""
        if time.time() >= caller.expires:
            raise _unauthorized(f"The token has expired. {_ISSUE_ANOTHER}")
        access, credential = self._require_access(), caller.credential
        if await access.allows(credential):
            return
        if access.ledger.is_revoked(credential):
            raise _unauthorized(f"The token has been revoked. {_ISSUE_ANOTHER}")
        raise _unauthorized(
            "The topic `access` has no record of the token, so it was made again or has dropped records. "
            f"{_ISSUE_ANOTHER} Keep that topic for 400 days."
        )

    def watch(self, caller: Caller, end: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Call `end` if the caller's token is revoked within the block."""
        return self._require_access().watch(caller.credential, end)

    def _require_access(self) -> AccessList:
        if self._access is None:
            raise _unauthorized("This gateway takes no tokens. Start it with SAFEPOINT_GATEWAY_SECRET.")
        return self._access


def _unauthorized(message: str) -> Refused:
    return Refused(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
