import contextlib

import pytest

from safepoint.gateway.app import create_app
from safepoint.testing import World
from tests.gateway.agent import Agent, HttpRun, Refusal
from tests.gateway.copies import Copy, token


@pytest.fixture
async def world():
    async with World() as entered:
        yield entered


@pytest.fixture(scope="session")
def apps():
    """Building the routes costs more than most tests. All that an app remembers is replaced for each."""
    return [create_app(), create_app()]


@pytest.fixture
async def copies(world, apps):
    return [Copy(await world.client(), app) for app in apps]


@pytest.fixture
def agent(copies):
    """Its requests take turns between two copies, and are not retried."""
    return Agent(copies, token())


@pytest.fixture(params=["every reply arrives", "every first reply is lost", "and no copy remembers the run"])
def any_network(request, world, copies, monkeypatch):
    """Runs a test thrice. Where a reply is lost, the request goes again under the same `seq`, to the other copy."""
    post = HttpRun.post

    async def twice(run, route, **body):
        with contextlib.suppress(Refusal):
            await post(run, route, **body)
        if request.param == "and no copy remembers the run":
            await world.settle()  # So that a copy reads it from Postgres, starting at the last snapshot.
            for copy in copies:
                copy.app.state.gateway.openings._sessions._cache.clear()
        return await post(run, route, **body)

    if request.param != "every reply arrives":
        monkeypatch.setattr(HttpRun, "post", twice)
