"""What the wheel holds, and what importing it costs."""

import ast
import importlib.metadata
import importlib.util
import sys
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.tools import output_of

SERVERS = {"faststream", "grpc", "uvicorn", "uvloop"}
WEB = {"authlib", "fastapi", "httpx", "httpx2", "jinja2", "requests", "starlette"}
COMMAND_LINE = {"click", "rich", "typer"}
LARGE = {"langgraph", "numpy", "obstore", "rattler", "scipy"}


def test_the_wheel_holds_every_source_and_data_file(wheel, pytestconfig):
    services = pytestconfig.rootpath / "services"
    files = {path for path in services.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    assert {".css", ".html", ".js", ".lua", ".sql", ".typed"} <= {path.suffix for path in files}
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == {path.relative_to(services).as_posix() for path in files}
    assert any(name.endswith("/licenses/LICENSE") for name in metadata)


def test_what_is_imported_is_declared_with_a_lower_bound_and_nothing_else_is(wheel):
    (metadata,) = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    requirements = map(Requirement, importlib.metadata.PathDistribution(metadata).requires)
    needed = [each for each in requirements if not each.marker or each.marker.evaluate({"extra": "langgraph"})]
    assert [each.name for each in needed if not any(bound.operator == ">=" for bound in each.specifier)] == []

    providers = importlib.metadata.packages_distributions()
    imported = {name: set(map(canonicalize_name, providers[name])) for name in libraries_imported_by(wheel)}
    declared = {canonicalize_name(each.name) for each in needed}
    assert [name for name, distributions in imported.items() if not distributions & declared] == []
    # Starlette imports this one for us, and leaves it to us to declare it.
    assert declared.difference(*imported.values()) == {"python-multipart"}


def libraries_imported_by(wheel):
    modules = set()
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.startswith("safepoint/") and name.endswith(".py"):
                for node in ast.walk(ast.parse(archive.read(name))):
                    if isinstance(node, ast.Import):
                        modules.update(each.name for each in node.names)
                    elif isinstance(node, ast.ImportFrom) and not node.level:
                        modules.add(node.module)
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"safepoint"}


def test_importing_the_sdk_loads_no_server_web_or_command_line_library():
    unwanted = SERVERS | WEB | COMMAND_LINE | LARGE
    assert [name for name in unwanted if not importlib.util.find_spec(name)] == []
    loaded = set(output_of(sys.executable, "-c", "import sys, safepoint; print(*sys.modules)").split())
    assert "aiokafka" in loaded
    assert not loaded & unwanted
