"""`safepoint dev`."""

import asyncio
import json
import shlex

import pytest
from typer.testing import CliRunner

from safepoint.adapters.kafka.markers import read_declared
from safepoint.admin.migrate import migrate
from safepoint.cli import dev as dev_command
from safepoint.cli.dev import app
from safepoint.core.errors import ConfigError
from tests.privacy.common import key, with_keys


def dev(home, *arguments: str) -> str:
    result = CliRunner().invoke(app, arguments, env={"SAFEPOINT_HOME": str(home)}, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_before_the_first_up_nothing_is_created(tmp_path):
    home = tmp_path / "home"
    assert json.loads(dev(home, "status", "--json"))["up"] is False
    assert "down" in dev(home, "down")
    with pytest.raises(ConfigError, match="safepoint dev up"):
        dev(home, "env")
    assert not home.exists()


def test_status_and_env_describe_the_running_stack(stack):
    home = stack.directory
    if not (home / "tools").exists():
        (home / "tools").symlink_to(stack.tools.directory)
    status = json.loads(dev(home, "status", "--json"))
    assert status["up"] is True
    assert [each["pid"] for each in status["servers"]] == [server.pid for server in stack.servers]
    exports = [shlex.split(line) for line in dev(home, "env").splitlines()]
    assert exports == [["export", f"{name}={value}"] for name, value in stack.environment().items()]
    assert json.loads(dev(home, "env", "--json")) == stack.environment()


def test_env_does_not_overwrite_the_callers_own_key(stack, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_ENCRYPTION_KEYS", key("mine"))
    assert "SAFEPOINT_ENCRYPTION_KEYS" not in dev(stack.directory, "env")


@pytest.mark.parametrize("own", ["off", key("mine")], ids=["plain", "its own key"])
async def test_up_encrypts_an_existing_namespace_unless_it_has_another_key(stack, settings, monkeypatch, own):
    await migrate(with_keys(settings, own), sync=False)
    monkeypatch.setattr(dev_command, "_stack", lambda: stack)
    monkeypatch.setenv("SAFEPOINT_NAMESPACE", settings.namespace)
    await asyncio.to_thread(dev, stack.directory, "up")
    (label,) = (await read_declared(settings)).labels
    assert label.startswith("local-" if own == "off" else "mine.")
