"""The gateway's own settings, from SAFEPOINT_GATEWAY_* variables."""

from pydantic import Field, SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint.core.limits import MESSAGE_BYTES_MAX
from safepoint.settings import Variables


class GatewaySettings(Variables):
    model_config = SettingsConfigDict(env_prefix="SAFEPOINT_GATEWAY_")

    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    secret: SecretStr | None = Field(None, min_length=32)  # Signs tokens. Without it only webhooks are served.
    secret_2: SecretStr | None = Field(None, min_length=32)  # Still accepted, while tokens are replaced.
    # Above the largest state, so that whatever the SDK can store can be sent.
    body_bytes_max: int = Field(MESSAGE_BYTES_MAX, ge=1024)
    body_seconds: float = Field(30, gt=0, le=3600)
    # For each token's name and each webhook source, on each copy.
    requests_per_second: int = Field(2000, ge=1)
    requests_at_once: int = Field(10_000, ge=1)
    streams_at_once: int = Field(1000, ge=1)  # Of conversations' events. Each is also a request.
    url: str = Field("", pattern=r"^(https?://[^/?#@\s]+(/[^?#\s]*)?)?$")  # As vendors reach it.

    @property
    def secrets(self) -> list[str]:
        """Return the accepted secrets. The last signs new tokens."""
        return [each.get_secret_value() for each in (self.secret_2, self.secret) if each and self.secret]
