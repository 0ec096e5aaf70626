"""What every Kafka client here shares: names, connection options and errors."""

import logging
from typing import Any

from aiokafka import errors

from safepoint.adapters.kafka.security import security_options
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.core.ports import Topic
from safepoint.settings import Settings

# At DEBUG aiokafka logs every value that it sends, which is customer content.
_driver_logger = logging.getLogger("aiokafka")
_driver_logger.addHandler(logging.NullHandler())
if _driver_logger.level == logging.NOTSET:
    _driver_logger.setLevel(logging.WARNING)

DENIALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)


def topic_name(settings: Settings, topic: Topic) -> str:
    return f"{settings.namespace}.{topic}"


def group_name(settings: Settings, consumer: str) -> str:
    return f"{settings.namespace}.{consumer}"


def client_options(settings: Settings) -> dict[str, Any]:
    return {
        "bootstrap_servers": [server.strip() for server in settings.kafka.split(",")],
        "client_id": "safepoint",
        "request_timeout_ms": round(settings.timeout_seconds * 1000),
        **security_options(settings),
    }


def raise_for_code(code: int) -> None:
    if code:
        raise errors.for_code(code)()


def unreachable(settings: Settings, error: BaseException) -> Unavailable:
    if isinstance(error, DENIALS):
        return Unavailable(
            f"Kafka at {settings.kafka} denied this user a request ({type(error).__name__}). "
            "Grant the rights that docs/security.md lists."
        )
    return Unavailable(
        f"Kafka at {settings.kafka} did not answer ({type(error).__name__}). "
        "Check SAFEPOINT_KAFKA, or start the local stack with `safepoint dev up`."
    )


def not_migrated(settings: Settings, topic: Topic) -> ConfigError:
    hidden = " that this user may describe" if settings.kafka_username or settings.kafka_cert_file else ""
    return ConfigError(
        f"Kafka has no topic {topic_name(settings, topic)}{hidden}. "
        "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`."
    )
