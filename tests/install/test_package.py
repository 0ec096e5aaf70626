"""What the two wheels contain and require."""

import ast
import importlib.metadata
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def metadata_of(wheel):
    (folder,) = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    return importlib.metadata.PathDistribution(folder)


FRAMEWORKS = ("langchain", "langgraph", "livekit", "openai-agents", "pipecat", "pydantic-ai")


def requirements_of(wheel, *extras):
    """Return each required library's version bounds, by name."""
    return {
        canonicalize_name(each.name): each.specifier
        for each in map(Requirement, metadata_of(wheel).requires)
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    }


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def imports_of(wheel):
    """Yield the dotted name of everything that the wheel's package imports, inside functions too."""
    for name, source in files_of(wheel).items():
        if name.startswith("safepoint/") and name.endswith(".py"):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    yield from (each.name for each in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield from (node.module, *(f"{node.module}.{each.name}" for each in node.names))


def test_the_wheel_holds_every_source_and_data_file(wheel, pytestconfig):
    services = pytestconfig.rootpath / "services"
    files = {path for path in services.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    assert {".css", ".html", ".js", ".lua", ".sql", ".typed"} <= {path.suffix for path in files}
    assert files_of(wheel).keys() == {path.relative_to(services).as_posix() for path in files}
    assert metadata_of(wheel).read_text("licenses/LICENSE")


# Starlette imports python-multipart for us, and leaves it to us to declare it.
@pytest.mark.parametrize(("built", "indirect"), [("wheel", {"python-multipart"}), ("client_wheel", set())])
def test_what_is_imported_is_declared_with_a_lower_bound_and_nothing_else_is(request, built, indirect):
    wheel = request.getfixturevalue(built)
    declared = requirements_of(wheel, "archive", "settle", *FRAMEWORKS)
    assert [name for name, bounds in declared.items() if not any(each.operator == ">=" for each in bounds)] == []

    # pydantic pins the version of pydantic-core, so a bound of ours would say nothing.
    libraries = {name.partition(".")[0] for name in imports_of(wheel)} - {"safepoint", "pydantic_core"}
    providers = importlib.metadata.packages_distributions()
    imported = {name: set(map(canonicalize_name, providers[name])) for name in libraries - sys.stdlib_module_names}
    assert [name for name, distributions in imported.items() if distributions.isdisjoint(declared)] == []
    assert set(declared).difference(*imported.values()) == indirect


def test_the_client_has_at_most_18_requirements_and_the_version_and_bounds_of_safepoint(wheel, client_wheel):
    assert len(requirements_of(client_wheel)) <= 18
    assert metadata_of(client_wheel).version == metadata_of(wheel).version
    client = requirements_of(client_wheel, "archive", "settle", *FRAMEWORKS)
    assert client.items() <= requirements_of(wheel, *FRAMEWORKS).items()
    assert not metadata_of(client_wheel).entry_points


def test_the_client_is_a_part_of_safepoint_that_imports_no_other_part(wheel, client_wheel):
    client, full = files_of(client_wheel), files_of(wheel)
    assert client.items() < full.items()
    left_out = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in full.keys() - client}
    assert "safepoint.pipeline" in left_out
    assert left_out.isdisjoint(imports_of(client_wheel))


def test_both_distributions_work_at_one_version_and_are_refused_at_two(wheel, client_wheel, tmp_path):
    def import_safepoint():
        return subprocess.run([sys.executable, "-c", "import safepoint"], cwd=tmp_path, capture_output=True, timeout=60)

    for each in wheel, client_wheel:
        shutil.unpack_archive(each, tmp_path, "zip")
    assert import_safepoint().returncode == 0
    (client,) = tmp_path.glob("safepoint_client-*.dist-info")
    client.rename(tmp_path / "safepoint_client-99.0.dist-info")
    assert b"and safepoint-client 99.0 are both installed" in import_safepoint().stderr
