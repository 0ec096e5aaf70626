"""The objects that the routes of one gateway process share. No other process needs them."""

from typing import Annotated

from fastapi import Depends, Request
from limits import RateLimitItemPerSecond
from limits.storage import MemoryStorage
from limits.strategies import FixedWindowRateLimiter

from safepoint.gateway.identity import Callers
from safepoint.gateway.problems import Refused
from safepoint.gateway.remote.openings import Openings
from safepoint.gateway.remote.ticket import Ack, Ticket
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.streams import Streams
from safepoint.pipeline.runtime.tokens import Tokens
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.owners import Owners


class Gateway:
    def __init__(self, connection: Connection, settings: GatewaySettings, lease_seconds: float) -> None:
        self.connection = connection
        self.settings = settings
        self.lease_seconds = lease_seconds
        self.callers = Callers(settings, connection)
        self.tickets = Tokens(Ticket, "gateway.lease", settings.secrets)
        self.acks = Tokens(Ack, "gateway.ack", settings.secrets)
        self.openings = Openings(connection)
        self.owners = Owners(connection, handlers={}, tools={})
        self.streams = Streams(settings.streams_at_once)
        self._rate = RateLimitItemPerSecond(settings.requests_per_second)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    def admit(self, *caller: str) -> None:
        """Count a request against its caller's rate. Call it after authentication, so no stranger spends the rate."""
        if not self._limiter.hit(self._rate, *caller):
            raise Refused(429, "rate_limited", f"Over {self._rate.amount:,} requests a second. Wait, and retry.")


async def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


Serving = Annotated[Gateway, Depends(gateway_of)]
