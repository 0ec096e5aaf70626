"""The client's calls that register conversations and tools."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, ParamSpec, overload

from safepoint.core.conversation.ids import check_conversation_name
from safepoint.core.conversation.results import ToolResult
from safepoint.core.engine.claims import required_fields
from safepoint.core.engine.schema import Migration, schema_for
from safepoint.core.engine.turns import Overlap, Rules
from safepoint.core.errors import InvalidArgument
from safepoint.core.times import Duration, microseconds, seconds
from safepoint.sdk.conversation.handler import Handler, Registration
from safepoint.sdk.conversation.messaging import Messaging
from safepoint.sdk.conversation.owners import Owners
from safepoint.sdk.conversation.tool import Tool
from safepoint.sdk.conversation.turn import Turn, call_tool
from safepoint.sdk.run.effect_call import accepts, check_function
from safepoint.sdk.setup import Setup

Arguments = ParamSpec("Arguments")
ToolFunction = Callable[Arguments, Coroutine[Any, Any, ToolResult]]


class _ToolDecorator:
    def __init__(self, register: Callable[[Callable[..., Any]], Any]) -> None:
        self._register = register

    def __call__(self, fn: Callable[Arguments, Any]) -> ToolFunction[Arguments]:
        registered: ToolFunction[Arguments] = self._register(fn)
        return registered


class Conversations(Messaging):
    _setup: Setup

    def conversation(
        self,
        name: str,
        *,
        state: Any = dict,
        idle: Duration = 1800,
        overlap: Overlap = "queue",
        version: int = 1,
        migrate: Migration | None = None,
        attempts: int = 5,
        timeout: Duration = 600,
    ) -> Callable[[Callable[[Turn[Any]], Awaitable[Any]]], Handler]:
        """Register `async def fn(turn)`, which is called for each message and event. What it returns is the reply.

        A run ends after `idle` with nothing awaited from a person. With `overlap="interrupt"` a new message cancels the
        turn in hand. A turn that raises, outlasts `timeout` or loses its process, `attempts` times, goes to a person.
        """
        self._setup.check_new_name(check_conversation_name(name), attempts)
        if overlap not in ("queue", "interrupt"):
            raise InvalidArgument('`overlap` must be "queue" or "interrupt".')
        if (idle_seconds := seconds(idle, "idle")) == 0:
            raise InvalidArgument("`idle` must be more than 0. To end a run at once, call `turn.finish()`.")
        if (limit := seconds(timeout, "timeout")) == 0:
            raise InvalidArgument("`timeout` must be more than 0.")
        schema, rules = schema_for(state, version, migrate), Rules(microseconds(idle_seconds), overlap)

        def register(fn: Callable[[Turn[Any]], Awaitable[Any]]) -> Handler:
            if not inspect.iscoroutinefunction(fn) or not accepts(fn, (None,), {}):
                raise InvalidArgument(f"The conversation {name!r} must be defined as `async def fn(turn)`.")
            return Handler(self._setup.add_handler(Registration(name, fn, schema, rules, attempts, limit)))

        return register

    @overload
    def tool(self, fn: Callable[Arguments, Any], /) -> ToolFunction[Arguments]: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = ...,
        idempotent: bool = ...,
        look_up: Callable[..., Any] | None = ...,
        approve: bool | Callable[..., Any] = ...,
        requires: Sequence[str] = ...,
        timeout: Duration = ...,
        read_only: bool = ...,
    ) -> _ToolDecorator: ...

    def tool(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        idempotent: bool = False,
        look_up: Callable[..., Any] | None = None,
        approve: bool | Callable[..., Any] = False,
        requires: Sequence[str] = (),
        timeout: Duration = 60,
        read_only: bool = False,
    ) -> Any:
        """Register a function that changes the world. Called in a turn, it is made once and returns a `ToolResult`.

        If its outcome is unknown, `look_up` asks the provider, `idempotent` sends it again under the same key, and
        otherwise a person settles it. `approve`, or a function of the arguments, asks a person first.
        A `read_only` tool changes nothing, so it is never in doubt, and is simply called again if need be.
        """
        if not (isinstance(idempotent, bool) and isinstance(read_only, bool)):
            raise InvalidArgument("`idempotent` and `read_only` must be True or False.")
        if (limit := seconds(timeout, "timeout")) == 0:
            raise InvalidArgument("`timeout` must be more than 0.")
        options = idempotent, look_up, approve, required_fields(requires), limit, read_only

        def register(fn: Callable[..., Any]) -> ToolFunction[...]:
            check_function(fn, "`@sp.tool`")
            tool = Tool(getattr(fn, "__name__", "") if name is None else name, fn, *options)
            tool.check()
            if tool.name in self._setup.tools:
                raise InvalidArgument(f"There is already a tool named {tool.name!r}. Pass another `name=`.")
            self._setup.tools[tool.name] = tool

            @functools.wraps(fn)
            async def call(*args: Any, **kwargs: Any) -> ToolResult:
                return await call_tool(tool, args, kwargs)

            call.__name__, vars(call)["is_safepoint_tool"] = tool.name, True
            return call

        return _ToolDecorator(register) if fn is None else register(fn)

    def _owners(self) -> Owners:
        return self._setup.owners_here()
