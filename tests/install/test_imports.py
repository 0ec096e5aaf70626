"""What importing safepoint loads."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path

import pytest

import safepoint
from tests.support.tools import output_of

SERVERS = {"faststream", "grpc", "uvicorn", "uvloop"}
WEB = {"authlib", "fastapi", "httpx", "httpx2", "jinja2", "requests", "starlette"}
COMMAND_LINE = {"click", "rich", "typer"}
LARGE = {"jsonschema", "langgraph", "numpy", "obstore", "phonenumbers", "rattler", "scipy"}


def loaded_by(code):
    return set(output_of(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split())


def test_importing_the_package_loads_only_its_errors():
    loaded = loaded_by("from safepoint import SafepointError")
    assert "safepoint.core.errors" in loaded
    assert not loaded & {"asyncio", "pydantic", "safepoint.sdk"}


def test_a_client_loads_no_server_web_or_command_line_library():
    unwanted = SERVERS | WEB | COMMAND_LINE | LARGE
    assert [name for name in unwanted if not importlib.util.find_spec(name)] == []
    loaded = loaded_by("from safepoint import *; Safepoint()")
    assert {"aiokafka", "asyncpg", "redis"} <= loaded, "Connecting would block the event loop while they load."
    assert not loaded & unwanted


def test_each_public_name_is_the_object_that_type_checkers_see():
    imports = (
        node for node in ast.walk(ast.parse(Path(safepoint.__file__).read_text())) if type(node) is ast.ImportFrom
    )
    modules = {each.name: node.module for node in imports for each in node.names}
    for name in safepoint.__all__:
        assert getattr(safepoint, name) is getattr(importlib.import_module(modules.get(name, modules["*"])), name)
    assert set(safepoint.__all__) <= set(dir(safepoint))
    with pytest.raises(AttributeError, match="module 'safepoint' has no attribute 'Header'"):
        safepoint.Header  # noqa: B018


def test_the_drivers_load_only_when_a_client_is_made():
    loaded = loaded_by("from safepoint import *")
    assert "safepoint.sdk.client" in loaded
    assert not loaded & {"aiokafka", "asyncpg", "redis", "opentelemetry.sdk"}
