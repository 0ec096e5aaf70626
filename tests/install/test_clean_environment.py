"""safepoint as a stranger installs it: no checkout, no development packages and no servers of their own."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture
def home():
    # Not under tmp_path, which the user who runs Postgres for root could not enter.
    with tempfile.TemporaryDirectory(prefix="safepoint-install-") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture
def git_url(pytestconfig):
    """The last commit of this checkout, which pip clones as it would a remote one."""
    return f"safepoint @ git+{pytestconfig.rootpath.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_gets_its_servers_and_runs_the_demo(request, source, home, install):
    python = install(home / "venv", request.getfixturevalue(source))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SAFEPOINT_", "PYTHON"))}

    def run(*command):
        options = {"cwd": home, "env": environment | {"SAFEPOINT_HOME": str(home / "stack")}, "timeout": 900}
        done = subprocess.run(command, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    assert run(python, "-c", "import safepoint.apps.console.sign_in, safepoint.gateway.app") == ""
    try:
        story = run(home / "venv/bin/safepoint", "demo")
        assert "1 freeze, 1 order" in story
        assert not re.search("Warning|Traceback", story)
        assert "The local stack is still running" in story
        assert processes_within(home) == {"java", "postgres", "redis-server"}
    finally:
        run(home / "venv/bin/safepoint", "dev", "down")
    assert processes_within(home) == set()


def processes_within(directory):
    found = psutil.process_iter(["name", "cwd"])
    return {each.info["name"] for each in found if Path(each.info["cwd"] or "/").is_relative_to(directory)}
