"""Finds the user's client from MODULE:OBJECT."""

import importlib
import sys
from pathlib import Path

from safepoint.core.errors import ConfigError
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.customers.loaders import Loaders
from safepoint.settings import Settings


def import_client(target: str) -> Safepoint:
    module_name, _, attribute = target.rpartition(":")
    if not module_name or not attribute:
        raise ConfigError(f"Name the client as MODULE:OBJECT, such as app.agents:sp, not {target!r}.")
    path = Path(module_name)
    if path.suffix == ".py":
        if not path.is_file():
            raise ConfigError(f"There is no file {module_name!r} here. Run this from your project's folder.")
        sys.path.insert(0, str(path.resolve().parent))
        module_name = path.stem
    else:
        sys.path.insert(0, str(Path.cwd()))
    if module_name.startswith(".") or "/" in module_name:
        raise ConfigError(f"{module_name!r} is not a module's name. Write it with dots, or end a file's path with .py.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise ConfigError(f"The module {module_name} imports {error.name}, which is not installed.") from None
        raise ConfigError(f"There is no module {module_name!r} here. Run this from your project's folder.") from None
    except ImportError as error:
        raise ConfigError(f"The module {module_name} cannot be imported: {error}") from None
    client = getattr(module, attribute, None)
    if not isinstance(client, Safepoint):
        found = [name for name, value in vars(module).items() if isinstance(value, Safepoint)]
        advice = f"Did you mean {module_name}:{found[0]}?" if found else "Create one with `sp = Safepoint()`."
        raise ConfigError(f"The module {module_name} has no Safepoint client named {attribute!r}. {advice}")
    return client


def client_with_agents(target: str) -> Safepoint:
    client = import_client(target)
    if not (setup_of(client).agents or setup_of(client).handlers):
        name = target.rpartition(":")[2]
        raise ConfigError(
            f"{target} has no agents. Register one with `@{name}.agent(NAME)` or `@{name}.conversation(NAME)`. "
            f"With a framework, call its adapter's `conversation({name}, NAME)` when the module is imported."
        )
    return client


def configured_loaders(settings: Settings) -> Loaders:
    """Return the loaders and the resolver of the client that SAFEPOINT_LOADERS names, if it is set."""
    if settings.loaders is None:
        return Loaders()
    loaders = setup_of(import_client(settings.loaders)).loaders
    if not (loaders.by_name or loaders.resolver):
        raise ConfigError(
            f"{settings.loaders} has no loaders and no resolver. "
            "Register one with `@sp.profiles.loader(NAME)` or `@sp.profiles.resolver`."
        )
    return loaders
