"""The installed programs. One install serves any number of stacks."""

import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from rich.console import Console

from safepoint.core.errors import ConfigError
from safepoint.local import java
from safepoint.local.commands import run
from safepoint.local.files import locked, make_directory
from safepoint.settings import default_home

_INSTALL_SECONDS_MAX = 900
_MARKER = ".installed"
_ADVICE = "If the network or a proxy is the cause, put that right and try again: what is already installed is kept."


class Tools:
    """The servers' programs. Each method installs what it returns, the first time that it is called."""

    def __init__(self, directory: Path | str | None = None) -> None:
        self.directory = Path(directory).absolute() if directory else default_home() / "tools"

    def install(self) -> None:
        """Install everything that a stack needs."""
        self.servers()
        self.kafka_libs()
        self.java()

    def servers(self) -> Path:
        """Return the directory that holds the Redis and Postgres programs."""
        return self._conda("servers", "Redis and Postgres", "redis-server 8.*", "postgresql 18.*") / "bin"

    def extra(self, *specs: str) -> Path:
        """Install other conda-forge packages, such as "valkey-server", apart, and return their `bin` directory."""
        label = re.sub(r"\W+", "-", specs[0]).strip("-")[:24]
        digest = hashlib.sha256("\n".join(specs).encode()).hexdigest()[:8]
        return self._conda(f"{label}-{digest}", ", ".join(specs), *specs) / "bin"

    def java(self) -> Path:
        return self._java_home / "bin" / "java"

    def kafka_libs(self) -> Path:
        """Return the directory that holds Kafka's jars."""
        target = self.directory / f"kafka-{java.KAFKA_VERSION}"
        if not _is_installed(target, java.KAFKA_VERSION):
            home = self._java_home
            maven = java.maven_on_path(home) or self._java_prefix() / "bin" / "mvn"
            downloaded = home.is_relative_to(self.directory)
            self._install(
                target,
                java.KAFKA_VERSION,
                f"Apache Kafka {java.KAFKA_VERSION} from Maven Central",
                lambda lock: java.fetch_kafka(
                    target, maven=maven, java_home=home, use_python_trust=downloaded, advice=_ADVICE, lock=lock
                ),
            )
        return target / "libs"

    @cached_property
    def _java_home(self) -> Path:
        return java.java_home_on_path() or self._java_prefix() / "lib" / "jvm"

    def _java_prefix(self) -> Path:
        return self._conda("java", "Java and Maven", "openjdk 21.*", "maven 3.*")

    def _conda(self, name: str, title: str, *specs: str) -> Path:
        prefix = self.directory / name
        installer = Path(__file__).with_name("conda_install.py")
        self._install(
            prefix,
            # Conda packages have their prefix written into them, so a moved install must be made again.
            "\n".join([str(prefix.resolve()), *specs]),
            f"{title} from conda-forge",
            lambda lock: run(
                f"install {title} from conda-forge",
                [sys.executable, "-P", installer, prefix, self.directory / "cache", *specs],
                advice=_ADVICE,
                timeout_seconds=_INSTALL_SECONDS_MAX,
                env=os.environ,
                umask=0o022,
                pass_fds=[lock],
            ),
        )
        return prefix

    def _install(self, target: Path, recipe: str, title: str, fill: Callable[[int], object]) -> None:
        """Fill `target` once. The marker is written last, so whatever lacks it is thrown away and made again."""
        if _is_installed(target, recipe):
            return
        make_directory(self.directory)
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        console.print(f"Installing {title} (once) ...")
        started = time.monotonic()
        with console.status("downloading"), locked(self.directory / "install.lock", 2 * _INSTALL_SECONDS_MAX) as lock:
            if not _is_installed(target, recipe):
                _start_empty(target)
                fill(lock)
                (target / _MARKER).write_bytes(os.fsencode(recipe))
        console.print(f"  done in {time.monotonic() - started:.0f} s")


def _start_empty(target: Path) -> None:
    """Delete only what an earlier install began: SAFEPOINT_HOME may have been pointed at someone's own files."""
    begun = target.with_name(f".{target.name}.begun")
    if target.exists() and not begun.exists() and not (target / _MARKER).exists():
        raise ConfigError(f"{target} was not made by safepoint. Set SAFEPOINT_HOME to a directory of its own.")
    begun.touch()
    shutil.rmtree(target, ignore_errors=True)
    make_directory(target)


def _is_installed(target: Path, recipe: str) -> bool:
    try:
        return (target / _MARKER).read_bytes() == os.fsencode(recipe)
    except OSError:
        return False
