"""The client. A process needs only one."""

import asyncio
import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from pydantic import BaseModel

from safepoint.common.new_records import new_run_id
from safepoint.common.policy_file import load_policy
from safepoint.core.engine.opening import Create, Resume
from safepoint.core.engine.schema import Migration, schema_for
from safepoint.core.errors import InvalidArgument, NotFound
from safepoint.core.names import check_labels, check_name
from safepoint.core.policy.contracts import Contract
from safepoint.core.policy.model import Policy
from safepoint.core.state.values import through_json
from safepoint.core.times import Duration, seconds
from safepoint.sdk.calls.control import Control
from safepoint.sdk.calls.reviews import Reviews
from safepoint.sdk.calls.starting import start_run
from safepoint.sdk.conversation.calls import Conversations
from safepoint.sdk.customers.calls import Contacts, Profiles
from safepoint.sdk.removal.calls import Erasing
from safepoint.sdk.run.open_run import OpenRun
from safepoint.sdk.run.run import Run
from safepoint.sdk.setup import Agent, AgentFunction, Setup, replay_owners
from safepoint.sdk.unanswered import UnansweredCalls
from safepoint.settings import load_settings

Model = TypeVar("Model", bound=BaseModel)
Function = TypeVar("Function", bound=AgentFunction)

_HOSTED_RUNS_MAX = 1000


