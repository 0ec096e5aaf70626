"""An OTLP/HTTP receiver on loopback, in a thread of this process. The tests and benchmarks use it too."""

import contextlib
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple, Self

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from safepoint.testing.spans import spans_in
from safepoint.tools.demo.loopback import Request, serving

_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


class Span(NamedTuple):
    name: str
    run: str
    tier: str
    subject: str  # The step, effect or field, if there is one.
    outcome: str
    span_id: bytes
    parent_span_id: bytes
    start_ns: int
    end_ns: int
    failed: bool


class Receiver(ABC):
    url = ""

    @abstractmethod
    def take(self, export: ExportTraceServiceRequest, request: Request) -> tuple[HTTPStatus, bytes]: ...

    def answer(self, request: Request) -> tuple[HTTPStatus, bytes]:
        if request.method != "POST" or not request.path.endswith("/v1/traces"):
            return HTTPStatus.NOT_FOUND, b""
        try:
            body = request.body
            if "Content-Encoding" in request.headers:
                body = zlib.decompress(body, _GZIP_OR_DEFLATE)
            export = ExportTraceServiceRequest.FromString(body)
        except (DecodeError, zlib.error):
            return HTTPStatus.BAD_REQUEST, b""
        return self.take(export, request)

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        with serving(self.answer, "application/x-protobuf") as self.url:
            yield self

    @property
    def environment(self) -> dict[str, str]:
        """The variables that send a tracer's spans here, whatever else is set."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{self.url}/v1/traces",
            "no_proxy": "127.0.0.1",
        }


class Collector(Receiver):
    """Keeps a few fields of each span."""

    def __init__(self) -> None:
        # By the id of the checkpoint, so a redelivered span counts once.
        self.spans: dict[str, Span] = {}

    def of_run(self, run_id: str) -> list[Span]:
        return sorted((span for span in self.spans.copy().values() if span.run == run_id), key=lambda s: s.end_ns)

    def take(self, export: ExportTraceServiceRequest, request: Request) -> tuple[HTTPStatus, bytes]:
        for span in spans_in(export):
            self._keep(span)
        return HTTPStatus.OK, b""

    def _keep(self, span: trace_pb2.Span) -> None:
        attributes = {each.key: each.value.string_value for each in span.attributes}
        run, tier, subject, outcome = (
            sys.intern(attributes.get(f"safepoint.{key}", "")) for key in ("run.id", "tier", "name", "outcome")
        )
        self.spans[attributes.get("safepoint.checkpoint.id", "")] = Span(
            sys.intern(span.name),
            run,
            tier,
            subject,
            outcome,
            span.span_id,
            span.parent_span_id,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        )


def running_collector() -> contextlib.AbstractContextManager[Collector]:
    return Collector().running()
