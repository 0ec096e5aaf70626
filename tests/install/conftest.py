import sys

import pytest
from hatchling.builders.wheel import WheelBuilder

from infra.build_client import build_client
from tests.support.tools import output_of


@pytest.fixture(scope="session")
def wheel(pytestconfig, tmp_path_factory):
    (path,) = WheelBuilder(str(pytestconfig.rootpath)).build(
        directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"]
    )
    return path


@pytest.fixture(scope="session")
def client_wheel(tmp_path_factory):
    return build_client(tmp_path_factory.mktemp("dist"))


@pytest.fixture
def install(pytestconfig, monkeypatch):
    """`install(directory, *arguments)` runs `pip install` in a virtual environment there, and returns its Python."""
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def install(directory, *arguments):
        python = directory / "bin/python"
        if not python.exists():
            output_of(sys.executable, "-m", "venv", directory)
        output_of("sh", pytestconfig.rootpath / ".ci/install", python, *arguments, cwd=directory, timeout=600)
        return python

    return install