class Safepoint(Conversations, Control, Erasing):
    """Use it inside `async with`, on each event loop. Each argument left out comes from its SAFEPOINT_* variable.

    While connected, it takes up its conversations' unattended work. `host=False` leaves that to `safepoint worker`.
    """

    def __init__(
        self,
        *,
        kafka: str | None = None,
        redis_url: str | None = None,
        postgres_url: str | None = None,
        namespace: str | None = None,
        lease_seconds: float | None = None,
        timeout_seconds: float | None = None,
        config: str | Path | None = None,
        policy: Policy | None = None,
        contracts: Mapping[str, Contract] | None = None,
        tenant: str | None = None,
        host: bool = True,
        **settings: Any,
    ) -> None:
        loaded = load_settings(
            kafka=kafka,
            redis_url=redis_url,
            postgres_url=postgres_url,
            namespace=namespace,
            lease_seconds=lease_seconds,
            timeout_seconds=timeout_seconds,
            config=config,
            tenant=None if tenant is None else check_name(tenant, "tenant"),
            **settings,
        )
        check_name(loaded.tenant, "tenant")
        policy = load_policy(loaded.config) if policy is None else policy
        if not isinstance(host, bool):
            raise InvalidArgument(
                "`host` must be True or False. The servers are `kafka`, `redis_url` and `postgres_url`."
            )
        policy = policy.with_contracts(contracts) if contracts else policy
        self._begin(Setup(loaded, policy, hosts=_HOSTED_RUNS_MAX if host else 0))

    def _begin(self, setup: Setup) -> None:
        self._setup, tenant = setup, setup.settings.tenant
        super().__init__(setup.connected_here, tenant)
        self.profiles = Profiles(setup.connected_here, tenant, setup.loaders)
        self.contacts = Contacts(setup.connected_here, tenant)
        self.reviews = Reviews(setup.connected_here, tenant)
        self._blocks = Counter[asyncio.AbstractEventLoop]()  # How many `async with` each event loop is inside.
        self._shed_before = 0

    async def __aenter__(self) -> Self:
        if replay_owners.get():
            return self
        loop = asyncio.get_running_loop()
        is_connected = loop in self._setup.connections and not self._setup.owners[loop].is_closing
        connection = self._setup.connections[loop] if is_connected else self._setup.connect()
        self._blocks[connection.loop] += 1
        if self._blocks[connection.loop] == 1:
            try:
                await connection.reach()
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if replay_owners.get():
            return
        loop = asyncio.get_running_loop()
        self._blocks[loop] -= 1
        if self._blocks[loop] == 0:
            del self._blocks[loop]
            shed = await self._setup.disconnect()
            self._shed_before += shed

    @property
    def shed_events(self) -> int:
        """How many ephemeral checkpoints were dropped because Kafka could not take them."""
        return self._shed_before + sum(each.ephemeral.shed for each in self._setup.connections.copy().values())

    @overload
    def run(
        self,
        id: str | None = ...,
        *,
        customer: str | None = ...,
        labels: Mapping[str, str] | None = ...,
        state: type[Model] | Model,
        tenant: str | None = ...,
        wait: Duration = ...,
        new: bool = ...,
        version: int = ...,
        migrate: Migration | None = ...,
    ) -> AbstractAsyncContextManager[Run[Model]]: ...

    @overload
    def run(
        self,
        id: str | None = ...,
        *,
        customer: str | None = ...,
        labels: Mapping[str, str] | None = ...,
        state: type[dict[Any, Any]] | dict[str, Any] = ...,
        tenant: str | None = ...,
        wait: Duration = ...,
        new: bool = ...,
        version: int = ...,
        migrate: Migration | None = ...,
    ) -> AbstractAsyncContextManager[Run[dict[str, Any]]]: ...

    def run(
        self,
        id: str | None = None,
        *,
        customer: str | None = None,
        labels: Mapping[str, str] | None = None,
        state: Any = dict,
        tenant: str | None = None,
        wait: Duration = 5,
        new: bool = False,
        version: int = 1,
        migrate: Migration | None = None,
    ) -> AbstractAsyncContextManager[Run[Any]]:
        """Create or resume a run, for `async with`. Leaving the block saves the state and lets go of the run.

        `wait` is how long to wait for another owner. A stored state of an older `version` goes through
        `migrate(state, its_version)`. `labels` add to the run's, and go in headers and spans, so keep customer content
        out of them.
        """
        connection, schema = self._connected(), schema_for(state, version, migrate)
        mode = Create(id_is_generated=id is None) if new or id is None else Resume()
        ref, wait_seconds = self._ref(new_run_id() if id is None else id, tenant), seconds(wait, "wait")
        customer = None if customer is None else check_name(customer, "customer")
        checked = check_labels(labels)
        return _owned(
            lambda: OpenRun.open(
                connection, ref, schema, mode, customer=customer, labels=checked, wait_seconds=wait_seconds
            )
        )

    def agent(
        self, name: str, *, state: Any = dict, version: int = 1, migrate: Migration | None = None, attempts: int = 5
    ) -> Callable[[Function], Function]:
        """Register `async def fn(run, input)` for `safepoint worker`. What it returns finishes the run.

        It is called from the top after every crash and every wait. After `attempts` crashes in a row with no step
        or effect completed, the run fails.
        """
        schema = schema_for(state, version, migrate)
        self._setup.check_new_name(check_name(name, "agent's name"), attempts)

        def register(fn: Function) -> Function:
            if not _is_agent_function(fn):
                raise InvalidArgument(f"The agent {name!r} must be defined as `async def fn(run, input)`.")
            self._setup.agents[name] = Agent(name, fn, schema, attempts)
            return fn

        return register

    async def start(
        self,
        name: str,
        id: str | None = None,
        input: Any = None,
        *,
        customer: str | None = None,
        labels: Mapping[str, str] | None = None,
        tenant: str | None = None,
    ) -> str:
        """Queue a run for the workers that host the agent `name`, and return its id.

        The same start again changes nothing, and one of the same id with another input raises `RunExists`.
        A client that has registered agents starts only those; one that has none can start any.
        """
        agents = self._setup.agents
        if check_name(name, "agent's name") not in agents and agents:
            raise NotFound(f"There is no agent {name!r}. This client has: {', '.join(sorted(agents))}.")
        connection, frozen = self._connected(), through_json(input, "input")
        customer = None if customer is None else check_name(customer, "customer")
        start = functools.partial(
            start_run, connection, agent=name, input=frozen, customer=customer, labels=check_labels(labels)
        )
        if id is not None:
            await start(self._ref(id, tenant), id_is_generated=False)
            return id
        call = ["start", self._tenant(tenant), name, frozen, customer]
        with connection.unanswered.track(call, new_run_id(), "id") as this:
            await start(self._ref(this.id, tenant), id_is_generated=True)
            return this.id


def setup_of(sp: Safepoint) -> Setup:
    return sp._setup


def twin_of(sp: Safepoint) -> Safepoint:
    """Return a client like `sp`, with its loaders but no agents or conversations, to connect apart from it."""
    twin = Safepoint.__new__(Safepoint)
    twin._begin(replace(sp._setup, agents={}, handlers={}, connections={}, owners={}, unanswered=UnansweredCalls()))
    return twin


def _is_agent_function(fn: AgentFunction) -> bool:
    return inspect.iscoroutinefunction(fn) and len(inspect.signature(fn).parameters) >= 2


@contextlib.asynccontextmanager
async def _owned(open_run: Callable[[], Awaitable[OpenRun[Any]]]) -> AsyncIterator[Run[Any]]:
    opened = await open_run()
    try:
        yield Run(opened)
    except BaseException as error:
        await opened.leave(error)
        raise
    await opened.leave(None)
