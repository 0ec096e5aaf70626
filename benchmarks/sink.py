"""A loopback collector and webhook receiver. It counts what is posted to each path, and a GET reads the count."""

import threading
from collections import Counter
from http import HTTPStatus

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from safepoint.tools.demo.collector import Receiver
from safepoint.tools.demo.loopback import Request


class _Sink(Receiver):
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def answer(self, request: Request) -> tuple[HTTPStatus, bytes]:
        if request.method == "GET":
            return HTTPStatus.OK, b"%d" % self._counts[request.path]
        if request.path.endswith("/handoffs"):
            self._counts[request.path] += 1
            return HTTPStatus.OK, b""
        return super().answer(request)

    def take(self, export: ExportTraceServiceRequest, request: Request) -> tuple[HTTPStatus, bytes]:
        scopes = (scope for resource in export.resource_spans for scope in resource.scope_spans)
        self._counts[request.path] += sum(len(scope.spans) for scope in scopes)
        return HTTPStatus.OK, b""


if __name__ == "__main__":
    with _Sink().running() as sink:
        print(sink.url, flush=True)
        threading.Event().wait()
