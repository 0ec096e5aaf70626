"""A function that `@sp.tool` has registered: its options, and its arguments as they are stored and restored."""

import contextlib
import copy
import dis
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import orjson
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from safepoint.core.engine.effects import DoubtPolicy, EffectRequest
from safepoint.core.errors import EffectRejected, InvalidArgument, OutsideTurn, UnstorableValue
from safepoint.core.log.entries import CallIdentity
from safepoint.core.state.callables import underlying
from safepoint.core.state.declared_types import AnswerSchema
from safepoint.core.state.lost_types import lost_types
from safepoint.core.state.mismatches import first_problem
from safepoint.core.state.result_type import ResultType
from safepoint.core.state.values import Json, thaw, through_json
from safepoint.sdk.conversation.asking import Asking
from safepoint.sdk.run.effect_call import EffectCall, accepts, call_anywhere

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ANY: TypeAdapter[Any] = TypeAdapter(Any, config={"defer_build": True})
_FRAMEWORKS = ("agents", "langchain", "langchain_core", "langgraph", "livekit", "pipecat", "pydantic_ai")

# Set while a tool's function or its look-up runs.
current_key: ContextVar[str | None] = ContextVar("safepoint_idempotency_key", default=None)
# The name of the tool whose function is running, even if that tool only reads.
running_tool: ContextVar[str | None] = ContextVar("safepoint_running_tool", default=None)
# From the frameworks' adapters. Each returns a reason, if an exception is its framework's way to reject a call.
rejection_rules: set[Callable[[Exception], str | None]] = set()


def idempotency_key() -> str:
    """Return the key of the tool's call that is running. Every retry of that call has the same one."""
    if (key := current_key.get()) is None:
        raise OutsideTurn("`idempotency_key()` works only inside an `@sp.tool` function or its look-up.")
    return key


class BadArguments(Exception):
    """A call's arguments do not fit the tool. The message is for the model."""


