"""Which endpoint is told of what. An endpoint gets only the events that its settings name."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, SecretStr, TypeAdapter, ValidationError

from safepoint.core.errors import ConfigError
from safepoint.core.log.records import Name
from safepoint.settings import Variables

Event = Literal["handoff", "reply", "review"]

_SECRET_BYTES_MIN = 24
_FIELDS = ("url", "secret", "events", "tenant")


class Route(NamedTuple):
    """One sort of event, of one tenant or else of every tenant that has no route of its own for it."""

    tenant: str | None
    event: Event

    @property
    def shared(self) -> "Route":
        return Route(None, self.event)


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str = field(repr=False)
    signing_key: bytes = field(repr=False)
    setting: str  # Where an operator finds it.


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: str
    secret: SecretStr
    events: list[Event] = Field(min_length=1)
    tenant: Name | None = None


class NotifierSettings(Variables):
    handoff_url: str | None = None
    handoff_secret: SecretStr = SecretStr("")
    webhooks: SecretStr | None = None

    @property
    def has_endpoints(self) -> bool:
        return bool(self.handoff_url or self.webhooks)

    def routes(self) -> Mapping[Route, Endpoint]:
        """Return the endpoint of each route, or raise `ConfigError`."""
        routes: dict[Route, Endpoint] = {}
        if self.handoff_url:
            url_name, secret_name = self.variable("handoff_url"), self.variable("handoff_secret")
            key = _signing_key(self.handoff_secret, secret_name)
            routes[Route(None, "handoff")] = Endpoint(_url(self.handoff_url, url_name), key, url_name)
        for number, entry in enumerate(self._entries(), 1):
            name = f"entry {number} of {self.variable('webhooks')}"
            key = _signing_key(entry.secret, f"`secret` in {name}")
            endpoint = Endpoint(_url(entry.url, f"`url` in {name}"), key, name)
            for event in entry.events:
                if (first := routes.setdefault(Route(entry.tenant, event), endpoint)) is not endpoint:
                    raise ConfigError(
                        f"Both {first.setting} and {name} take the event `{event}` of the same tenants. Remove one."
                    )
        if not routes:
            raise ConfigError(
                "The notifier has no endpoint. Set SAFEPOINT_HANDOFF_URL or SAFEPOINT_WEBHOOKS: "
                "see docs/guides/webhooks.md."
            )
        return routes

    def _entries(self) -> list[_Entry]:
        try:
            return TypeAdapter(list[_Entry]).validate_json(self.webhooks.get_secret_value()) if self.webhooks else []
        except ValidationError as error:
            first = error.errors()[0]
            place = [f"entry {part + 1}" for part in first["loc"][:1] if isinstance(part, int)]
            problem = ": ".join([*place, *(str(part) for part in first["loc"] if part in _FIELDS), first["msg"]])
        # Outside the handler, as the validation error holds the secrets.
        raise ConfigError(
            f"Check {self.variable('webhooks')} ({problem}). It is a JSON list of objects, "
            "each with `url`, `secret`, `events` and perhaps `tenant`."
        )


def _url(given: str, setting: str) -> str:
    try:
        return str(HttpUrl(given))
    except ValidationError:
        raise ConfigError(f"Set {setting} to an http or https address.") from None


def _signing_key(secret: SecretStr, setting: str) -> bytes:
    try:
        key = base64.b64decode(secret.get_secret_value().removeprefix("whsec_"), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SECRET_BYTES_MIN:
        raise ConfigError(
            f"{setting} must be at least {_SECRET_BYTES_MIN} bytes in base64. Make one with `openssl rand -base64 32`."
        )
    return key
