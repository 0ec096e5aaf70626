"""What every Kafka client here shares: names, connection options and errors."""

import logging
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts

from safepoint.adapters.kafka.diagnosis import DENIALS as DENIALS
from safepoint.adapters.kafka.diagnosis import describe
from safepoint.adapters.kafka.security import security_options, signs_in
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.core.ports import Topic
from safepoint.settings import Settings

# At DEBUG aiokafka logs every value that it sends, which is customer content.
_driver_logger = logging.getLogger("aiokafka")
_driver_logger.addHandler(logging.NullHandler())
if _driver_logger.level == logging.NOTSET:
    _driver_logger.setLevel(logging.WARNING)

# Under the idle limits of Azure's load balancers and Event Hubs (240 s), and of AWS's (350 s).
_IDLE_MS = 180_000
_ATTEMPT_SECONDS = 3


def topic_name(settings: Settings, topic: Topic) -> str:
    return f"{settings.namespace}.{topic}"


def group_name(settings: Settings, consumer: str) -> str:
    return f"{settings.namespace}.{consumer}"


def client_options(settings: Settings) -> dict[str, Any]:
    return {
        "bootstrap_servers": _bootstrap_servers(settings),
        "client_id": "safepoint",
        "request_timeout_ms": round(settings.timeout_seconds * 1000),
        "connections_max_idle_ms": _IDLE_MS,
        "metadata_max_age_ms": _IDLE_MS,
        **security_options(settings),
    }


def _bootstrap_servers(settings: Settings) -> list[str]:
    servers = [server.strip() for server in settings.kafka.split(",") if server.strip()]
    try:
        hosts = collect_hosts(servers)
    except ValueError:
        hosts = []
    if not hosts or not all(host and not set(host) & set("/@ ") and 0 < port < 2**16 for host, port, _ in hosts):
        raise ConfigError("Write SAFEPOINT_KAFKA as HOST:PORT, or several with commas between, and with no scheme.")
    return servers


def attempt_seconds(settings: Settings) -> float:
    """Return how long a connection may be silent before another is tried. It is a part of the deadline."""
    return min(_ATTEMPT_SECONDS, settings.timeout_seconds / 2)


def error_for_code(code: int) -> Exception:
    """Return the exception for a broker's error code. One that aiokafka has no name for keeps its number."""
    kind = errors.for_code(code)
    error: Exception = kind() if kind.errno == code else kind(f"error code {code}")
    return error


def raise_for_code(code: int) -> None:
    if code:
        raise error_for_code(code)


def unreachable(settings: Settings, error: BaseException) -> Unavailable:
    """Return the error for a caller: what the broker said or did, and what to do about it."""
    return Unavailable(describe(settings, error))


def not_migrated(settings: Settings, topic: Topic) -> ConfigError:
    hidden = " that this user may describe" if signs_in(settings) or settings.kafka_cert_file else ""
    return ConfigError(
        f"Kafka has no topic {topic_name(settings, topic)}{hidden}. "
        "Check SAFEPOINT_NAMESPACE, or run `safepoint migrate`."
    )
