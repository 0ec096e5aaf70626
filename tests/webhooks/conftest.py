import contextlib

import pytest

from tests.webhooks.receiver import Receiver


@pytest.fixture
async def new_receiver():
    with contextlib.ExitStack() as exits:
        yield lambda: exits.enter_context(contextlib.closing(Receiver()))


@pytest.fixture
async def receiver(new_receiver):
    return await new_receiver().listen()
