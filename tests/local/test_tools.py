"""Installing, with stand-ins for Java, Maven and the network."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safepoint.core.errors import ConfigError
from safepoint.local import Tools
from safepoint.local.java import java_home_on_path, maven_on_path


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")

    def put(name: str, script: str) -> None:
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)

    return put


def java(version: str) -> str:
    return f"echo 'java.home = /opt/some jdk'; echo 'java.specification.version = {version}'"


def maven(download: str, version: str = "3.9.9") -> str:
    return f'case "$*" in *--version*) echo "Apache Maven {version}";; *) {download};; esac'


@pytest.mark.parametrize(
    ("script", "home"), [(java("17"), Path("/opt/some jdk")), (java("11"), None), (java("1.8"), None), ("exit 1", None)]
)
def test_java_on_the_path_is_used_only_if_new_enough(put_on_path, script, home):
    put_on_path("java", script)
    assert java_home_on_path() == home


def test_an_old_maven_is_passed_over(put_on_path):
    put_on_path("mvn", maven("exit 1", version="3.5.4"))
    assert maven_on_path(Path("/opt/some jdk")) is None


def test_a_failed_install_is_explained_then_made_afresh_once(put_on_path, tmp_path, capsys):
    put_on_path("java", java("21"))
    put_on_path("mvn", maven("mkdir libs; touch libs/half.jar; echo '[ERROR] Could not transfer'; exit 1"))
    with pytest.raises(ConfigError, match=r"download Apache Kafka.*Could not transfer.*network"):
        Tools(tmp_path / "tools").kafka_libs()

    put_on_path("mvn", maven(f"mkdir libs; touch libs/whole.jar; echo call >> '{tmp_path}/calls'"))
    with ThreadPoolExecutor(4) as pool:
        [libs] = set(pool.map(lambda _: Tools(tmp_path / "tools").kafka_libs(), range(4)))
    assert [jar.name for jar in libs.iterdir()] == ["whole.jar"]
    assert (tmp_path / "calls").read_text() == "call\n"
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Installing Apache Kafka" in printed.err


def test_a_missing_network_says_what_to_do(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        with pytest.raises(ConfigError, match=r"install Redis and Postgres.*network or a proxy"):
            Tools(tmp_path).servers()


def test_a_directory_that_is_not_ours_is_never_emptied(tmp_path):
    (tmp_path / "servers").mkdir()
    (tmp_path / "servers" / "notes.txt").touch()
    with pytest.raises(ConfigError, match="not made by safepoint"):
        Tools(tmp_path).servers()
    assert (tmp_path / "servers" / "notes.txt").exists()
