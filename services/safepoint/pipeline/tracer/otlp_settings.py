"""Reads the standard OTEL_* variables."""

import re
import ssl
from typing import Annotated, Literal
from urllib.parse import unquote

from pydantic import BeforeValidator, Field, FilePath, SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint.core.errors import ConfigError
from safepoint.settings import Variables

_AnyCase = BeforeValidator(lambda value: value.strip().lower())
_HEADER = re.compile(r"[a-z0-9_.-]+\n[ -~]+")
# The standard's unit is the millisecond, but the Python SDK, which may share the variable, reads seconds.
_SECONDS_BELOW = 100


class TracingSwitches(Variables):
    model_config = SettingsConfigDict(env_prefix="OTEL_")

    sdk_disabled: Annotated[str, _AnyCase] = "false"
    traces_exporter: Annotated[str, _AnyCase] = "otlp"


class OtlpSettings(Variables):
    model_config = SettingsConfigDict(env_prefix="OTEL_EXPORTER_OTLP_")

    protocol: Annotated[Literal["http/protobuf", "grpc"], _AnyCase] = "http/protobuf"
    endpoint: str | None = Field(None, repr=False)
    insecure: bool = False
    headers: SecretStr = SecretStr("")
    compression: Annotated[Literal["none", "gzip", "deflate"], _AnyCase] = "none"
    timeout: float = Field(10_000, gt=0, allow_inf_nan=False)
    certificate: FilePath | None = None
    client_certificate: FilePath | None = None
    client_key: FilePath | None = None

    @property
    def timeout_seconds(self) -> float:
        return self.timeout if self.timeout < _SECONDS_BELOW else self.timeout / 1000

    @property
    def header_values(self) -> dict[str, str]:
        """Parse the headers. OpenTelemetry's parser would skip a bad header and log it, token and all."""
        pairs = [each.partition("=") for each in self.headers.get_secret_value().split(",") if each.strip()]
        headers = {name.strip().lower(): unquote(value).strip() for name, _, value in pairs}
        if not all(_HEADER.fullmatch(f"{name}\n{value}") for name, value in headers.items()):
            raise ConfigError("OTEL_EXPORTER_OTLP_HEADERS must read name=value,name=value, in printable ASCII.")
        return headers

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.certificate)
            if self.client_certificate:
                context.load_cert_chain(self.client_certificate, self.client_key, password=b"")
        except OSError as error:
            raise ConfigError(
                f"OTEL_EXPORTER_OTLP_CERTIFICATE, _CLIENT_CERTIFICATE and _CLIENT_KEY must name PEM files, "
                f"and the key must be the certificate's and have no password ({error.strerror})."
            ) from None
        return context


class _ForTraces(OtlpSettings):
    model_config = SettingsConfigDict(env_prefix="OTEL_EXPORTER_OTLP_TRACES_")


def load_otlp_settings() -> OtlpSettings:
    """Load the settings. A _TRACES_ variable wins over its general form, and a general HTTP endpoint gains the path."""
    general, own = OtlpSettings.load(), _ForTraces.load()
    settings = general.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})
    if settings.protocol == "grpc":
        endpoint = settings.endpoint or "http://localhost:4317"
    else:
        endpoint = own.endpoint or f"{(general.endpoint or 'http://localhost:4318').rstrip('/')}/v1/traces"
    return settings.model_copy(update={"endpoint": endpoint})
