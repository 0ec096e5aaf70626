"""Programs that some tests need, from Debian."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

_APT_SECONDS = 280
# Debian's packages ask this script before they start their service.
_SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")


def debian_program(name: str, package: str) -> Path:
    """The program `name`. Root installs `package` if it is missing; others skip the test, or fail it in CI."""
    if found := _find(name):
        return found
    problem = "Only root can install it, with apt-get."
    if os.geteuid() == 0 and shutil.which("apt-get"):
        with FileLock(Path(tempfile.gettempdir()) / "safepoint-tests-apt.lock", timeout=2 * _APT_SECONDS):
            problem = "" if _find(name) else _install(package)
        if found := _find(name):
            return found
    reason = f"This test needs `{name}` on PATH (Debian: `apt-get install {package}`). {problem}"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _find(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return Path(found) if found else None


def _install(package):
    """What went wrong, if anything."""
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=120"]
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    with _no_services_started():
        for step in (["update"], ["install", "-y", "--no-install-recommends", package]):
            done = subprocess.run([*apt, *step], env=environment, capture_output=True, text=True, timeout=_APT_SECONDS)
            if done.returncode:
                return f"`apt-get {step[0]}` failed: {done.stderr.strip()[-500:]}"
    return ""


@contextmanager
def _no_services_started():
    if _SERVICE_POLICY.exists():  # The machine's own policy stands. Debian's container images forbid all starts.
        yield
        return
    _SERVICE_POLICY.write_text("#!/bin/sh\nexit 101\n")
    try:
        _SERVICE_POLICY.chmod(0o755)
        yield
    finally:
        _SERVICE_POLICY.unlink()
