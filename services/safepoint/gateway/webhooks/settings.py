"""Each webhook source's secrets, tenant and conversation."""

from pydantic import SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint.core.customers.contacts import ConversationName
from safepoint.core.log.records import Name
from safepoint.core.names import DEFAULT_TENANT
from safepoint.gateway.settings import GatewaySettings
from safepoint.gateway.webhooks.vendors import VENDORS
from safepoint.settings import Variables, load_settings


class SourceSettings(Variables):
    secret: SecretStr | None = None
    secret_2: SecretStr | None = None  # For a rotation, or a vendor that makes one for each webhook.
    tenant: Name = DEFAULT_TENANT
    conversation: ConversationName | None = None  # A contact's end ends the one of this name that has the contact's id.

    @property
    def secrets(self) -> list[str]:
        given = (each.get_secret_value().strip() for each in (self.secret, self.secret_2) if each)
        return [secret for secret in given if secret]


def load_source(source: str) -> SourceSettings:
    class OfSource(SourceSettings):
        model_config = SettingsConfigDict(env_prefix=f"SAFEPOINT_GATEWAY_{source.upper().replace('-', '_')}_")

    loaded = OfSource.load()
    return loaded if "tenant" in loaded.model_fields_set else OfSource.load(tenant=load_settings().tenant)


def gateway_is_configured() -> bool:
    """Return whether the gateway has a secret for agents or for any webhook source."""
    return bool(GatewaySettings.load().secrets) or any(load_source(source).secrets for source in VENDORS)
