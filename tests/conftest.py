"""Gives tests real servers, or with --no-servers skips each test that needs one."""

import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from unittest.mock import AsyncMock

import asyncpg
import pytest
from aiokafka.admin import AIOKafkaAdminClient

from safepoint.admin.migrate import migrate
from safepoint.local import Stack, Tools, temporary_stack
from safepoint.sdk.run.sources import Sources
from safepoint.settings import Settings
from tests.support import programs
from tests.support.pipeline import client, consumers

# These are about something else, and their claims cite evidence that their runs do not have.
_WITH_INVENTED_EVIDENCE = (
    "calibration/test_stored.py",
    "console/",
    "consumers/test_hydrator.py",
    "context/test_sessions.py",
    "conversations/test_approvals.py",
    "core/test_exact_runs.py",
    "core/test_journal_order.py",
    "gate/test_on_servers.py",
    "gateway/test_approvals.py",
    "gateway/test_faults.py",
    "gateway/test_runs.py",
    "langgraph_saver/test_run_calls.py",
    "monitoring/test_counts.py",
    "monitoring/test_in_prometheus.py",
    "outages/test_outage_table.py",
    "privacy/",
    "retention/",
    "sdk/test_claims.py",
    "sdk/test_facts.py",
    "sdk/test_hosting.py",
    "secure/test_secured_servers.py",
    "testing/test_crash_test.py",
    "testing/test_world.py",
    "time_travel/test_forks.py",
    "tracer/test_jaeger.py",
    "tracer/test_tree.py",
    "workers/test_handoffs.py",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-servers", action="store_true", help="skip the tests that need a server or another program")


def pytest_configure(config: pytest.Config) -> None:
    """Hide the developer's own settings from tests and their child processes, before any test module is imported."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in list(os.environ):
        # SAFEPOINT_HOME stays: it says where the servers are installed.
        if name.startswith(("SAFEPOINT_", "OTEL_")) and not name.startswith(("SAFEPOINT_HOME", "SAFEPOINT_TEST_")):
            patch.delenv(name)
    if config.getoption("--no-servers"):
        # No test needs a marker: every fixture or test that starts a server first looks up its program here.
        patch.delenv("SAFEPOINT_TEST_STACK", raising=False)
        for owner, lookup in (Tools, "servers"), (Tools, "extra"), (programs, "_find"):
            patch.setattr(owner, lookup, lambda *_: pytest.skip("It needs a server or another program."))


@pytest.fixture(autouse=True)
def _invented_evidence_is_not_checked(request: pytest.FixtureRequest) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        if request.path.as_posix().rpartition("/tests/")[2].startswith(_WITH_INVENTED_EVIDENCE):
            patch.setattr(Sources, "check", AsyncMock(return_value=[]))
        yield


@pytest.fixture(scope="session")
def stack() -> Iterator[Stack]:
    """Servers that all tests share, and none may stop. SAFEPOINT_TEST_STACK=dev borrows those of `safepoint dev`."""
    choice = os.environ.get("SAFEPOINT_TEST_STACK")
    if not choice:
        with temporary_stack() as private:
            yield private
    elif choice != "dev":
        pytest.exit(f"SAFEPOINT_TEST_STACK must be 'dev' or unset, not {choice!r}.", pytest.ExitCode.USAGE_ERROR)
    elif not (dev := Stack()).is_up():
        pytest.exit("SAFEPOINT_TEST_STACK=dev needs `safepoint dev up` first.", pytest.ExitCode.USAGE_ERROR)
    else:
        yield dev


@pytest.fixture(scope="module")
def own_stack() -> Iterator[Stack]:
    """Servers that the module's tests may stop and kill. `own_stack.up()` brings back whatever is down."""
    with temporary_stack() as private:
        yield private


@pytest.fixture
async def new_namespace(stack: Stack) -> AsyncIterator[Settings]:
    """A namespace on the shared servers that has no topics or tables yet. Its encryption is off."""
    fresh = stack.settings(namespace=f"test_{secrets.token_hex(6)}", lease_seconds=1, encryption_keys="off")
    yield fresh
    await _drop_namespace(fresh)


@pytest.fixture
async def settings(stack: Stack) -> AsyncIterator[Settings]:
    """A fresh, migrated namespace on the shared servers. It is plain, so that tests can look into it, and unsynced."""
    fresh = stack.settings(namespace=f"test_{secrets.token_hex(6)}", lease_seconds=1, encryption_keys="off")
    await migrate(fresh, partitions=3, sync=False)
    yield fresh
    await _drop_namespace(fresh)


@pytest.fixture
async def sp(settings):
    """A connected client whose leases outlast a stall of the machine. Ask for `pipeline` to have consumers."""
    async with client(settings, lease_seconds=30, timeout_seconds=20) as connected:
        yield connected


@pytest.fixture
async def pipeline(settings):
    async with consumers(settings, "persister", "gate", "hydrator"):
        yield


async def _drop_namespace(settings: Settings) -> None:
    """Thousands of partitions left behind would slow the broker for later tests. Redis keys expire by themselves."""
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    try:
        await admin.start()
        if topics := [topic for topic in await admin.list_topics() if settings.namespace in topic]:
            await admin.delete_topics(topics)
    finally:
        await admin.close()
    postgres = await asyncpg.connect(settings.postgres_url, timeout=30, server_settings={"lock_timeout": "2s"})
    try:
        query = "SELECT quote_ident(nspname) FROM pg_namespace WHERE strpos(nspname, $1) > 0"
        for (schema,) in await postgres.fetch(query, settings.namespace):
            # A connection that the test left open may still hold locks. That is no reason to fail it.
            with suppress(asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                await postgres.execute(f"DROP SCHEMA {schema} CASCADE")
    finally:
        await postgres.close()
