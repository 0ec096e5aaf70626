"""A console on real servers, and people signed in to it."""

import contextlib

import pytest

from safepoint.core.policy.reviewing import Role
from safepoint.settings import Settings
from safepoint.testing import World
from tests.console.harness import NO_KAFKA, console_app, console_on, person
from tests.support.pipeline import consumers


@pytest.fixture
async def pipeline(settings):
    async with consumers(settings, "persister", "gate"):
        yield


@pytest.fixture
async def app(settings, pipeline):
    async with console_app(settings) as built:
        yield built


@pytest.fixture
async def sign_in(app):
    async with contextlib.AsyncExitStack() as sessions:

        async def signed_in(name, role=Role.REVIEWER, tenant="default"):
            return await sessions.enter_async_context(person(app, name, role, tenant))

        yield signed_in


@pytest.fixture
async def reviewer_alone(settings):
    """A signed-in reviewer, with no consumer running."""
    async with console_app(settings) as built, person(built, "reviewer", Role.REVIEWER) as browser:
        yield browser


@pytest.fixture
def unused_servers(tmp_path):
    """Settings that lead nowhere, for pages that read no data."""
    return Settings(
        kafka=NO_KAFKA, redis_url=f"unix://{tmp_path}/redis", postgres_url=f"postgresql:///none?host={tmp_path}"
    )


@pytest.fixture
async def world():
    async with World() as entered:
        yield entered


@pytest.fixture
async def reviewer(world):
    """A signed-in reviewer, at a console on the world's servers in memory."""
    async with person(console_on(world.sp._connected()), "reviewer", Role.REVIEWER) as browser:
        yield browser
