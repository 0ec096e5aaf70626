"""Real servers for tests."""

import os
import secrets
from collections.abc import Iterator

import pytest

from safepoint.local import Stack, temporary_stack
from safepoint.settings import Settings


def pytest_configure(config: pytest.Config) -> None:
    """Hide the developer's own settings from tests and their child processes, before any test module is imported."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in list(os.environ):
        # SAFEPOINT_HOME stays: it says where the servers are installed.
        if name.startswith(("SAFEPOINT_", "OTEL_")) and not name.startswith(("SAFEPOINT_HOME", "SAFEPOINT_TEST_")):
            patch.delenv(name)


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
async def settings(stack: Stack) -> Settings:
    """A fresh, migrated namespace on the shared servers."""
    from safepoint.adapters.migrate import migrate

    fresh = stack.settings(namespace=f"test_{secrets.token_hex(6)}", lease_seconds=1)
    await migrate(fresh, partitions=3)
    return fresh
