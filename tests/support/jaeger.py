"""Real Jaeger, built once from source: no registry that the tests use has a release that takes OTLP."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import httpx2

from safepoint.local.commands import run
from safepoint.local.files import locked, make_directory
from safepoint.local.ports import free_ports
from safepoint.local.tools import Tools
from tests.support.waiting import until_sync

VERSION = "v1.75.0"
_PACKAGE = "github.com/jaegertracing/jaeger/cmd/all-in-one"
_BUILD_SECONDS_MAX = 3600
_LISTENERS = (
    "collector.otlp.http",
    "collector.otlp.grpc",
    "query.http-server",
    "admin.http",
    "query.grpc-server",
    "collector.grpc-server",
    "collector.http-server",
)


def program() -> Path:
    tools = Tools()
    directory = tools.directory / f"jaeger-{VERSION}"
    built = directory / "jaeger"
    make_directory(directory)
    with locked(directory / "build.lock", _BUILD_SECONDS_MAX):
        if not built.exists():
            go = shutil.which("go") or tools.extra("go-nocgo >=1.25") / "go"
            (directory / "go.mod").write_text("module jaeger\n")
            for arguments in (["get", "-tool", f"{_PACKAGE}@{VERSION}"], ["build", "-p", "1", "-o", "new", _PACKAGE]):
                run(
                    "build Jaeger",
                    ["nice", "-n", "19", go, "-C", directory, *arguments],
                    advice="It needs the Go module proxy.",
                    timeout_seconds=_BUILD_SECONDS_MAX,
                    env={**os.environ, "CGO_ENABLED": "0"},
                )
            (directory / "new").rename(built)
    return built


class Jaeger:
    def __init__(self, ports):
        http, grpc, self._query, self._admin = (f"http://127.0.0.1:{port}" for port in ports[:4])
        self.endpoints = {"http/protobuf": http, "grpc": grpc}

    def is_ready(self):
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(self._admin, trust_env=False).is_success

    def traces_of(self, run_id):
        """Each trace that has a span of the run, as the query API gives it."""
        search = {"service": "safepoint", "tag": f"safepoint.run.id:{run_id}"}
        return httpx2.get(f"{self._query}/api/traces", params=search, trust_env=False, timeout=60).json()["data"] or []

    def as_otlp(self, trace_id):
        """From the query API that Jaeger 2 is built on."""
        return httpx2.get(f"{self._query}/api/v3/traces/{trace_id}", trust_env=False).raise_for_status().text


@contextlib.contextmanager
def running_jaeger():
    command, ports = [program()], free_ports(len(_LISTENERS))
    command += [f"--{name}.host-port=127.0.0.1:{port}" for name, port in zip(_LISTENERS, ports, strict=True)]
    # Or it would send traces of itself to the default port.
    env = {"OTEL_TRACES_SAMPLER": "always_off"}
    with subprocess.Popen([*command, "--log-level=error"], env=env) as process:
        try:
            jaeger = Jaeger(ports)
            until_sync(jaeger.is_ready)
            yield jaeger
        finally:
            process.kill()


def parent_of(span):
    return next((each["spanID"] for each in span["references"] if each["refType"] == "CHILD_OF"), None)
