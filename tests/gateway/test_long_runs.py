"""What has left a long run's journal still counts over HTTP, whichever copy left it out."""

import pytest

from tests.gateway.copies import refused

pytestmark = pytest.mark.usefixtures("any_network")


def search(number):
    return {"name": f"search {number}", "function": "search", "args": [number]}


async def test_an_old_result_is_given_again_and_stands(world, agent):
    run = await agent.open("case")
    for number in range(9):
        assert (await run.call("effects/intent", **search(number), state={"number": number}))["status"] == "start"
        await run.call("effects/result", name=f"search {number}", value=str(number) * 9000)
    await run.call("release", state={})
    run = await agent.open("case")
    for number in range(9):
        assert (await run.call("effects/intent", **search(number)))["value"] == str(number) * 9000
    with refused(409, "already_decided"):
        await run.call("effects/result", name="search 2", value="another")
    await run.call("release")
    async with world.sp.run("case") as opened:
        assert len(opened._opened.journal.effects) < 3


async def test_an_opening_is_told_the_steps_that_the_sdk_offloaded(world, agent):
    async with world.sp.run("case") as run:
        for number in range(150):
            await run.step(lambda _: None, name=str(number))
        assert len(run._opened.journal.steps) < 150
    assert (await agent.open("case")).steps == set(map(str, range(150)))
