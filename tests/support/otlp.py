"""A collector that a test can make hang, refuse, or drop part of a batch."""

import contextlib
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from safepoint.testing.spans import spans_in
from safepoint.tools.demo.collector import Receiver


class Collector(Receiver):
    def __init__(self):
        self.spans = {}
        self.requests = 0
        self.last_export = self.last_request = None
        self.status_for = lambda spans: 200
        self.drops = lambda span: False
        self.answering = threading.Event()
        self.answering.set()

    def take(self, export, request):
        self.last_export, self.last_request = export, request
        self.requests += 1
        self.answering.wait(60)
        spans, response = list(spans_in(export)), ExportTraceServiceResponse()
        if (status := self.status_for(spans)) == 200:
            self.spans.update({span.span_id: span for span in spans if not self.drops(span)})
            if dropped := sum(map(self.drops, spans)):
                response.partial_success.rejected_spans = dropped
                response.partial_success.error_message = "over quota"
        return status, response.SerializeToString()


@contextlib.contextmanager
def collector():
    with Collector().running() as running:
        try:
            yield running
        finally:
            running.answering.set()
