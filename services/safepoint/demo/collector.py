"""An OTLP/HTTP receiver on loopback, in a thread of this process. It keeps a few fields of each span."""

import contextlib
import sys
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from safepoint.demo.loopback import Request, serving


class Span(NamedTuple):
    name: str
    run: str
    tier: str
    subject: str  # The step, effect or field, if there is one.
    outcome: str
    trace_id: bytes
    span_id: bytes
    parent_span_id: bytes
    start_ns: int
    end_ns: int


class Collector:
    def __init__(self) -> None:
        self.url = ""
        # By the id of the checkpoint, so a redelivered span counts once. `deliveries` counts it every time.
        self.spans: dict[str, Span] = {}
        self.deliveries = 0

    @property
    def environment(self) -> dict[str, str]:
        """The variables that send a tracer's spans here, whatever else is set."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{self.url}/v1/traces",
            "no_proxy": "127.0.0.1",
        }

    def of_run(self, run_id: str) -> list[Span]:
        return sorted((span for span in self.spans.copy().values() if span.run == run_id), key=lambda s: s.end_ns)

    def answer(self, request: Request) -> tuple[HTTPStatus, bytes]:
        if (request.method, request.path) != ("POST", "/v1/traces"):
            return HTTPStatus.NOT_FOUND, b""
        try:
            export = ExportTraceServiceRequest.FromString(request.body)
        except DecodeError:
            return HTTPStatus.BAD_REQUEST, b""
        for resource in export.resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    self._keep(span)
        return HTTPStatus.OK, b""

    def _keep(self, span: trace_pb2.Span) -> None:
        attributes = {each.key: each.value.string_value for each in span.attributes}
        run, tier, subject, outcome = (
            sys.intern(attributes.get(f"safepoint.{key}", "")) for key in ("run.id", "tier", "name", "outcome")
        )
        self.deliveries += 1
        self.spans[attributes.get("safepoint.checkpoint.id", "")] = Span(
            sys.intern(span.name),
            run,
            tier,
            subject,
            outcome,
            span.trace_id,
            span.span_id,
            span.parent_span_id,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
        )


@contextlib.contextmanager
def running_collector() -> Iterator[Collector]:
    collector = Collector()
    with serving(collector.answer, "application/x-protobuf") as collector.url:
        yield collector
