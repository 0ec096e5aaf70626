"""A client's settings, agents and connections. A host reaches them through `setup_of`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.engine.schema import Schema
from safepoint.core.errors import ConfigError
from safepoint.core.names import RunRef
from safepoint.core.policy.model import Policy
from safepoint.core.ports import Backend
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.loaders import Loaders
from safepoint.sdk.run.run import Run
from safepoint.sdk.unanswered import UnansweredCalls
from safepoint.settings import Settings


def _load_server_backend() -> Callable[[Settings], Backend]:
    """Import the drivers when a client is made: importing safepoint needs none, and connecting must not block."""
    from safepoint.adapters.servers import server_backend

    return server_backend


AgentFunction = Callable[[Run[Any], Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Agent:
    name: str
    fn: AgentFunction
    schema: Schema[Any]
    attempts: int


@dataclass(slots=True, eq=False)
class Setup:
    settings: Settings
    policy: Policy
    agents: dict[str, Agent] = field(default_factory=dict)
    loaders: Loaders = field(default_factory=dict)
    backend_for: Callable[[Settings], Backend] = field(default_factory=_load_server_backend)
    connections: dict[asyncio.AbstractEventLoop, Connection] = field(default_factory=dict)  # Oldest first.
    unanswered: UnansweredCalls = field(default_factory=UnansweredCalls)  # It outlasts each connection.

    @property
    def live(self) -> Connection | None:
        """The oldest connection, on whichever event loop it is."""
        return next(iter(self.connections.copy().values()), None)

    def connect(self) -> Connection:
        """Make a connection on the running loop. It replaces any that the loop has, which is the caller's to close."""
        backend = self.backend_for(self.settings)
        connection = Connection(backend, self.policy, self.loaders, self.settings.phone_region, self.unanswered)
        self.connections[connection.loop] = connection
        return connection

    def connected(self) -> Connection:
        if (connection := self.live) is None:
            raise ConfigError("This Safepoint is not connected. Use it inside `async with sp:`.")
        return connection

    def connected_here(self) -> Connection:
        """Return the running event loop's own connection."""
        if (connection := self.connections.get(asyncio.get_running_loop())) is None:
            self.connected()
            raise ConfigError(
                "This Safepoint is connected only on another event loop. Use `async with sp:` on this one too."
            )
        return connection

    def ref(self, run_id: str) -> RunRef:
        return RunRef(self.settings.tenant, run_id)
