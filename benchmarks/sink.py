"""A loopback collector and webhook receiver. It counts what is posted to each path, and a GET reads the count."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_counts: Counter[str] = Counter()
_counting = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body, count = self.rfile.read(int(self.headers["content-length"])), 1
        if self.path.endswith("/v1/traces"):
            resources = ExportTraceServiceRequest.FromString(body).resource_spans
            count = sum(len(scope.spans) for resource in resources for scope in resource.scope_spans)
        with _counting:
            _counts[self.path] += count
        self._reply(b"")

    def do_GET(self) -> None:
        self._reply(b"%d" % _counts[self.path])

    def _reply(self, body: bytes) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), _Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
