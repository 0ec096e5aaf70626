"""The real SDK, worker and handlers, on servers in memory."""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, Literal, Self, get_args

from safepoint.adapters.memory.link import Server
from safepoint.adapters.memory.servers import MemoryEncryption, MemoryKeyCheck, MemoryServers
from safepoint.apps.worker.worker import Worker
from safepoint.common.guarded_log import GuardedLog
from safepoint.common.keyring import load_keyring
from safepoint.core.errors import ConfigError, InvalidArgument
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.policy.model import Policy
from safepoint.core.ports import Backend, Partition
from safepoint.core.times import Duration, seconds, to_datetime
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.hydrator.handler import Hydrator
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.tracer.handler import Tracer
from safepoint.sdk.client import Safepoint, setup_of, twin_of
from safepoint.sdk.connection import Connection
from safepoint.settings import Settings, default_home, read_stack_key
from safepoint.testing.clock import MovableClock
from safepoint.testing.conversations import Conversations
from safepoint.testing.process import Process, current_process, tasks_belong_to_processes
from safepoint.testing.pump import Pump
from safepoint.testing.side_effects import SideEffect, current_side_effects
from safepoint.testing.spans import Collector, Span
from safepoint.testing.threads import Threads

Part = Literal["kafka", "redis", "postgres", "persister", "gate", "hydrator", "tracer", "worker"]

_SERVICES: tuple[Part, ...] = ("persister", "gate", "hydrator", "tracer", "worker")
# Longer than any pause that the SDK makes to batch its work.
_PAUSE_SECONDS = 0.025
# Turns of the event loop without a write, after which nothing is under way. A takeover needs about a dozen.
_QUIET_TURNS = 60
_SETTLE_SECONDS_MAX = 30
# While a turn or a tool is running, the clock moves in steps that double from this, as its own timers are unknown.
_STEP_SECONDS = 0.25
_STEPS_MAX = 10_000


