"""Posts spans over OTLP/HTTP. The SDK's exporter cannot tell a refusal from an outage, and hides partial ones."""

import contextlib
from typing import Protocol

import httpx
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.util.re import parse_env_headers
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from safepoint.adapters.urls import address_of
from safepoint.core.errors import ConfigError, Unavailable


class Refused(Exception):
    """The collector will never take this request as it is."""


class Exporter(Protocol):
    async def export(self, request: ExportTraceServiceRequest) -> int:
        """Returns how many spans the collector says it dropped. Raises `Refused` or `Unavailable`."""

    async def close(self) -> None: ...


class _OtlpSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OTEL_EXPORTER_OTLP_", env_ignore_empty=True, hide_input_in_errors=True
    )

    endpoint: str = Field("http://localhost:4318", pattern=r"^https?://")
    traces_endpoint: str | None = Field(None, pattern=r"^https?://")
    headers: str = ""
    traces_headers: str = ""


class HttpExporter:
    _TIMEOUT_SECONDS = 10

    def __init__(self) -> None:
        try:
            otlp = _OtlpSettings()
        except ValidationError:
            raise ConfigError("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL, such as http://localhost:4318.") from None
        self._url = otlp.traces_endpoint or f"{otlp.endpoint.rstrip('/')}/v1/traces"
        headers = dict(parse_env_headers(otlp.traces_headers or otlp.headers, liberal=True))
        headers["content-type"] = "application/x-protobuf"
        self._client = httpx.AsyncClient(headers=headers, timeout=self._TIMEOUT_SECONDS)

    async def export(self, request: ExportTraceServiceRequest) -> int:
        try:
            response = await self._client.post(self._url, content=request.SerializeToString())
        except httpx.HTTPError as error:
            raise self._unavailable(type(error).__name__) from None
        if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.REQUEST_ENTITY_TOO_LARGE):
            raise Refused(f"the collector answered {response.status_code}")
        if not response.is_success:  # A wrong token or path can be put right, so the spans wait for that too.
            raise self._unavailable(f"status {response.status_code}")
        with contextlib.suppress(DecodeError):
            return int(ExportTraceServiceResponse.FromString(response.content).partial_success.rejected_spans)
        return 0

    def _unavailable(self, why: str) -> Unavailable:
        return Unavailable(
            f"The collector at {address_of(self._url)} did not take the spans ({why}). They wait in Kafka. "
            "Check OTEL_EXPORTER_OTLP_ENDPOINT."
        )

    async def close(self) -> None:
        await self._client.aclose()