@dataclass(eq=False)
class Tool:
    name: str
    fn: Callable[..., Any]
    idempotent: bool = False
    look_up: Callable[..., Any] | None = None
    approve: bool | Callable[..., Any] = False
    requires: tuple[str, ...] = ()
    timeout: float = 60
    read_only: bool = False
    signature: inspect.Signature = field(init=False)
    context: dict[str, Any] = field(init=False, default_factory=dict)  # One call's values of `context_parameters`.

    def __post_init__(self) -> None:
        self.signature = inspect.signature(self.fn)

    def check(self) -> None:
        """Raise if the tool could never be called."""
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise InvalidArgument("A tool's name must be 1 to 64 letters, digits, dashes or underscores. Pass `name=`.")
        if "idempotency_key" in self.signature.parameters:
            raise InvalidArgument(
                f"The tool {self.name!r} has a parameter `idempotency_key`, which a model would fill in. "
                "Remove it, and call `safepoint.idempotency_key()` in the tool."
            )
        if self.read_only and (self.approve is not False or self.look_up):
            raise InvalidArgument(f"The tool {self.name!r} only reads, so it takes neither `approve` nor `look_up`.")
        if self.approve is not False and "self" in self.needed_context:
            raise InvalidArgument(
                f"The tool {self.name!r} needs approval, so another process may make it, with nothing to pass as "
                "`self`. Register the method of one object, as in `sp.tool(approve=True)(bank.refund)`."
            )
        example = dict.fromkeys(self._named)
        if not isinstance(self.approve, bool) and not (callable(self.approve) and _given(self.approve, example, {})):
            raise InvalidArgument(f"`approve` must be True, False, or a function of the arguments of {self.name!r}.")
        if self.look_up is not None and not (callable(self.look_up) and self._look_up_call(example, "")):
            raise InvalidArgument(f"`look_up` must be a function of the arguments of {self.name!r}, or of its `key`.")
        if self.look_up is not None and "key" in self._named and "key" in inspect.signature(self.look_up).parameters:
            raise InvalidArgument(
                f"The tool {self.name!r} has a parameter `key`, so its look-up's `key` could mean that or the "
                "idempotency key. Rename the tool's parameter."
            )

    @functools.cached_property
    def result_type(self) -> ResultType:
        return ResultType(self.fn, f"the tool {self.name!r}")

    @functools.cached_property
    def _named(self) -> dict[str, inspect.Parameter]:
        """The parameters that a model fills in by name."""
        parameters = self.signature.parameters.items()
        return {
            name: each
            for name, each in parameters
            if each.kind not in _VARIADIC and name not in self.context_parameters
        }

    @functools.cached_property
    def context_parameters(self) -> list[str]:
        """The parameters that a framework fills in, such as its run context or a method's `self`. None is stored."""
        annotations = {name: self._resolved(each.annotation) for name, each in self.signature.parameters.items()}
        return [name for name, annotation in annotations.items() if name == "self" or _is_a_frameworks(annotation)]

    @functools.cached_property
    def context_types(self) -> list[Any]:
        return [self._resolved(self.signature.parameters[name].annotation) for name in self.context_parameters]

    @functools.cached_property
    def needed_context(self) -> list[str]:
        """The context parameters that the function may use. Outside a turn, the others are given None."""
        return [name for name in self.context_parameters if _may_use(self.fn, name)]

    @property
    def needs_turn(self) -> bool:
        """Whether the tool can be called only by its framework, in a turn."""
        return bool(self.needed_context)

    def with_context(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Tool":
        """Return the tool for one call, with what that call gives its context parameters."""
        if not self.context_parameters:
            return self
        bound, given = copy.copy(self), dict(zip(self.signature.parameters, args, strict=False)) | dict(kwargs)
        bound.context = {name: given[name] for name in self.context_parameters if name in given}
        return bound

    def _resolved(self, annotation: Any) -> Any:
        """Return an annotation that is a string as its type, or Any if that is not defined at its module's top."""
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        scope = getattr(underlying(self.fn).function, "__globals__", {})
        try:
            return typing.get_type_hints(holder, scope, include_extras=True)["value"]
        except (NameError, TypeError):
            return Any

    @functools.cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        """Each parameter's validator. Made at the first call, when the annotations' names are defined."""
        return {name: _adapter_for(self._resolved(each.annotation)) for name, each in self._named.items()}

    def _variadic(self, kind: object) -> str | None:
        return next((name for name, each in self.signature.parameters.items() if each.kind is kind), None)

    def stored_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Json]:
        """Return a call's arguments by name, checked against the annotations. Defaults are filled in."""
        try:
            given = dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise BadArguments(f"its arguments are wrong: {error}") from None
        extra = given.pop(self._variadic(inspect.Parameter.VAR_KEYWORD) or "", {})
        stored = {}
        for name in (*(each for each in self.signature.parameters if each not in self.context_parameters), *extra):
            default = self._named[name].default if name in self._named else inspect.Parameter.empty
            try:
                if name in given or name in extra:
                    value = self._adapters.get(name, _ANY).validate_python((given | extra)[name])
                    stored[name] = through_json(value, name, typed_keys=True)
                    self._check_comes_back(name, value, stored[name])
                elif isinstance(default, str | int | float | None) and type(default).__module__ == "builtins":
                    stored[name] = through_json(default, name)
            except ValidationError as error:
                raise BadArguments("its argument {} is wrong: {}".format(*first_problem(error, name))) from None
            except UnstorableValue as error:
                raise BadArguments(f"an argument has no JSON form. {error}") from None
        return stored

    def _check_comes_back(self, name: str, value: Any, stored: Json) -> None:
        """Raise if the function would get something else, such as text for a `Decimal`, for want of an annotation."""
        if name in self._named and self._named[name].annotation is inspect.Parameter.empty:
            for lost in lost_types(value, thaw(stored)):
                if not (lost.is_subclass or lost.name == "tuple"):
                    raise BadArguments(f"its argument {name} holds a {lost.name}, so the parameter needs an annotation")

    def live_arguments(self, stored: Mapping[str, Json]) -> dict[str, Any]:
        """Return stored arguments with the types that the function declares."""
        live: dict[str, Any] = {}
        for name, value in stored.items():
            if name in self._named and value is self._named[name].default is None:
                live[name] = None  # Whether or not the annotation allows it.
                continue
            try:
                live[name] = self._adapters.get(name, _ANY).validate_json(orjson.dumps(value), by_name=True)
            except ValidationError as error:
                raise BadArguments("its argument {} is wrong: {}".format(*first_problem(error, name))) from None
        return live

    def bind(self, stored: Mapping[str, Json]) -> functools.partial[Any]:
        unused: dict[str, Any] = dict.fromkeys(set(self.context_parameters) - set(self.needed_context))
        live = self.live_arguments(stored) | unused | self.context
        rest = live.pop(self._variadic(inspect.Parameter.VAR_POSITIONAL) or "", [])
        kinds = (inspect.Parameter.POSITIONAL_ONLY, *([inspect.Parameter.POSITIONAL_OR_KEYWORD] if rest else []))
        args = [
            *(
                live.pop(name)
                for name, each in self.signature.parameters.items()
                if each.kind in kinds and name in live
            ),
            *rest,
        ]
        if not accepts(self.fn, tuple(args), live):
            raise BadArguments("its arguments do not fit the tool's parameters")
        return functools.partial(_run_function, self.name, functools.partial(self.fn, *args, **live))

    @functools.cached_property
    def arguments_schema(self) -> Json:
        """The JSON Schema against which a reviewer's arguments are checked."""
        return self.json_schema(AnswerSchema)

    def json_schema(self, generator: type[GenerateJsonSchema] = GenerateJsonSchema) -> Json:
        """Return the JSON Schema of the arguments, by default as a model is given it."""
        inputs = [(name, "validation", adapter) for name, adapter in self._adapters.items()]
        schemas, definitions = TypeAdapter.json_schemas(inputs, by_alias=False, schema_generator=generator)  # type: ignore[arg-type]
        properties = {name: schemas[name, "validation"] for name in self._adapters}
        for name, each in self._named.items():
            if each.default is None:
                properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        required = [name for name, each in self._named.items() if each.default is inspect.Parameter.empty]
        is_open = any(each.kind in _VARIADIC for each in self.signature.parameters.values())
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": is_open}
        return through_json(schema | definitions, "schema")

    def approval_rule(self, stored: Mapping[str, Json]) -> Any:
        """Return whether this call needs a person's approval, or an awaitable of that."""
        if isinstance(self.approve, bool):
            return self.approve
        rule = _given(self.approve, self._with_defaults(stored), {})
        return True if rule is None else rule()

    def _with_defaults(self, stored: Mapping[str, Json]) -> dict[str, Any]:
        return {name: each.default for name, each in self._named.items()} | self.live_arguments(stored)

    def look_up_call(self, stored: Mapping[str, Json], key: str) -> functools.partial[Any]:
        if (call := self._look_up_call(self._with_defaults(stored), key)) is None:
            raise InvalidArgument(f"The look-up of the tool {self.name!r} does not take this call's arguments.")
        return call

    def _look_up_call(self, arguments: dict[str, Any], key: str) -> functools.partial[Any] | None:
        return self.look_up and _given(self.look_up, arguments, {"key": key, "idempotency_key": key})


