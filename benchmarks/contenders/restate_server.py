"""Installs and runs one Restate node, on loopback and otherwise as it comes. It syncs its log to disk."""

import asyncio
import contextlib
import platform
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import Child, program
from benchmarks.timing import check
from safepoint.local import Stack
from safepoint.local.ports import HOST, free_ports

VERSION = "1.8.1"
_INSTALL_SECONDS = 600


class Server(NamedTuple):
    process: Child
    ingress: str
    admin: str


async def _install(stack: Stack) -> Path:
    """Return the server's program, from its makers' npm package."""
    folder = stack.tools.directory / f"restate-{VERSION}"
    build = f"restate-server-{sys.platform}-{'x64' if platform.machine() == 'x86_64' else 'arm64'}"
    found = folder / "node_modules/@restatedev" / build / "bin/restate-server"
    if not found.exists():
        npm = Path(shutil.which("npm") or await asyncio.to_thread(stack.tools.extra, "nodejs") / "npm")
        arguments = ["install", "--ignore-scripts", "--prefix", folder, f"@restatedev/restate-server@{VERSION}"]
        async with program(npm, *arguments, environment={}, path=npm.parent) as installer:
            await asyncio.wait_for(installer.process.wait(), _INSTALL_SECONDS)
            check(found.exists(), f"npm installs Restate's server. It said: {installer.output()[-2000:]}")
    return found


@contextlib.asynccontextmanager
async def restate_server(stack: Stack) -> AsyncIterator[Server]:
    server, (fabric, ingress, admin) = await _install(stack), free_ports(3)
    environment = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_INGRESS__BIND_ADDRESS": f"{HOST}:{ingress}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"{HOST}:{admin}",
        "RESTATE_LOG_FILTER": "warn",
        "no_proxy": HOST,
    }
    # Beside Kafka's and Postgres's data, so that all three sync the same disk.
    with tempfile.TemporaryDirectory(dir=stack.directory) as data:
        addresses = ["--listen-mode", "tcp", "--bind-ip", HOST, "--advertised-host", HOST, "--bind-port", str(fabric)]
        async with program(server, *addresses, "--base-dir", data, environment=environment) as process:
            yield Server(process, f"http://{HOST}:{ingress}", f"http://{HOST}:{admin}")
