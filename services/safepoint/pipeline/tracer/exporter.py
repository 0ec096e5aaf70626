"""Where spans go. OpenTelemetry's own exporters cannot tell a refusal from an outage, and hide a partial one."""

from typing import Protocol
from urllib.parse import SplitResult, urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
)

from safepoint.core.errors import ConfigError, Unavailable
from safepoint.pipeline.runtime.logs import log
from safepoint.pipeline.tracer.otlp_settings import load_otlp_settings, tracing_is_off


class Refused(Exception):
    """The collector will never take this request as it is."""


class Exporter(Protocol):
    async def export(self, request: ExportTraceServiceRequest) -> ExportTracePartialSuccess:
        """Returns what the collector says that it dropped. Raises `Refused` or `Unavailable`."""

    async def close(self) -> None: ...


def exporter_from_environment() -> Exporter | None:
    """None if tracing is turned off."""
    if tracing_is_off():
        log.warning("OTEL_SDK_DISABLED or OTEL_TRACES_EXPORTER turns tracing off, so no span is exported")
        return None
    settings = load_otlp_settings()
    if settings.protocol == "grpc":
        from safepoint.pipeline.tracer.over_grpc import GrpcExporter

        return GrpcExporter(settings)
    from safepoint.pipeline.tracer.over_http import HttpExporter

    return HttpExporter(settings)


def split_endpoint(url: str, example: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ConfigError(f"OTEL_EXPORTER_OTLP_ENDPOINT must be a URL, such as {example}.")


def not_taken(endpoint: SplitResult, why: str) -> Unavailable:
    return Unavailable(
        f"The collector at {endpoint.netloc.rpartition('@')[2]} did not take the spans ({why}). They wait in Kafka. "
        "Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_PROTOCOL. "
        "If you have no collector and want no traces, set OTEL_TRACES_EXPORTER=none."
    )
