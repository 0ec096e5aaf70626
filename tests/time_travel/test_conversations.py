import pytest

from safepoint import ForkIsInert, InvalidArgument
from safepoint.testing import World
from tests.support.desk import Desk


async def test_a_conversations_run_is_read_and_forked_at_every_record():
    async with World() as world:
        sp, desk = world.sp, Desk(world.sp)
        for message in ({"refund": 5}, {"refund": 500}, "hello"):
            run = (await desk.say(message)).run
        history = await sp.history(run, everything=True)
        assert await sp.verify(run) == len(history)
        first, _, last = (each for each in history if each.event == "turn_ended")
        assert await sp.diff(run, first) == [{"op": "replace", "path": "/turns", "value": 3}]
        assert await sp.last_change(run, "turns") == last

        for at in history:
            async with sp.run(await sp.fork(run, at, effects={"refund#1": "other"}, state={"new": 1})) as fork:
                assert fork.state == await sp.state(run, at) | {"new": 1}
                assert await fork.effect("refund#1", lambda idempotency_key: None) == "other"
                with pytest.raises(ForkIsInert):
                    await fork.effect("refund#2", lambda idempotency_key: None)
        with pytest.raises(InvalidArgument, match="no transcript"):
            await sp.transcript(fork.id)
        await world.advance(3600)
        assert (desk.bank.paid, len(await sp.reviews.list()), (await desk.say("more")).run) == ([5], 1, run)
