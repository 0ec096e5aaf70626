from contextlib import AsyncExitStack

from benchmarks.contenders.ours import Ours
from benchmarks.deployment import Deployment
from benchmarks.workload import conversation


async def test_each_timed_turn_of_ours_is_a_durable_boundary(settings, sp):
    talk = conversation(3)
    async with AsyncExitStack() as exits:
        deployment = Deployment(settings, sink="", exits=exits)
        await deployment.connect()
        for typed in (False, True):
            seconds = await Ours(deployment, typed=typed).converse(talk, f"typed-{typed}")
            states = [await sp.state(f"typed-{typed}", at) for at in await sp.history(f"typed-{typed}")]
            assert len(seconds) == 3
            assert states[:3] == [{"messages": talk.messages[:count]} for count in (2, 3, 4)]
