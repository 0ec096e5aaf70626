"""Routes the calls that a graph makes inside a turn to that turn.

A compiled graph keeps its models and tools in closures, and LangChain's callbacks cannot change a result. So methods
of LangChain's base classes are wrapped, as tracing libraries do it. Outside a turn each calls its original at once.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Container, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage

from safepoint.core.conversation.results import ToolResult
from safepoint.core.errors import InvalidArgument
from safepoint.integrations.langgraph.codec import Codec
from safepoint.sdk.conversation.tool import current_key
from safepoint.sdk.conversation.turn import current_turn
from safepoint.sdk.hosting.agent_turn import AgentTurn
from safepoint.sdk.hosting.cross_loop import on_loop

# A loop that takes this long to accept a thread's call is waiting for that thread.
_ACCEPT_SECONDS = 10
BLOCKS_LOOP = (
    "A node that is `async def` made a blocking call of a tool or a graph. Use `await ....ainvoke(...)` there."
)


@dataclass(slots=True)
class Action:
    """A call of a tool that is not `@sp.tool`, while it runs."""

    call_id: str | None
    error: Exception | None = None  # It leaves the outcome unknown, whatever a middleware makes of it.


@dataclass(frozen=True, slots=True)
class Scope:
    """The turn that the calling code belongs to, and where in the graph that code is."""

    agent: AgentTurn
    codec: Codec
    own_tools: Container[str]  # The names of the `@sp.tool` functions.
    repeatable: Container[str]
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    earlier: dict[str | None, BaseMessage] = field(default_factory=dict)  # The messages before the turn's own, by id.
    tasks: dict[str, str] = field(default_factory=dict)  # For each task's namespace, a name that every attempt shares.
    to_approve: dict[str, bool] = field(default_factory=dict)  # The calls that need approval: may each be changed?
    # What each task's calls of tools have returned: in this turn, and before the pause that this turn resumes.
    results: list[tuple[str, ToolResult]] = field(default_factory=list)
    results_before: list[tuple[str, ToolResult]] = field(default_factory=list)
    is_in_tool: bool = False
    action: Action | None = None


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("safepoint_graph_scope", default=None)


def current_scope() -> Scope | None:
    """Return None outside a graph's turn, and inside an `@sp.tool` function, which is recorded as a whole."""
    scope = _scope.get()
    return scope if scope and current_key.get() is None and scope.agent.turn is current_turn() else None


@contextlib.contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@dataclass(frozen=True, slots=True)
class Original:
    """An intercepted method. Awaiting a call of it runs the form, plain or async, that the graph called."""

    in_async: Callable[..., Awaitable[Any]]
    plain: Callable[..., Any] | None = None
    blocks_loop: bool = False  # The graph called the plain form on the event loop, so the hook cannot wait.

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.plain is None:
            return await self.in_async(*args, **kwargs)
        if self.blocks_loop:
            return self.plain(*args, **kwargs)
        # Not the loop's own pool, as each of its threads may be waiting for a call like this one.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        running = pool.submit(contextvars.copy_context().run, self.plain, *args, **kwargs)
        pool.shutdown(wait=False)
        return await asyncio.wrap_future(running)


def intercept(cls: type, name: str, async_name: str, hook: Callable[..., Coroutine[Any, Any, Any]]) -> None:
    """Inside a turn, have both forms of a method run `hook(scope, original, *arguments)` on the turn's loop."""
    plain, in_async = getattr(cls, name), getattr(cls, async_name)

    @functools.wraps(in_async)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope()) is None:
            return await in_async(*args, **kwargs)
        return await on_loop(scope.loop, hook(scope, Original(in_async), *args, **kwargs))

    @functools.wraps(plain)
    def call_plain(*args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope()) is None:
            return plain(*args, **kwargs)
        original = Original(in_async, plain, _is_running(scope.loop))
        call = functools.partial(hook, scope, original, *args, **kwargs)
        return _without_waiting(call()) if original.blocks_loop else _from_thread(scope.loop, call)

    setattr(cls, name, call_plain)
    setattr(cls, async_name, call_async)


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def _without_waiting(call: Coroutine[Any, Any, Any]) -> Any:
    with contextlib.closing(call):
        try:
            call.send(None)
        except StopIteration as ended:
            return ended.value
    raise InvalidArgument(BLOCKS_LOOP)


def _from_thread(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[Any]]) -> Any:
    first = threading.Lock()  # The loop takes it to begin the call, or this thread to give the call up.

    async def run() -> Any:
        return await call() if first.acquire(blocking=False) else None

    running = asyncio.run_coroutine_threadsafe(run(), loop)
    ended = threading.Event()
    running.add_done_callback(lambda _: ended.set())
    while not ended.wait(_ACCEPT_SECONDS):
        if first.acquire(blocking=False) or loop.is_closed():
            raise InvalidArgument(BLOCKS_LOOP)
    return running.result()
