"""The webhooks' settings: the gateway's public address, and each source's secrets and tenant."""

from pydantic import Field, SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint.core.log.records import Name
from safepoint.core.names import DEFAULT_TENANT
from safepoint.settings import Variables, load_settings


class PublicAddress(Variables):
    model_config = SettingsConfigDict(env_prefix="SAFEPOINT_GATEWAY_")

    url: str = Field("", pattern=r"^(https?://[^/?#@\s]+(/[^?#\s]*)?)?$")  # As vendors reach it.


class SourceSettings(Variables):
    secret: SecretStr | None = None
    secret_2: SecretStr | None = None  # For a rotation, or a vendor that makes one for each webhook.
    tenant: Name = DEFAULT_TENANT

    @property
    def secrets(self) -> list[str]:
        given = (each.get_secret_value().strip() for each in (self.secret, self.secret_2) if each)
        return [secret for secret in given if secret]


def load_source(source: str) -> SourceSettings:
    class OfSource(SourceSettings):
        model_config = SettingsConfigDict(env_prefix=f"SAFEPOINT_GATEWAY_{source.upper().replace('-', '_')}_")

    loaded = OfSource.load()
    return loaded if "tenant" in loaded.model_fields_set else OfSource.load(tenant=load_settings().tenant)
