import pytest

from tests.time_travel.claim import Insurer, handle


@pytest.fixture
def insurer():
    return Insurer()


@pytest.fixture
async def at(sp, insurer):
    """The checkpoints, by step, of a finished run with the id "claim"."""
    async with sp.run("claim", customer="c-1") as run:
        await run.finish(await handle(run, insurer))
    insurer.calls.clear()
    return {each.name: each for each in await sp.history("claim") if each.event == "step_completed"}
