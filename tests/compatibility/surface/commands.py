"""Every command, with its arguments and flags. Read from the functions, as Typer's parser differs between versions."""

from enum import Enum, EnumType
from typing import Literal, get_args, get_origin

from typer.models import ArgumentInfo, OptionInfo, ParameterInfo
from typer.utils import get_params_from_function

from safepoint.cli.main import app
from tests.compatibility.surface.listing import code, prose, table

_INTRODUCTION = """# Command reference

Commands find the servers through the [settings](settings.md). An [error](errors.md) is one line on standard error,
with exit status 1; a mistake in the command line exits with 2. Scripts should read `--json`, as tables may change."""


def add_to(listing):
    root = _command(listing, "safepoint", app.registered_callback.callback)
    listing.page("cli.md", [_INTRODUCTION, *root, *_group(listing, "safepoint", app)])


def _group(listing, path, group):
    commands = {each.name or each.callback.__name__.replace("_", "-"): each for each in group.registered_commands}
    groups = {each.name: each.typer_instance for each in group.registered_groups}
    for name in sorted(commands | groups):
        if name in groups:
            yield from (f"## `{path} {name}`", groups[name].info.help, *_group(listing, f"{path} {name}", groups[name]))
        elif not commands[name].hidden:
            yield from _command(listing, f"{path} {name}", commands[name].callback)


def _command(listing, path, function):
    rows, required, arguments = [], [], 0
    for parameter in get_params_from_function(function).values():
        info = _info(parameter)
        if info.hidden:
            continue
        types = [parameter.annotation, *get_args(parameter.annotation)]
        enums = [each for each in types if isinstance(each, EnumType)]
        choices, many = [member.value for each in enums for member in each], "..." * (list in map(get_origin, types))
        choices += [value for each in types if get_origin(each) is Literal for value in get_args(each)]
        if isinstance(info, ArgumentInfo):
            arguments += 1
            name, shown = f"argument {arguments}", info.metavar or parameter.name.upper() + many
        else:
            spellings = "/".join(info.param_decls or [f"--{parameter.name.replace('_', '-')}"]).split("/")
            name, shown = spellings[0], " / ".join(spellings)
            shown += "" if bool in types else f" {info.metavar or name.lstrip('-').upper()}{many}"
            for spelling in spellings:
                listing.fact("command", path, spelling, "is a flag" if bool in types else "takes a value")
        default = "" if any(info.default is each for each in (..., None, False)) else _text(info.default)
        listing.fact("command", path, name, *(["=", default] if default else []))
        for choice in choices:
            listing.fact("command", path, name, "takes", choice)
        if info.envvar:
            listing.fact("command", path, name, "reads", info.envvar)
        required += [name] * (info.default is ...)
        default = info.show_default if isinstance(info.show_default, str) else code(default)
        meaning = [info.help or "", f"One of {', '.join(map(code, choices))}." if choices else ""]
        meaning += [f"Or set `{info.envvar}`."] if info.envvar else []
        rows.append((code(shown), "required" if info.default is ... else default, " ".join(meaning)))
    listing.fact("command", path, "requires", required)
    level = "#" * max(2, len(path.split()))
    return f"{level} `{path}`", prose(function.__doc__), table(["", "Default", "Meaning"], rows)


def _info(parameter):
    if isinstance(parameter.default, ParameterInfo):
        return parameter.default
    return ArgumentInfo(default=...) if parameter.default is parameter.empty else OptionInfo(default=parameter.default)


def _text(value):
    return str(value.value if isinstance(value, Enum) else value)
