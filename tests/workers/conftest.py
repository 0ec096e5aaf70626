from datetime import timedelta

import pytest

from safepoint.sdk.client import setup_of
from tests.support.pipeline import consumers
from tests.workers.hosting import Provider


@pytest.fixture
async def persister(settings):
    async with consumers(settings, "persister"):
        yield


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def skip_ahead(sp):
    """Moves the clock of the client, and so of its workers."""
    backend = setup_of(sp).connected().backend

    def skip(**duration):
        now, step = backend.now, timedelta(**duration) // timedelta(microseconds=1)
        backend.now = lambda: now() + step

    return skip
