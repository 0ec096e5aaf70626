"""OTLP over gRPC."""

import functools
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from safepoint.pipeline.tracer.exporter import Refused, not_taken, split_endpoint
from safepoint.pipeline.tracer.otlp_settings import OtlpSettings

_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
# gRPC would otherwise wait up to two minutes before it tries a collector that has come back.
_OPTIONS = [("grpc.max_reconnect_backoff_ms", 2000)]


class GrpcExporter:
    def __init__(self, settings: OtlpSettings) -> None:
        url = settings.endpoint or ""
        if "://" not in url:
            url = f"{'http' if settings.insecure else 'https'}://{url}"
        self._endpoint = split_endpoint(url, "http://localhost:4317")
        self._settings = settings
        self._metadata = tuple(settings.header_values.items())
        settings.tls()  # gRPC would only fail each call, without saying which file is wrong.

    @functools.cached_property
    def _channel(self) -> Any:
        """Made on first use, as it belongs to the running event loop."""
        settings, target = self._settings, self._endpoint.netloc.rpartition("@")[2]
        compression = _COMPRESSIONS[settings.compression]
        if self._endpoint.scheme == "http":
            return grpc.aio.insecure_channel(target, _OPTIONS, compression)
        files = (settings.certificate, settings.client_key, settings.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(each and each.read_bytes() for each in files))
        return grpc.aio.secure_channel(target, credentials, _OPTIONS, compression)

    async def export(self, request: ExportTraceServiceRequest) -> ExportTracePartialSuccess:
        stub = TraceServiceStub(self._channel)  # type: ignore[no-untyped-call]
        try:
            response = await stub.Export(request, metadata=self._metadata, timeout=self._settings.timeout_seconds)
        except grpc.aio.AioRpcError as error:
            code = error.code()
            # The same code also means "slow down".
            too_large = code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in (error.details() or "")
            if too_large or code is grpc.StatusCode.INVALID_ARGUMENT:
                raise Refused(f"the collector answered {code.name}") from None
            raise not_taken(self._endpoint, code.name) from None
        dropped: ExportTracePartialSuccess = response.partial_success
        return dropped

    async def close(self) -> None:
        await self._channel.close()
