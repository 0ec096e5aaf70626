"""The small HTTP server under the stand-in bank and the collector."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_STALLED_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


Answer = Callable[[Request], tuple[HTTPStatus, bytes]]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def serving(answer: Answer, content_type: str) -> Iterator[str]:
    """Serve on a free loopback port, and yield the URL. `answer` gets one request at a time."""
    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # Callers are killed on purpose.
                super().handle()

        def handle_one_request(self) -> None:
            """Let a connection be idle for as long as its client likes, but not in the middle of a request."""
            self.connection.settimeout(None)
            self.rfile.peek(1)  # type: ignore[attr-defined]
            self.connection.settimeout(_STALLED_SECONDS)
            super().handle_one_request()

        def respond(self) -> None:
            size = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(size)) < size:
                raise ConnectionResetError
            with one_at_a_time:
                status, reply = answer(Request(self.command, self.path, self.headers, body))
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = respond

        def log_message(self, format: str, *args: Any) -> None:
            """Requests are not logged."""

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
