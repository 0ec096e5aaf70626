"""An in-memory collector for the tracer's spans."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
)
from opentelemetry.proto.trace.v1 import trace_pb2


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    attributes: dict[str, Any]
    trace_id: str
    span_id: str
    parent_id: str | None
    links: tuple[tuple[str, str], ...]  # Each a trace's id and a span's.
    failed: bool
    started_ns: int
    ended_ns: int


def spans_in(request: ExportTraceServiceRequest) -> Iterator[trace_pb2.Span]:
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            yield from scope.spans


def attributes_of(span: trace_pb2.Span) -> dict[str, Any]:
    return {each.key: value for each in span.attributes for _, value in each.value.ListFields()}


class Collector:
    def __init__(self) -> None:
        self.spans: dict[str, Span] = {}  # By checkpoint, so that one that is delivered twice counts once.

    async def export(self, request: ExportTraceServiceRequest) -> ExportTracePartialSuccess:
        for span in spans_in(request):
            attributes = attributes_of(span)
            self.spans[attributes["safepoint.checkpoint.id"]] = Span(
                span.name,
                attributes,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex() or None,
                tuple((link.trace_id.hex(), link.span_id.hex()) for link in span.links),
                span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
            )
        return ExportTracePartialSuccess()

    async def close(self) -> None:
        """There is no connection to close."""
