"""The console's own settings, from SAFEPOINT_CONSOLE_* variables."""

from typing import Any

from pydantic import Field, HttpUrl, SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint.core.errors import ConfigError
from safepoint.settings import Variables

DEFAULT_PORT = 8750
LOOPBACK = frozenset({"127.0.0.1", "localhost", "::1"})
_PREFIX = "SAFEPOINT_CONSOLE_"


class ConsoleSettings(Variables):
    model_config = SettingsConfigDict(env_prefix=_PREFIX)

    host: str = "127.0.0.1"
    port: int | None = Field(None, ge=0, le=65535)
    url: HttpUrl | None = None  # As people's browsers reach it.
    secret: SecretStr | None = Field(None, min_length=32)
    session_hours: float = Field(12, gt=0, le=24 * 366)
    trace_url: str | None = Field(None, pattern=r"^https?://.*\{trace_id\}")
    oidc_issuer: str | None = Field(None, pattern=r"^(https://|http://(127\.0\.0\.1|localhost)([:/]|$))")
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_scopes: str = Field("openid email profile", pattern=r"(^| )openid( |$)")
    oidc_name_claim: str = "email"
    oidc_role_claim: str = "safepoint_role"
    oidc_tenant_claim: str | None = None

    @property
    def listen_port(self) -> int:
        return DEFAULT_PORT if self.port is None else self.port

    def address(self, port: int) -> str:
        if self.url:
            return str(self.url).rstrip("/")
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"


def load_console_settings(**given: Any) -> ConsoleSettings:
    console = ConsoleSettings.load(**given)
    if console.host not in LOOPBACK:
        _require(console, f"To listen on {console.host!r}, which is not loopback", "secret", "url")
    if console.oidc_issuer or console.oidc_client_id:
        _require(console, "For OpenID Connect", "secret", "oidc_issuer", "oidc_client_id")
    if console.url:
        _require(console, f"With {_PREFIX}URL", "secret")
        if console.url.path != "/" or console.url.query or console.url.fragment:
            raise ConfigError(f"{_PREFIX}URL takes no path: give the console a host name of its own.")
    return console


def _require(console: ConsoleSettings, purpose: str, *names: str) -> None:
    if missing := [_PREFIX + name.upper() for name in names if getattr(console, name) is None]:
        raise ConfigError(f"{purpose}, the console needs {' and '.join(missing)}. See docs/guides/console.md.")
