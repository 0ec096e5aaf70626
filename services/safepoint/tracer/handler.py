"""One span for every record of every tier. A batch is done only once the collector has it."""

from collections.abc import Sequence

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource

from safepoint.core.codec import read_record
from safepoint.core.events import Record
from safepoint.core.ports import Backend, Message, Topic
from safepoint.runtime.handler import Handler
from safepoint.runtime.logs import log
from safepoint.tracer.exporter import Exporter, Refused
from safepoint.tracer.spans import add_span, set_value


class Tracer(Handler):
    name = "tracer"
    topics = (Topic.CHECKPOINTS, Topic.STEPS)

    def __init__(self, backend: Backend, exporter: Exporter) -> None:
        super().__init__(backend)
        self._exporter = exporter
        self._resource = Resource.create({SERVICE_NAME: "safepoint"}).merge(OTELResourceDetector().detect())

    async def handle(self, messages: Sequence[Message]) -> None:
        if records := await self.parse(messages, read_record):
            await self._export(records)

    async def _export(self, records: list[tuple[Message, Record]]) -> None:
        try:
            dropped = await self._exporter.export(self._request(records))
        except Refused as refused:
            if len(records) == 1:
                await self.dead_letter([(records[0][0], f"span_refused: {refused}")])
            else:
                await self._export(records[: len(records) // 2])
                await self._export(records[len(records) // 2 :])
            return
        if dropped:  # OTLP does not say which, and forbids sending them again.
            log.error("the collector dropped spans", dropped=dropped, sent=len(records))

    def _request(self, records: list[tuple[Message, Record]]) -> ExportTraceServiceRequest:
        request = ExportTraceServiceRequest()
        resource_spans = request.resource_spans.add()
        for key, value in self._resource.attributes.items():
            set_value(resource_spans.resource.attributes.add(key=key).value, value)
        scope = resource_spans.scope_spans.add()
        scope.scope.name = "safepoint"
        for message, record in records:
            add_span(scope, (message.key or b"").decode(), record)
        return request

    async def close(self) -> None:
        await self._exporter.close()
