"""Exports spans by OTLP over gRPC."""

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from safepoint.pipeline.tracer.exporter import TOO_LARGE, PerhapsRefused, Refused, collector_unavailable, split_endpoint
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
        self._timeout_seconds = settings.timeout_seconds
        self._metadata = tuple(settings.header_values.items())
        settings.tls()  # gRPC would only fail each call, without saying which file is wrong.
        target, compression = self._endpoint.netloc.rpartition("@")[2], _COMPRESSIONS[settings.compression]
        if self._endpoint.scheme == "http":
            self._channel = grpc.aio.insecure_channel(target, _OPTIONS, compression)
        else:
            files = (settings.certificate, settings.client_key, settings.client_certificate)
            credentials = grpc.ssl_channel_credentials(*(each and each.read_bytes() for each in files))
            self._channel = grpc.aio.secure_channel(target, credentials, _OPTIONS, compression)

    async def export(self, request: otlp.ExportTraceServiceRequest) -> otlp.ExportTracePartialSuccess:
        stub = TraceServiceStub(self._channel)  # type: ignore[no-untyped-call]
        try:
            response = await stub.Export(request, metadata=self._metadata, timeout=self._timeout_seconds)
        except grpc.aio.AioRpcError as error:
            code = error.code()
            too_large = code is grpc.StatusCode.RESOURCE_EXHAUSTED and TOO_LARGE in (error.details() or "")
            if too_large or code is grpc.StatusCode.INVALID_ARGUMENT:
                raise Refused(f"the collector answered {code.name}") from None
            if code in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL):
                raise PerhapsRefused(f"the collector answered {code.name}") from None
            raise collector_unavailable(self._endpoint, code.name) from None
        dropped: otlp.ExportTracePartialSuccess = response.partial_success
        return dropped

    async def close(self) -> None:
        await self._channel.close()
