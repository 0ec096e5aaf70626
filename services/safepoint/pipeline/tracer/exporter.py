"""What our span exporters share. OpenTelemetry's cannot tell a refusal from an outage, and hide a partial refusal."""

from typing import Protocol
from urllib.parse import SplitResult, urlsplit

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from safepoint.core.errors import ConfigError, Unavailable

# How gRPC tells a message that is too large from a call to slow down. Both have one code, which HTTP gives as 429.
TOO_LARGE = "larger than max"


class Refused(Exception):
    """The collector says that it will never take this request as it is."""


class PerhapsRefused(Refused):
    """The collector answered that it failed, which it does both for an outage behind it and for a refusal.

    The OpenTelemetry Collector turns each status that it has no name for into this: its backend's 413, and its 500.
    """


class Exporter(Protocol):
    async def export(self, request: otlp.ExportTraceServiceRequest) -> otlp.ExportTracePartialSuccess:
        """Send spans, and return what the collector says that it dropped. Raises `Refused` or `Unavailable`."""

    async def close(self) -> None: ...


def split_endpoint(url: str, example: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ConfigError(f"OTEL_EXPORTER_OTLP_ENDPOINT must be a URL, such as {example}.")


def collector_unavailable(endpoint: SplitResult, why: str) -> Unavailable:
    return Unavailable(
        f"The collector at {endpoint.netloc.rpartition('@')[2]} did not take the spans ({why}). They wait in Kafka. "
        "Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_PROTOCOL. "
        "If you have no collector and want no traces, set OTEL_TRACES_EXPORTER=none."
    )
