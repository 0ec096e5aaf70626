"""Exports one span for every record of every tier. A batch is done only once the collector has its spans."""

import itertools
import secrets
import socket
from collections.abc import Sequence

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans
from opentelemetry.sdk.resources import HOST_NAME, SERVICE_NAME, OTELResourceDetector, Resource

from safepoint import metrics
from safepoint.core.errors import Unavailable
from safepoint.core.log.codec import read_record
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import Backend, Message, Topic
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.tracer.exporter import Exporter, PerhapsRefused, Refused
from safepoint.pipeline.tracer.otlp_settings import TracingSwitches, load_otlp_settings
from safepoint.pipeline.tracer.over_http import HttpExporter
from safepoint.pipeline.tracer.spans import add_span, set_value

Batch = list[tuple[Message, Record]]

PROBE_SPAN = "collector_probe"

_REASON_CHARACTERS_MAX = 300
_TRIES_IF_UNSURE = 3


def exporter_from_environment() -> Exporter | None:
    """Build the exporter that the OTEL_* variables ask for, or return None if they turn tracing off."""
    switches = TracingSwitches.load()
    if switches.sdk_disabled == "true" or switches.traces_exporter == "none":
        log.warning("OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns tracing off, so no span is exported")
        return None
    settings = load_otlp_settings()
    if settings.protocol == "grpc":
        from safepoint.pipeline.tracer.over_grpc import GrpcExporter  # gRPC is slow to load.

        return GrpcExporter(settings)
    return HttpExporter(settings)


class Tracer(Handler):
    name = "tracer"
    topics = (Topic.CHECKPOINTS, Topic.STEPS)

    def __init__(self, backend: Backend, exporter: Exporter | None) -> None:
        super().__init__(backend)
        self._exporter = exporter  # Without one the tracer only reads, so that it shows no lag.
        # Without a host, Jaeger takes each child that outlasts its parent for a sign of clock skew.
        defaults = {SERVICE_NAME: "safepoint", HOST_NAME: socket.gethostname()}
        self._resource = Resource.create(defaults).merge(OTELResourceDetector().detect())

    async def handle(self, messages: Sequence[Message]) -> None:
        parsed = await self.parse(messages, read_record) if self._exporter else []
        if self._exporter and (batch := [each for each in parsed if each[1].header.kind is not Kind.BUDGET]):
            await self._export(self._exporter, batch)

    async def _export(self, exporter: Exporter, batch: Batch, *, probed: bool = False) -> None:
        """Export a batch, in halves if it is refused, until each refused span is alone."""
        for tries in itertools.count(1):
            try:
                return await self._send(exporter, batch)
            except Refused as refused:
                # A span is blamed only if the collector takes another just after: an outage may begin at any moment.
                if len(batch) == 1 or not probed:
                    await self._probe(exporter)
                if len(batch) > 1:
                    break
                if tries == _TRIES_IF_UNSURE or not isinstance(refused, PerhapsRefused):
                    return await self._reject(batch, str(refused))
        await self._export(exporter, batch[: len(batch) // 2], probed=True)
        return await self._export(exporter, batch[len(batch) // 2 :], probed=True)

    async def _send(self, exporter: Exporter, batch: Batch) -> None:
        request, scope = self._new_request()
        for message, record in batch:
            add_span(scope, (message.key or b"").decode(), record)
        partial = await exporter.export(request)
        dropped, reason = max(partial.rejected_spans, 0), partial.error_message[:_REASON_CHARACTERS_MAX]
        if dropped >= len(batch):
            await self._reject(batch, f"the collector dropped it ({reason or 'no reason given'})")
            return
        metrics.SPANS.labels("exported").inc(len(batch) - dropped)
        if dropped:  # OTLP does not say which, and forbids sending them again.
            metrics.SPANS.labels("rejected").inc(dropped)
            log.error(
                "the collector dropped spans", dropped=dropped, sent=len(batch), why=reason, among=_offset_ranges(batch)
            )

    async def _probe(self, exporter: Exporter) -> None:
        """Raise `Unavailable` unless a plain span is taken. A collector that takes nothing must cause no dead letters.

        An empty request would not do: the OpenTelemetry Collector answers it without asking its backend.
        """
        request, scope = self._new_request()
        span = scope.spans.add(name=PROBE_SPAN, trace_id=secrets.token_bytes(16), span_id=secrets.token_bytes(8))
        span.start_time_unix_nano = span.end_time_unix_nano = self.backend.now() * 1000
        try:
            await exporter.export(request)
        except Refused as refused:
            raise Unavailable(
                f"Even for one plain span, {refused}. The spans wait in Kafka. "
                "See the collector's log, and check OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _COMPRESSION."
            ) from None

    async def _reject(self, batch: Batch, why: str) -> None:
        await self.dead_letter([(message, f"span_refused: {why}") for message, _ in batch])
        metrics.SPANS.labels("rejected").inc(len(batch))

    def _new_request(self) -> tuple[ExportTraceServiceRequest, ScopeSpans]:
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        for key, value in self._resource.attributes.items():
            set_value(resource_spans.resource.attributes.add(key=key).value, value)
        scope = resource_spans.scope_spans.add()
        scope.scope.name = "safepoint"
        return request, scope

    async def close(self) -> None:
        if self._exporter:
            await self._exporter.close()


def _offset_ranges(batch: Batch) -> str:
    """Describe where a batch is in the log, as in "checkpoints:3:120-180 steps:3:7-9"."""
    offsets: dict[str, list[int]] = {}
    for message, _ in batch:
        offsets.setdefault(f"{message.topic}:{message.partition}", []).append(message.offset)
    return " ".join(f"{partition}:{each[0]}-{each[-1]}" for partition, each in offsets.items())
