"""Exports spans by OTLP over HTTP."""

import asyncio
import contextlib
import functools
import gzip
import time
import zlib
from collections.abc import Callable
from http import HTTPStatus

import httpx2
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from safepoint.pipeline.tracer.exporter import TOO_LARGE, PerhapsRefused, Refused, collector_unavailable, split_endpoint
from safepoint.pipeline.tracer.otlp_settings import OtlpSettings

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "none": bytes,
    "gzip": functools.partial(gzip.compress, compresslevel=1),
    "deflate": functools.partial(zlib.compress, level=1),
}
_RETRY_AFTER_SECONDS_MAX = 60
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


class HttpExporter:
    def __init__(self, settings: OtlpSettings) -> None:
        self._endpoint = split_endpoint(settings.endpoint or "", "http://localhost:4318")
        self._timeout_seconds = settings.timeout_seconds
        self._compress = _COMPRESSORS[settings.compression]
        self._not_before = 0.0
        headers = settings.header_values | {"content-type": "application/x-protobuf"}
        if settings.compression != "none":
            headers["content-encoding"] = settings.compression
        self._client = httpx2.AsyncClient(headers=headers, timeout=None, verify=settings.tls())

    async def export(self, request: otlp.ExportTraceServiceRequest) -> otlp.ExportTracePartialSuccess:
        response = await self._post(self._compress(request.SerializeToString()))
        status = response.status_code
        if status in _REFUSALS or (status == HTTPStatus.TOO_MANY_REQUESTS and TOO_LARGE.encode() in response.content):
            raise Refused(f"the collector answered {status}")
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise PerhapsRefused(f"the collector answered {status}")
        if not response.is_success:  # A wrong token or path can be put right, so the spans wait for that too.
            if (seconds := response.headers.get("retry-after", "")).isdecimal():
                self._not_before = time.monotonic() + min(float(seconds), _RETRY_AFTER_SECONDS_MAX)
            raise collector_unavailable(self._endpoint, f"status {status}")
        if response.headers.get("content-type", "").startswith("text/html"):  # Such as a trace viewer's port.
            raise collector_unavailable(self._endpoint, "it answered with a web page")
        with contextlib.suppress(DecodeError):
            return otlp.ExportTraceServiceResponse.FromString(response.content).partial_success
        return otlp.ExportTracePartialSuccess()

    async def _post(self, body: bytes) -> httpx2.Response:
        if time.monotonic() < self._not_before:
            raise collector_unavailable(self._endpoint, "it asked for a pause")
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await self._client.post(self._endpoint.geturl(), content=body)
        except (httpx2.HTTPError, OSError) as error:
            raise collector_unavailable(self._endpoint, type(error).__name__) from None

    async def close(self) -> None:
        await self._client.aclose()
