"""The names in each public module's `__all__`, with their signatures and fields."""

import ast
import dataclasses
import functools
import importlib
import inspect
from enum import Enum

from pydantic import BaseModel

from safepoint.sdk.calls.reviews import Reviews
from safepoint.sdk.customers.calls import Contacts, Profiles
from tests.compatibility.surface.listing import code, prose, table
from tests.compatibility.surface.source import definition, types_of

FRAMEWORKS = ("langgraph", "livekit", "openai_agents", "pipecat", "pydantic_ai")
MODULES = (
    "safepoint",
    "safepoint.replay",
    "safepoint.testing",
    *(f"safepoint.integrations.{each}" for each in FRAMEWORKS),
)
# Reached through an attribute, and never imported.
GROUPS = {"Safepoint.contacts": Contacts, "Safepoint.profiles": Profiles, "Safepoint.reviews": Reviews}
_MADE_BY_USERS = ("Safepoint", "SafepointSaver", "World")
_PUBLIC_DUNDERS = ("__aenter__", "__enter__")
_WIDTH = 100
_INTRODUCTION = """# Python reference

What is listed here is public, and later versions keep it. Every other module, attribute and method is private,
whatever its name. A duration is a number of seconds or a `timedelta`. The errors have [their own page](errors.md)."""
_ENTRY_POINTS = {
    "pytest_safepoint:world": "The pytest fixture `world`: a running `World`.",
    "safepoint.gateway.app:create_app": "Makes the gateway, for an ASGI server of your own.",
}


def exported(module):
    return {name: getattr(importlib.import_module(module), name) for name in importlib.import_module(module).__all__}


def add_to(listing):
    blocks = [_INTRODUCTION]
    for module in MODULES:
        blocks.append(f"## `{module}`")
        for name, thing in sorted(exported(module).items(), key=_calls_first):
            listing.fact("python", f"{module}.{name}")
            if inspect.isfunction(thing):
                call = _call(listing, f"{module}.{name}", thing, definition(thing))
                blocks += [f"### `{name}`", *call]
            elif issubclass(thing, BaseException):
                _error(listing, f"{module}.{name}", thing)
                blocks += [] if module == "safepoint" else [f"### `{name}`", prose(thing.__doc__)]
            else:
                blocks += _class(listing, module, name, thing)
    for name in _ENTRY_POINTS:
        if hasattr(importlib.import_module(name.partition(":")[0]), name.partition(":")[2]):
            listing.fact("python", name)
    rows = [(code(name), meaning) for name, meaning in _ENTRY_POINTS.items()]
    listing.page("python.md", [*blocks, "## Entry points", table(["Name", "Meaning"], rows)])


def _calls_first(item):
    name, thing = item
    return name not in _MADE_BY_USERS, _is_data(thing) or name == "Crashed", name.lower()


def _is_data(thing):
    return inspect.isclass(thing) and (issubclass(thing, BaseModel | Enum) or dataclasses.is_dataclass(thing))


def _ours(cls):
    return [each for each in reversed(cls.__mro__) if each.__module__.startswith("safepoint")]