class World:
    """In-memory servers and services, for `async with`. `sp` is your client, or a new one. Its key encrypts them."""

    def __init__(self, sp: Safepoint | None = None) -> None:
        self.sp = sp or Safepoint(policy=Policy())
        self.side_effects: list[SideEffect] = []
        self._collector = Collector()
        self._clients: dict[Safepoint, Process] = {}
        self._services: dict[Part, tuple[Process, asyncio.Task[None]]] = {}
        self._pumps: dict[Part, Pump] = {}
        self._offsets: defaultdict[Part, dict[Partition, int]] = defaultdict(dict)
        self._stop_worker = asyncio.Event()
        self._worker_client: Safepoint | None = None
        self._clearing: list[asyncio.Task[None]] = []  # Each ends the tasks of a process that has crashed.
        self._new_process: Callable[[], Process] = Process
        self._exits = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._clock = MovableClock(datetime.now(UTC))
        self._servers = MemoryServers(self._clock)
        self._conversations = Conversations(self._servers, lambda: filter(None, [*self._clients, self._worker_client]))
        self._encryption = MemoryEncryption(self._servers.kafka)
        self._encryption.declare(_keys_of(setup_of(self.sp).settings))
        self._stores: dict[Part, Server] = {
            "kafka": self._servers.kafka,
            "redis": self._servers.redis,
            "postgres": self._servers.postgres,
        }
        async with contextlib.AsyncExitStack() as self._exits:
            self._exits.enter_context(tasks_belong_to_processes())
            self._threads = self._exits.enter_context(Threads())
            self._exits.callback(current_side_effects.set, current_side_effects.get())
            current_side_effects.set(self.side_effects)
            self._context = contextvars.copy_context()
            self._exits.push_async_callback(lambda: asyncio.gather(*self._clearing))
            await self._connect(self.sp)
            for name in _SERVICES:
                self._launch(name)
            self._exits = self._exits.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._exits:
            try:
                self._raise_failures()
            finally:
                for name in list(self._services):
                    await self._kill_service(name)
                for sp in self._clients:
                    if any(each.open for each in setup_of(sp).owners.values()):
                        await self._replace_connection(sp)  # Closing it would wait for its turns.
                self._servers.kafka.up = True  # Or each client would wait to send its ephemeral checkpoints.

    @property
    def now(self) -> datetime:
        return to_datetime(self._clock())

    async def attach(self, sp: Safepoint) -> Safepoint:
        """Make your own client `world.sp` until the world ends. The gate takes its policy, the worker its agents."""
        if sp not in self._clients:
            await self._connect(sp)
        self.sp = sp
        self._encryption.declare(_keys_of(setup_of(sp).settings))
        for name in ("gate", "hydrator", "worker"):
            if name in self._services:
                await self.crash(name)
        return sp

    async def client(self, **options: Any) -> Safepoint:
        """Connect another client, as in another process. `options` go to `Safepoint`.

        Its policy, tenant and encryption keys are those of `world.sp`, unless given.
        """
        policy, settings = setup_of(self.sp).policy, setup_of(self.sp).settings
        like_ours: dict[str, Any] = {
            "policy": policy,
            "tenant": settings.tenant,
            "encryption_keys": settings.encryption_keys,
        }
        sp = Safepoint(**like_ours | options)
        await self._connect(sp)
        return sp

    async def spans(self) -> list[Span]:
        """Settle, and return the spans that the tracer has exported, oldest first."""
        await self.settle()
        return sorted(self._collector.spans.values(), key=lambda span: span.ended_ns)

    async def advance(self, duration: Duration) -> None:
        """Move the clock, and the event loop's with it. Whatever falls due has happened when this returns."""
        jump_seconds = seconds(duration, "duration")
        await self.settle()
        loop, step_seconds = asyncio.get_running_loop(), _STEP_SECONDS
        end = loop.time() + jump_seconds
        # It stops wherever a conversation has something due, as that may set the next timer.
        for _ in range(_STEPS_MAX):
            step = min(
                self._conversations.seconds_until_due(), step_seconds if self._conversations.owners else math.inf
            )
            left, written = end - loop.time(), self._written()
            self._clock.jump(max(0, min(step, left)))
            await self.settle()
            if self._conversations.call_hosts():
                await self.settle()
            if step >= left:
                return
            step_seconds = 2 * step_seconds if written == self._written() else _STEP_SECONDS
        raise ConfigError(f"Conversations had something due {_STEPS_MAX:,} times in this `advance`. Advance by less.")

    async def settle(self) -> None:
        """Let the consumers and the worker do all that they can do now. It does not wait for your own I/O."""
        deadline = time.monotonic() + _SETTLE_SECONDS_MAX
        await self._until_quiet(deadline)
        while True:
            self._clock.jump(_PAUSE_SECONDS)
            if not await self._until_quiet(deadline):
                return self._raise_failures()

    async def _until_quiet(self, deadline: float) -> bool:
        """Wait until nothing is being written, and return whether anything was written meanwhile."""
        first = seen = self._written()
        turns = 0
        while turns < _QUIET_TURNS:
            if time.monotonic() > deadline:
                raise ConfigError("The world does not settle: something writes checkpoints without a pause.")
            await asyncio.sleep(0)
            busy = await self._threads.finish() or seen != self._written()
            turns, seen = 0 if busy else turns + 1, self._written()
        return seen != first

    def _written(self) -> int:
        consumed = sum(sum(offsets.values()) for offsets in self._offsets.values())
        return consumed + sum(map(len, self._servers.kafka.messages.values()))

    async def stop(self, part: Part) -> None:
        """Stop a store, a consumer or the worker. Redis loses its data; the worker hands its runs back."""
        if _checked(part) in self._stores:
            self._stores[part].up = False
            if part == "redis":
                self._servers.redis.wipe()
        elif part in self._services:
            if part == "worker":
                self._stop_worker.set()
                await self._services[part][1]
            await self._kill_service(part)

    async def start(self, part: Part) -> None:
        """Start a stopped part again, and let the world catch up."""
        if _checked(part) in self._stores:
            self._stores[part].up = True
            for pump in self._pumps.values():
                pump.wake()
        elif part not in self._services:
            self._launch(part)
        await self.settle()

    async def crash(self, victim: Safepoint | Part | None = None) -> None:
        """Kill a client (by default `world.sp`), a consumer or the worker, as `kill -9` would, and start it again.

        Its open runs and waiting sends raise `Crashed`, and its leases are left to expire: `advance` the clock. Called
        from the victim's own handler, tool or effect, this does not return.
        """
        victim = self.sp if victim is None else victim
        if isinstance(victim, Safepoint):
            await self._replace_connection(victim)
        elif _checked(victim) in self._stores:
            await self.stop(victim)
            await self.start(victim)
        else:
            process, _ = self._services.pop(victim, (Process(), None))
            process.kill()
            self._launch(victim)
            await self._clear(process)

    async def _connect(self, sp: Safepoint) -> None:
        setup = setup_of(sp)
        if setup.live is not None:
            raise ConfigError("This Safepoint is connected already. Give it to the world before `async with sp:`.")
        self._exits.callback(setattr, setup, "backend_for", setup.backend_for)
        self._clients[sp] = self._new_process()
        setup.backend_for = lambda settings: self._backend(self._clients[sp], settings)
        await self._exits.enter_async_context(sp)
        self._adopt(sp)
        vars(sp)["send"] = self._conversations.hurried_send(sp, lambda: self._clients[sp])
        self._exits.callback(vars(sp).pop, "send")
        self._exits.callback(self._clock.jump, _PAUSE_SECONDS)  # Sends what is queued without the wait.
        self._exits.callback(_cancel_running_effects, sp)

    async def _replace_connection(self, sp: Safepoint) -> None:
        if sp not in self._clients:
            raise InvalidArgument("That client is not in this world. Use `world.attach` or `world.client`.")
        process, connection = self._clients[sp], setup_of(sp).connected()
        process.kill()
        self._clients[sp] = self._new_process()
        self._context.copy().run(setup_of(sp).connect)
        self._adopt(sp)
        await self._clear(process, connection)

    def _adopt(self, sp: Safepoint) -> None:
        """Make the client's turns, tools and effects part of its process, whichever task asks for them."""
        self._clients[sp].adopt(setup_of(sp).connected().background)

    async def _clear(self, process: Process, connection: Connection | None = None) -> None:
        """End a killed process's tasks. Another task does that, as the caller may be one of them."""
        self._conversations.note_crash()
        self._clearing.append(self._context.run(asyncio.create_task, _end_crashed(process, connection)))
        if current_process() is process:
            process.refuse_if_dead()
        await asyncio.shield(self._clearing[-1])

    def _backend(self, process: Process, settings: Settings) -> Backend:
        backend = self._servers.backend(process, settings.lease_seconds, settings.timeout_seconds, _keys_of(settings))
        backend.key_check = MemoryKeyCheck(self._encryption, backend.keys)
        backend.log = GuardedLog(backend.log, backend.key_check)
        return backend

    def _launch(self, name: Part) -> None:
        process = self._new_process() if name == "worker" else Process()
        work = self._worker(process) if name == "worker" else self._consumer(name, process)
        self._services[name] = process, self._context.run(process.spawn, work)

    def _consumer(self, name: Part, process: Process) -> Coroutine[Any, Any, None]:
        setup = setup_of(self.sp)
        backend = self._backend(process, setup.settings)
        handlers: dict[Part, Callable[[], Handler]] = {
            "persister": lambda: Persister(backend),
            "gate": lambda: Gate(backend, setup.policy.gate),
            "hydrator": lambda: Hydrator(backend, setup.loaders, setup.settings.phone_region),
            "tracer": lambda: Tracer(backend, self._collector),
        }
        self._pumps[name] = Pump(self._servers.kafka, handlers[name](), self._offsets[name])
        return self._pumps[name].run()

    def _worker(self, process: Process) -> Coroutine[Any, Any, None]:
        self._stop_worker = asyncio.Event()
        host = self._worker_client = twin_of(self.sp)
        setup = setup_of(host)
        setup.agents = setup_of(self.sp).agents  # Shared, so that an agent that is registered later is hosted too.
        setup.handlers = setup_of(self.sp).handlers
        setup.backend_for = lambda settings: self._backend(process, settings)
        return Worker(host).run(self._stop_worker)

    async def _kill_service(self, name: Part) -> None:
        if name in self._services:
            process, _ = self._services.pop(name)
            process.kill()
            await process.unwound()

    def _raise_failures(self) -> None:
        for process, task in self._services.values():
            if task.done() and not process.dead:
                task.result()


async def _end_crashed(process: Process, connection: Connection | None) -> None:
    await process.unwound()
    if connection is not None:
        await connection.background.close()
        await connection.backend.close()


def _cancel_running_effects(sp: Safepoint) -> None:
    """Cancel the client's effects. Closing it would wait for each, and a fake that hangs would stall the test."""
    if (connection := setup_of(sp).live) is not None:
        connection.background.cancel_protected()


def _keys_of(settings: Settings) -> Keyring:
    """Leave out the local stack's key, so that a test does not depend on whether that stack is up."""
    local = read_stack_key(default_home())
    return NO_KEYS if local and settings.encryption_keys == local.key else load_keyring(settings)


def _checked(part: Part) -> Part:
    if part not in get_args(Part):
        raise InvalidArgument(f"The world has no part {part!r}. It has: {', '.join(get_args(Part))}.")
    return part
