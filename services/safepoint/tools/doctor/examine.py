"""Runs the checks: the three servers at once, then the checks that depend on the servers that are healthy."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from importlib.metadata import version
from urllib.parse import urlsplit

from safepoint.adapters.kafka.security import uses_tls
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.servers import server_backend
from safepoint.common.policy_file import load_policy
from safepoint.core.errors import ConfigError, SafepointError
from safepoint.core.ports import Backend, Topic
from safepoint.settings import Settings, load_settings
from safepoint.tools.doctor.finding import Finding, from_error
from safepoint.tools.doctor.keys import check_keys
from safepoint.tools.doctor.postgres import check_postgres, proves_who_it_is
from safepoint.tools.doctor.progress import check_lag, check_offsets
from safepoint.tools.doctor.redis import check_redis
from safepoint.tools.doctor.topics import judge_kafka

Check = Callable[[], Awaitable[list[Finding]]]
_THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")  # A Unix socket has no host.


async def examine(settings: Settings | None = None) -> list[Finding]:
    try:
        settings = settings or load_settings()
        backend = server_backend(settings)
    except ConfigError as error:
        return [Finding("settings", "problem", "They cannot be used.", str(error))]
    try:
        return [_judge_settings(settings), *judge_transport(settings), *await _check_servers(settings, backend)]
    finally:
        await backend.close()


def _judge_settings(settings: Settings) -> Finding:
    try:
        load_policy(settings.config)
    except ConfigError as error:
        return Finding("settings", "problem", "The policy file cannot be used.", str(error))
    return Finding("settings", "ok", f"safepoint {version('safepoint')}, in the namespace {settings.namespace}.")


async def _check_servers(settings: Settings, backend: Backend) -> list[Finding]:
    has_topics = False

    async def check_kafka() -> list[Finding]:
        nonlocal has_topics
        found = await survey(settings)
        has_topics = len(found.topics) == len(Topic)
        return judge_kafka(settings, found)

    servers = await _run_checks(
        kafka=check_kafka, redis=lambda: check_redis(settings, backend), postgres=lambda: check_postgres(settings)
    )
    has_tables = any(each.check == "migrations" and each.level != "problem" for each in servers)
    return servers + await _run_checks(
        offsets=(lambda: check_offsets(settings, backend)) if has_topics and has_tables else None,
        keys=(lambda: check_keys(settings, backend.keys, with_kafka=has_topics)) if has_tables else None,
        lag=(lambda: check_lag(settings, backend, with_postgres=has_tables)) if has_topics else None,
    )


async def _run_checks(**checks: Check | None) -> list[Finding]:
    """Run the checks concurrently, and skip each that is None. Every call to a server has its own deadline."""

    async def attempt(name: str, check: Check | None) -> list[Finding]:
        if check is None:
            return [Finding(name, "skipped", "Not checked, because of a problem above.")]
        try:
            return await check()
        except SafepointError as error:
            return [from_error(name, error)]

    return [each for found in await asyncio.gather(*map(attempt, checks, checks.values())) for each in found]


def judge_transport(settings: Settings) -> Iterator[Finding]:
    """Judge, from the settings alone, whether connections that leave this machine are protected."""
    brokers = [f"//{each.strip()}" for each in settings.kafka.split(",")]
    if any(map(_is_remote, brokers)) and not uses_tls(settings):
        yield Finding("tls", "warning", "Kafka is reached without TLS.", "Set SAFEPOINT_KAFKA_TLS=true.")
    if _is_remote(settings.redis_url) and not settings.redis_url.startswith("rediss"):
        yield Finding("tls", "warning", "Redis is reached without TLS.", "Use rediss:// in SAFEPOINT_REDIS_URL.")
    if not proves_who_it_is(settings):
        fix = "Add sslmode=verify-full and sslrootcert=FILE to SAFEPOINT_POSTGRES_URL."
        yield Finding("tls", "warning", "Postgres does not have to prove who it is.", fix)


def _is_remote(url: str) -> bool:
    try:
        return urlsplit(url).hostname not in _THIS_MACHINE
    except ValueError:
        return False  # The server's own check reports a malformed address.
