"""A client's settings, agents and connections. A host reaches them through `setup_of`."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from safepoint.core.engine.schema import Schema
from safepoint.core.errors import ConfigError, InvalidArgument
from safepoint.core.names import RunRef
from safepoint.core.policy.model import Policy
from safepoint.core.ports import Backend
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.handler import Registration
from safepoint.sdk.conversation.hosting import Hosting
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.conversation.tool import Tool
from safepoint.sdk.customers.loaders import Loaders
from safepoint.sdk.due_runs import DueRuns
from safepoint.sdk.run.run import Run
from safepoint.sdk.unanswered import UnansweredCalls
from safepoint.settings import Settings


def _load_server_backend() -> Callable[[Settings], Backend]:
    """Import the drivers when a client is made: importing safepoint needs none, and connecting must not block."""
    from safepoint.adapters.servers import server_backend

    return server_backend


AgentFunction = Callable[[Run[Any], Any], Awaitable[Any]]

# Set while `safepoint replay` runs a turn. Every client then uses these owners and their connection, not its own.
replay_owners: ContextVar[Owners | None] = ContextVar("safepoint_replay_owners", default=None)
# Set by that command, so that a thread which lacks the variable above can connect no client at all.
process_is_replaying = threading.Event()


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
    handlers: dict[str, Registration] = field(default_factory=dict)
    tools: dict[str, Tool] = field(default_factory=dict)
    # How many conversations' runs the process may own and still take up unattended work. With 0 it takes up none.
    hosts: int = 0
    loaders: Loaders = field(default_factory=Loaders)
    backend_for: Callable[[Settings], Backend] = field(default_factory=_load_server_backend)
    connections: dict[asyncio.AbstractEventLoop, Connection] = field(default_factory=dict)  # Oldest first.
    owners: dict[asyncio.AbstractEventLoop, Owners] = field(default_factory=dict)  # Of each connection.
    hosting: dict[asyncio.AbstractEventLoop, Hosting] = field(default_factory=dict, init=False)  # Likewise.
    unanswered: UnansweredCalls = field(default_factory=UnansweredCalls)  # It outlasts each connection.
    # An item for each replay that is running this client's handlers, if the client was unconnected at its start.
    replays: list[None] = field(default_factory=list)

    @property
    def live(self) -> Connection | None:
        """The oldest connection, on whichever event loop it is."""
        if replayed := replay_owners.get():
            return replayed.connection
        return next(iter(self.connections.copy().values()), None)

    def connect(self) -> Connection:
        """Make a connection on the running loop. It replaces any that the loop has, which is the caller's to close."""
        if self.replays or process_is_replaying.is_set():
            raise ConfigError(
                "A replay is running, so this Safepoint may not connect. "
                "In a handler, start a thread with `asyncio.to_thread`, which keeps it inside the replay."
            )
        backend = self.backend_for(self.settings)
        connection = Connection(backend, self.policy, self.loaders, self.settings.phone_region, self.unanswered)
        self.connections[connection.loop] = connection
        self.owners[connection.loop] = owners = Owners(connection, self.handlers, self.tools)
        self.hosting[connection.loop] = Hosting(owners, DueRuns(connection))
        self.start_hosting()
        return connection

    async def disconnect(self) -> int:
        """Close the running loop's connection, if it has one. Return how many ephemeral checkpoints it shed."""
        loop = asyncio.get_running_loop()
        if (connection := self.connections.get(loop)) is None:
            return 0
        try:
            self.hosting[loop].stop()
            self.owners[loop].close()
            await connection.background.finish_protected()  # A turn that is ending may still use the client.
        finally:
            if self.connections.get(loop) is connection:
                del self.connections[loop], self.owners[loop], self.hosting[loop]
            await connection.close()
        return connection.ephemeral.shed

    def check_new_name(self, name: str, attempts: int) -> None:
        """Check the name and the `attempts` of an agent or a conversation."""
        if name in self.agents or name in self.handlers:
            raise InvalidArgument(f"There is already an agent or a conversation named {name!r}.")
        if type(attempts) is not int or attempts < 1:
            raise InvalidArgument("`attempts` must be a whole number, from 1.")

    def add_handler(self, handler: Registration) -> Registration:
        self.handlers[handler.name] = handler
        self.start_hosting()
        return handler

    def start_hosting(self) -> None:
        """Have each connection take up unattended work, if this client is a host and has handlers."""
        for loop, hosting in self.hosting.copy().items() if self.hosts and self.handlers else ():
            loop.call_soon_threadsafe(self._start_host, hosting, context=hosting.owners.context)

    def _start_host(self, hosting: Hosting) -> None:
        if self.hosts:  # Or a worker has begun meanwhile, and sets its own limit.
            hosting.start(self.hosts)

    def owners_here(self) -> Owners:
        return replay_owners.get() or self.owners[self.connected_here().loop]

    def connected(self) -> Connection:
        if (connection := self.live) is None:
            raise ConfigError("This Safepoint is not connected. Use it inside `async with sp:`.")
        return connection

    def connected_here(self) -> Connection:
        """Return the running event loop's own connection."""
        if replayed := replay_owners.get():
            return replayed.connection
        if (connection := self.connections.get(asyncio.get_running_loop())) is None:
            self.connected()
            raise ConfigError(
                "This Safepoint is connected only on another event loop. Use `async with sp:` on this one too."
            )
        return connection

    def ref(self, run_id: str) -> RunRef:
        return RunRef(self.settings.tenant, run_id)