def attributes_of(cls):
    """The public ones that a constructor sets."""
    nodes = (node for each in _ours(cls) for node in ast.walk(definition(each)) if isinstance(node, ast.Attribute))
    stored = (node for node in nodes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self")
    return sorted({node.attr for node in stored if not node.attr.startswith("_")})


def _error(listing, path, cls):
    for base in cls.__mro__[1:]:
        if base not in (BaseException, object):
            listing.fact("python", path, "is a", base.__name__)
    for name in attributes_of(cls):
        listing.fact("python", f"{path}.{name}")


def _class(listing, module, name, cls):
    path, blocks = f"{module}.{name}", [f"### `{name}`", ast.get_docstring(definition(cls))]
    if issubclass(cls, Enum):
        for member in cls:
            listing.fact("python", f"{path}.{member.name}", "=", repr(member.value))
        return [*blocks, table(["Member", "Value"], [(code(each.name), code(each.value)) for each in cls])]
    if _is_data(cls):
        blocks.append(_fields(listing, path, cls))
    elif attributes := attributes_of(cls):
        blocks.append(f"Attributes: {', '.join(map(code, attributes))}.")
        for attribute in attributes:
            listing.fact("python", f"{path}.{attribute}")
    blocks += _members(listing, path, name, cls)
    for group, calls in GROUPS.items():
        if group.startswith(f"{name}."):
            blocks += _class(listing, module, group, calls)
    return blocks


def _members(listing, path, name, cls):
    """A model's methods serve the product, so only its properties are public."""
    found, constructor, properties, blocks = {}, [], [], []
    for owner in _ours(cls):
        for node in definition(owner).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                if any(ast.unparse(each).endswith(".setter") for each in node.decorator_list):
                    listing.fact("python", f"{path}.{node.name}", "can be set")
                else:
                    found[node.name] = owner, node
    for member, (owner, node) in sorted(found.items()):
        value = inspect.getattr_static(cls, member, None)
        if member in _PUBLIC_DUNDERS:
            listing.fact("python", f"{path}.{member}")
        elif member == "__init__" and name in _MADE_BY_USERS:
            constructor = _call(listing, path, value, node)
        elif member.startswith("_"):
            continue
        elif isinstance(value, property | functools.cached_property):
            types = _types(listing, f"{path}.{member}", "gives", types_of(owner.__module__, node.returns))
            properties.append((code(member), code(types), prose(value.__doc__)))
        elif not issubclass(cls, BaseModel):
            blocks += [f"#### `{name}.{member}`", *_call(listing, f"{path}.{member}", getattr(cls, member), node)]
    return [*constructor, table(["Property", "Type", ""], properties), *blocks]


def _fields(listing, path, cls):
    rows, required = {}, []
    for owner in _ours(cls):
        for node in definition(owner).body:
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                name = node.target.id
                types = _types(listing, f"{path}.{name}", "holds", types_of(owner.__module__, node.annotation))
                default, meaning = _default_and_meaning(cls, name)
                if default:
                    listing.fact("python", f"{path}.{name}", "=", default)
                else:
                    required.append(name)
                rows[name] = code(name), code(types), code(default), meaning
    if (
        cls.__module__.endswith(".policy.model") or cls.__name__ == "Evidence"
    ):  # Users make these; the rest they only read.
        listing.fact("python", path, "requires", required)
    return table(["Field", "Type", "Default", ""], list(rows.values()))


def _default_and_meaning(cls, name):
    if issubclass(cls, BaseModel):
        field = cls.model_fields[name]
        default = "" if field.is_required() else _shown(field.get_default(call_default_factory=True))
        return default, field.description or ""
    default = cls.__dataclass_fields__[name].default
    return "" if default is dataclasses.MISSING else _shown(default), ""


def _shown(default):
    if inspect.isclass(default):
        return default.__name__
    if isinstance(default, BaseModel):
        return f"{type(default).__name__}()"
    return repr(default) if isinstance(default, str | int | float | tuple | list | dict | None) else "..."


def _types(listing, path, verb, types):
    for each in types:
        listing.fact("python", path, verb, each)
    return " | ".join(types)


def _call(listing, path, function, node):
    function = inspect.unwrap(function)
    annotations = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    parts, required, starred = [], [], False
    for position, each in enumerate(parameters):
        name = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        where, annotation = f"{path}({name})", annotations[each.name]
        text = f"{name}: {_types(listing, where, 'takes', types_of(function.__module__, annotation))}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            listing.fact("python", where, "at", position, *(["or by name"] * (each.kind is not each.POSITIONAL_ONLY)))
        if each.default is not each.empty:
            listing.fact("python", where, "=", _shown(each.default))
            text += f" = {_shown(each.default)}"
        elif name == each.name:
            required.append(name)
        parts += ["*"] * (each.kind is each.KEYWORD_ONLY and not starred) + [text]
        parts += ["/"] * (each.kind is each.POSITIONAL_ONLY and each.name == node.args.posonlyargs[-1].arg)
        starred = starred or each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
    kind = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    listing.fact("python", f"{path}()", kind, "requires", required)
    returns = _types(listing, f"{path}()", "gives", types_of(function.__module__, node.returns))
    start, end = f"{kind} {node.name}(", f") -> {returns}"
    if node.name == "__init__":
        start, end = f"{path.rpartition('.')[2]}(", ")"
    if len(line := start + ", ".join(parts) + end) > _WIDTH:
        line = "\n".join([start, *(f"    {part}," for part in parts), end])
    return [f"```pyi\n{line}\n```", ast.get_docstring(node)]
