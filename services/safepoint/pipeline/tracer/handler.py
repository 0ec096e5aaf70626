"""Exports one span for every record of every tier. A batch is done only once the collector has its spans."""

import socket
from collections.abc import Sequence

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import HOST_NAME, SERVICE_NAME, OTELResourceDetector, Resource

from safepoint import metrics
from safepoint.core.errors import Unavailable
from safepoint.core.log.codec import read_record
from safepoint.core.log.records import Kind, Record
from safepoint.core.ports import Backend, Message, Topic
from safepoint.pipeline.runtime.handler import Handler
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.tracer.exporter import Exporter, Refused
from safepoint.pipeline.tracer.otlp_settings import TracingSwitches, load_otlp_settings
from safepoint.pipeline.tracer.over_http import HttpExporter
from safepoint.pipeline.tracer.spans import add_span, set_value

Batch = list[tuple[Message, Record]]

_REASON_CHARACTERS_MAX = 300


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
        try:
            partial = await exporter.export(self._request(batch))
        except Refused as refused:
            if not probed:
                await self._probe(exporter)
            if len(batch) == 1:
                await self._reject(batch, str(refused))
            else:
                await self._export(exporter, batch[: len(batch) // 2], probed=True)
                await self._export(exporter, batch[len(batch) // 2 :], probed=True)
            return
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
        """Send an empty request. A wrong port or proxy refuses everything, and must not cause dead letters."""
        try:
            await exporter.export(self._request([]))
        except Refused as refused:
            raise Unavailable(
                f"Even with no spans, {refused}. They wait in Kafka. "
                "Check OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _COMPRESSION."
            ) from None

    async def _reject(self, batch: Batch, why: str) -> None:
        await self.dead_letter([(message, f"span_refused: {why}") for message, _ in batch])
        metrics.SPANS.labels("rejected").inc(len(batch))

    def _request(self, batch: Batch) -> ExportTraceServiceRequest:
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        for key, value in self._resource.attributes.items():
            set_value(resource_spans.resource.attributes.add(key=key).value, value)
        scope = resource_spans.scope_spans.add()
        scope.scope.name = "safepoint"
        for message, record in batch:
            add_span(scope, (message.key or b"").decode(), record)
        return request

    async def close(self) -> None:
        if self._exporter:
            await self._exporter.close()


def _offset_ranges(batch: Batch) -> str:
    """Describe where a batch is in the log, as in "checkpoints:3:120-180 steps:3:7-9"."""
    offsets: dict[str, list[int]] = {}
    for message, _ in batch:
        offsets.setdefault(f"{message.topic}:{message.partition}", []).append(message.offset)
    return " ".join(f"{partition}:{each[0]}-{each[-1]}" for partition, each in offsets.items())
