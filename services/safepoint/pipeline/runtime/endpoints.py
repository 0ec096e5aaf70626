"""Serves /healthz, /readyz and /metrics from threads, so that they answer while the event loop is stuck."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import orjson
from prometheus_client import MetricsHandler

from safepoint.pipeline.runtime.health import Health

_CONNECTIONS_MAX = 32
_POLL_SECONDS = 0.1
_REQUEST_SECONDS = 10  # For the whole request and its response. A timeout on each read would let a client trickle.


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _CONNECTIONS_MAX

    def __init__(self, host: str, port: int, health: Health) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.health = health
        self._deadlines: dict[socket.socket, float] = {}  # Of each open connection, oldest first.
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Make room by closing the oldest connection, so that stalled clients cannot keep a probe out."""
        for oldest in list(self._deadlines)[: -_CONNECTIONS_MAX + 1]:
            self._cut(oldest)
        self._deadlines[request] = time.monotonic() + _REQUEST_SECONDS
        return True

    def service_actions(self) -> None:
        for connection, deadline in self._deadlines.copy().items():
            if deadline < time.monotonic():
                self._cut(connection)

    def _cut(self, connection: socket.socket) -> None:
        self._deadlines.pop(connection, None)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # The prober gave up.
                super().finish_request(request, client_address)
        finally:
            self._deadlines.pop(request, None)


class _Handler(MetricsHandler):
    server: _Server

    def do_GET(self) -> None:
        path, health = urlsplit(self.path).path, self.server.health
        if path == "/metrics":
            super().do_GET()
        elif path in ("/healthz", "/readyz"):
            problems = health.why_dead() if path == "/healthz" else health.why_unready()
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(orjson.dumps({"ok": not problems, "problems": problems}) + b"\n")
        else:
            self.send_error(HTTPStatus.NOT_FOUND, explain="This port has /healthz, /readyz and /metrics")


@contextlib.contextmanager
def serving_endpoints(host: str, port: int, health: Health) -> Iterator[int]:
    """Serve the endpoints during the block, and yield their port. Raises OSError if the port cannot be opened."""
    with _Server(host, port, health) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), name="monitoring", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
