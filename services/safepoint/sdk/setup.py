"""What a client was given, and its connection. Whatever hosts a client reaches these by `setup_of`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from safepoint.adapters.servers import server_backend
from safepoint.core.errors import ConfigError
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend
from safepoint.core.rules.policy import Policy
from safepoint.sdk.agents import Agent
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.loaders import Loaders
from safepoint.sdk.unanswered import UnansweredCalls
from safepoint.settings import Settings


@dataclass(slots=True, eq=False)
class Setup:
    settings: Settings
    policy: Policy
    agents: dict[str, Agent] = field(default_factory=dict)
    loaders: Loaders = field(default_factory=dict)
    backend_for: Callable[[Settings], Backend] = server_backend
    live: Connection | None = None
    unanswered: UnansweredCalls = field(default_factory=UnansweredCalls)  # It outlasts each connection.

    def connect(self) -> Connection:
        """A new connection on the running loop. It replaces the live one, which is the caller's to close."""
        self.live = Connection(
            self.backend_for(self.settings), self.policy, self.loaders, self.settings.phone_region, self.unanswered
        )
        return self.live

    def connected(self) -> Connection:
        if self.live is None:
            raise ConfigError("This Safepoint is not connected. Use it inside `async with sp:`.")
        return self.live

    def connected_here(self) -> Connection:
        """Return the connection for a call on the running event loop, which must be the connection's own."""
        connection = self.connected()
        if connection.loop is not asyncio.get_running_loop():
            raise ConfigError(
                "This Safepoint is connected on another event loop, and its connections work only there. Make one "
                "Safepoint for each thread's loop, or pass the call over with `asyncio.run_coroutine_threadsafe`."
            )
        return connection

    def ref(self, run_id: str) -> RunRef:
        return RunRef(self.settings.tenant, run_id)
