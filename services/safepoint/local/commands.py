"""Runs a short-lived program, and explains its failure."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safepoint.core.errors import ConfigError


def plain_environment() -> dict[str, str]:
    """Return a minimal environment, so that PGPORT, JAVA_TOOL_OPTIONS or a locale cannot affect a server."""
    return {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C.UTF-8" if sys.platform == "linux" else "C"}


def run(
    task: str,
    command: Sequence[str | Path],
    *,
    advice: str,
    timeout_seconds: float = 120,
    stdin: str = "",
    **options: Any,
) -> str:
    """Run `command` and return its output. If it fails, the error reads "Could not <task>: <cause>. <advice>"."""
    options.setdefault("env", plain_environment())
    try:
        done = subprocess.run(
            command,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout_seconds,
            check=False,
            **options,
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"Could not {task} within {timeout_seconds:.0f} s. {advice}") from None
    except OSError as error:
        raise ConfigError(f"Could not {task}: {error}. {advice}") from None
    if done.returncode:
        raise ConfigError(f"Could not {task}: {cause_in(done.stdout)}. {advice}")
    return str(done.stdout)


def cause_in(output: str) -> str:
    """Return the line of a program's output that best explains its failure."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    blamed = [line for line in lines if any(word in line for word in ("ERROR", "FATAL", "PANIC", "error:"))]
    chosen = blamed[:1] or lines[-1:] or ["it printed nothing"]
    return chosen[0][:500].rstrip(".")
