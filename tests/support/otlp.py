"""A collector that a test can make hang or refuse."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector:
    def __init__(self):
        self.url = ""
        self.spans = {}
        self.requests = 0
        self.status_for = lambda spans: 200
        self.answering = threading.Event()
        self.answering.set()


@contextlib.contextmanager
def collector():
    state = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans = request.resource_spans[0].scope_spans[0].spans
            state.requests += 1
            state.answering.wait(60)
            status = state.status_for(spans) if self.path == "/v1/traces" else 404
            if status == 200:
                state.spans.update({span.span_id: span for span in spans})
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            state.answering.set()
            server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
