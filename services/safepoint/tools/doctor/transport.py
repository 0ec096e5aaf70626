"""Judges, from the settings alone, whether connections that leave this machine are protected."""

import os
from collections.abc import Iterator
from urllib.parse import parse_qs, urlsplit

from safepoint.adapters.kafka.security import uses_tls
from safepoint.settings import Settings
from safepoint.tools.doctor.finding import Finding

_THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")  # A Unix socket has no host.


def judge_transport(settings: Settings) -> Iterator[Finding]:
    brokers = [f"//{each.strip()}" for each in settings.kafka.split(",")]
    if any(map(_is_remote, brokers)) and not uses_tls(settings):
        yield Finding("tls", "warning", "Kafka is reached without TLS.", "Set SAFEPOINT_KAFKA_TLS=true.")
    if _is_remote(settings.redis_url) and not settings.redis_url.startswith("rediss:"):
        yield Finding("tls", "warning", "Redis is reached without TLS.", "Use rediss:// in SAFEPOINT_REDIS_URL.")
    modes = parse_qs(settings.postgres_url.partition("?")[2]).get("sslmode") or [os.environ.get("PGSSLMODE", "")]
    if _is_remote(settings.postgres_url) and modes[-1] != "verify-full":
        fix = "Add sslmode=verify-full and sslrootcert=FILE to SAFEPOINT_POSTGRES_URL."
        yield Finding("tls", "warning", "Postgres does not have to prove who it is.", fix)


def _is_remote(url: str) -> bool:
    try:
        return urlsplit(url).hostname not in _THIS_MACHINE
    except ValueError:
        return False  # The server's own check reports a malformed address.