def _given(fn: Callable[..., Any], arguments: dict[str, Any], extras: dict[str, Any]) -> functools.partial[Any] | None:
    """Bind `fn` to the arguments and extras that it names, or else to all the arguments in order, if it can be."""
    parameters = inspect.signature(fn).parameters
    takes_all = any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters.values())
    offered = extras | arguments
    named = {name: value for name, value in offered.items() if name in parameters or (takes_all and name in arguments)}
    is_variadic = any(each.kind is inspect.Parameter.VAR_POSITIONAL for each in parameters.values())
    if accepts(fn, (), named) and (takes_all or not is_variadic):
        return functools.partial(fn, **named)
    # A look-up's one unnamed parameter might be meant for the key, or for the argument.
    is_ambiguous = bool(extras) and len(arguments) == 1
    fits = accepts(fn, tuple(arguments.values()), {}) and not is_ambiguous
    return functools.partial(fn, *arguments.values()) if fits else None


def _may_use(fn: Callable[..., Any], parameter: str) -> bool:
    """Whether the function's code refers to the parameter, or there is no telling, as with a decorator's wrapper."""
    if not inspect.isfunction(fn) or inspect.unwrap(fn) is not fn or hasattr(fn, "__signature__"):
        return True
    if {"locals", "vars", "super", "eval", "exec"} & set(fn.__code__.co_names):
        return True
    operands = (each.argval for each in dis.get_instructions(fn) if each.opcode in (*dis.haslocal, *dis.hasfree))
    return any(parameter in (each if isinstance(each, tuple) else (each,)) for each in operands)


def _is_a_frameworks(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (typing.Annotated, typing.Union, types.UnionType):
        return any(map(_is_a_frameworks, typing.get_args(annotation)))
    return str(getattr(annotation, "__module__", "")).partition(".")[0] in _FRAMEWORKS


def _adapter_for(annotation: Any) -> TypeAdapter[Any]:
    """Return the validator of an annotation, or one that takes anything if pydantic cannot read it."""
    if annotation in (inspect.Parameter.empty, Any):
        return _ANY
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.json_schema()
    except (NameError, TypeError, PydanticUserError):
        return _ANY
    return adapter


class ToolEffect(EffectCall):
    """An action of a tool, as the effect that makes it. The function gets its key from `idempotency_key()`."""

    def __init__(self, tool: Tool, name: str, key: str, arguments: dict[str, Json]) -> None:
        policy: DoubtPolicy = "look_up" if tool.look_up else "retry" if tool.idempotent or tool.read_only else "review"
        self.name, self.result_type, self._timeout = name, tool.result_type, tool.timeout
        identity, stored = CallIdentity(function=tool.name, call=""), {"args": [], "kwargs": arguments}
        self.request = EffectRequest(name, key, stored, identity, policy, tool.result_type.schema)
        self._tool, self._arguments, self._asking = tool, arguments, Asking(name)
        tool.bind(arguments)

    def asked(self) -> dict[str, Json] | None:
        return self._asking.stored()

    def _bind(self, key: str) -> functools.partial[Any]:
        return functools.partial(_with_key, key, self._asking, self._tool.bind(self._arguments))

    def _look_up_call(self, key: str) -> functools.partial[Any]:
        return functools.partial(_with_key, key, self._asking, self._tool.look_up_call(self._arguments, key))


async def _with_key(key: str, asking: Asking, call: functools.partial[Any]) -> Any:
    token = current_key.set(key)
    try:
        with asking:
            return await call_anywhere(call)
    finally:
        current_key.reset(token)


async def _run_function(tool: str, call: functools.partial[Any]) -> Any:
    """Call a tool's function. An exception that a framework's rule counts as a rejection becomes `EffectRejected`."""
    token = running_tool.set(tool)
    try:
        return await call_anywhere(call)
    except Exception as error:
        for rule in rejection_rules:
            if (reason := rule(error)) is not None:
                raise EffectRejected(reason) from error
        raise
    finally:
        with contextlib.suppress(ValueError):  # An abandoned coroutine is closed in another context.
            running_tool.reset(token)
