"""Finds out why a broker refuses a client, by making one bare connection. aiokafka's client only logs the cause."""

import asyncio
import contextlib
import ssl
from collections.abc import Sequence
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, collect_hosts
from aiokafka.protocol.metadata import MetadataRequest

from safepoint.adapters.kafka.common import DENIALS, client_options, unreachable
from safepoint.adapters.kafka.security import uses_tls
from safepoint.adapters.tls import causes, tls_problem
from safepoint.core.errors import Unavailable
from safepoint.settings import Settings

_PROBE_SECONDS = 2


async def explained(settings: Settings, error: BaseException, client: Any = None) -> Unavailable:
    """Explain why a client could not start. If the client learnt the brokers' own addresses, probe those."""
    if isinstance(error, DENIALS):
        return unreachable(settings, error)
    if advertised := [(broker.host, broker.port) for broker in client.cluster.brokers()] if client else []:
        return await find_refusal(settings, advertised) or Unavailable(
            f"Kafka at {settings.kafka} sends its clients on to {', '.join(f'{h}:{p}' for h, p in advertised)}, "
            "and one did not answer. Check that this machine can reach the brokers' advertised.listeners."
        )
    if not isinstance(error, TimeoutError):
        with contextlib.suppress(ValueError):  # The address itself is malformed.
            hosts = collect_hosts(client_options(settings)["bootstrap_servers"], randomize=False)
            if found := await find_refusal(settings, [(host, port) for host, port, _ in hosts]):
                return found
    return unreachable(settings, error)


async def find_refusal(settings: Settings, brokers: Sequence[tuple[str, int]]) -> Unavailable | None:
    """Probe each broker, and return the first refusal. Returns None if the brokers are well, or merely down."""
    problems = await asyncio.gather(*(_probe(settings, *broker) for broker in brokers))
    for (host, port), problem in zip(brokers, problems, strict=True):
        if problem:
            return Unavailable(f"Kafka at {host}:{port} {problem}")
    return None


async def _probe(settings: Settings, host: str, port: int) -> str | None:
    options = client_options(settings)
    del options["bootstrap_servers"]
    connection, connected = AIOKafkaConnection(host, port, **options), False
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await connection.connect()
            connected = True
            await connection.send(MetadataRequest([]))
    except (errors.KafkaError, OSError, ValueError, RuntimeError) as error:
        return _describe_failure(settings, error, connected)
    finally:
        connection.close()
    return None


def _describe_failure(settings: Settings, error: Exception, connected: bool) -> str | None:
    if problem := tls_problem(error, authority="SAFEPOINT_KAFKA_CA_FILE", certificate="SAFEPOINT_KAFKA_CERT_FILE"):
        return problem
    if isinstance(error, errors.SaslAuthenticationFailed):
        return (
            f"refused the user name or password for {settings.kafka_sasl_mechanism}. "
            "Check SAFEPOINT_KAFKA_USERNAME, SAFEPOINT_KAFKA_PASSWORD and SAFEPOINT_KAFKA_SASL_MECHANISM."
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError):
        return f"does not offer {settings.kafka_sasl_mechanism}. Check SAFEPOINT_KAFKA_SASL_MECHANISM."
    if isinstance(error, errors.IllegalSaslStateError):
        return "takes no password on this port. Check SAFEPOINT_KAFKA, or unset the user name and password."
    if not any(isinstance(each, EOFError | ConnectionResetError | ssl.SSLError) for each in causes(error)):
        return None
    if connected and settings.kafka_username is None:
        return "hung up, as if it wants a password. Set SAFEPOINT_KAFKA_USERNAME and SAFEPOINT_KAFKA_PASSWORD."
    if not uses_tls(settings):
        return "hung up, as if it is restarting or wants TLS. Check SAFEPOINT_KAFKA and SAFEPOINT_KAFKA_TLS."
    return (
        "hung up on TLS. If it wants a client certificate, set SAFEPOINT_KAFKA_CERT_FILE to one that it trusts. "
        "If this port has no TLS, set SAFEPOINT_KAFKA_TLS=false."
    )
