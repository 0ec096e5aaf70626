"""TLS and SASL for every Kafka client."""

import ssl
from typing import Any

from safepoint.adapters.kafka.tokens import token_provider
from safepoint.core.errors import ConfigError
from safepoint.settings import Settings


def uses_tokens(settings: Settings) -> bool:
    return settings.kafka_sasl_mechanism == "OAUTHBEARER" or bool(
        settings.kafka_oauth_token_function
        or settings.kafka_oauth_token_url
        or settings.kafka_oauth_client_id
        or settings.kafka_oauth_client_secret
    )


def signs_in(settings: Settings) -> bool:
    return bool(settings.kafka_username) or uses_tokens(settings)


def uses_tls(settings: Settings) -> bool:
    implied = signs_in(settings) or settings.kafka_ca_file or settings.kafka_cert_file
    return bool(implied) if settings.kafka_tls is None else settings.kafka_tls


def security_options(settings: Settings) -> dict[str, Any]:
    if uses_tokens(settings) and (settings.kafka_username or settings.kafka_password):
        raise ConfigError(
            "OAUTHBEARER signs in with the SAFEPOINT_KAFKA_OAUTH_* settings. "
            "Unset either those, or SAFEPOINT_KAFKA_USERNAME and SAFEPOINT_KAFKA_PASSWORD."
        )
    if (settings.kafka_username is None) != (settings.kafka_password is None):
        raise ConfigError("Set both SAFEPOINT_KAFKA_USERNAME and SAFEPOINT_KAFKA_PASSWORD, or neither.")
    if settings.kafka_key_file and not settings.kafka_cert_file:
        raise ConfigError("SAFEPOINT_KAFKA_KEY_FILE needs SAFEPOINT_KAFKA_CERT_FILE.")
    protocol, context = ("SSL", _tls_context(settings)) if uses_tls(settings) else ("PLAINTEXT", None)
    if uses_tokens(settings):
        return {
            "security_protocol": f"SASL_{protocol}",
            "ssl_context": context,
            "sasl_mechanism": "OAUTHBEARER",
            "sasl_oauth_token_provider": token_provider(settings),
        }
    if settings.kafka_password is None:
        return {"security_protocol": protocol, "ssl_context": context} if context else {}
    return {
        "security_protocol": f"SASL_{protocol}",
        "ssl_context": context,
        "sasl_mechanism": settings.kafka_sasl_mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": settings.kafka_password.get_secret_value(),
    }


def _tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
    except OSError as error:
        raise ConfigError(
            f"SAFEPOINT_KAFKA_CA_FILE cannot be loaded ({error.strerror}). It must name a file of PEM certificates."
        ) from None
    if settings.kafka_cert_file:
        # With no password at all, OpenSSL would ask for one on the terminal.
        password = settings.kafka_key_password.get_secret_value() if settings.kafka_key_password else ""
        try:
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Kafka's client certificate cannot be loaded ({error}). SAFEPOINT_KAFKA_CERT_FILE and "
                "SAFEPOINT_KAFKA_KEY_FILE must name a PEM certificate and its key, and an encrypted key needs "
                "SAFEPOINT_KAFKA_KEY_PASSWORD."
            ) from None
    return context
