"""A collector in memory."""

from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    attributes: dict[str, Any]
    trace_id: str
    span_id: str
    failed: bool
    ended_ns: int


class Collector:
    def __init__(self) -> None:
        self.spans: dict[str, Span] = {}  # By checkpoint, so that one that is delivered twice counts once.

    async def export(self, request: ExportTraceServiceRequest) -> int:
        scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
        for span in (span for scope in scopes for span in scope.spans):
            attributes = {each.key: value for each in span.attributes for _, value in each.value.ListFields()}
            failed = span.status.code == Status.STATUS_CODE_ERROR
            self.spans[attributes["safepoint.checkpoint.id"]] = Span(
                span.name, attributes, span.trace_id.hex(), span.span_id.hex(), failed, span.end_time_unix_nano
            )
        return 0

    async def close(self) -> None:
        """There is no connection to close."""
