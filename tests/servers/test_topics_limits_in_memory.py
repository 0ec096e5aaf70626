"""What safepoint writes on its own account also keeps within a lowered limit."""

import asyncio
import random

import pytest

from safepoint import StateTooLarge
from safepoint.core.conversation.history import History
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.conversation.succession import first_record
from safepoint.core.limits import MESSAGE_IDS_MAX
from safepoint.core.ports import Topic
from safepoint.testing import World
from tests.support.waiting import until


@pytest.fixture
async def world():
    async with World() as entered:
        yield entered


def lower(world, topic, size):
    world._servers.kafka.value_bytes_max[topic] = size


def values(world, topic):
    return [each.value for (of, _), found in world._servers.kafka.messages.items() if of is topic for each in found]


async def test_a_state_saved_under_a_higher_limit_may_stay_and_may_not_grow(world):
    async with world.sp.run("case") as run:
        run.state.update(text="x" * 200_000, step=1)
        await run.checkpoint("step_completed")
        lower(world, Topic.CHECKPOINTS, 100_000)
        run.state["more"] = "y"
        with pytest.raises(StateTooLarge):
            await run.checkpoint("step_completed")
        del run.state["more"]
        run.state["step"] = 2
        await run.checkpoint("step_completed")
    assert (await world.sp.state("case"))["step"] == 2


async def test_an_ephemeral_checkpoint_that_does_not_fit_is_shed_alone(world):
    lower(world, Topic.STEPS, 5000)
    async with world.sp.run("case") as run:
        await run.checkpoint("tool_called", text="x" * 4900)
        await run.checkpoint("tool_called", text="small")
    await until(lambda: any(b"small" in each for each in values(world, Topic.STEPS)))
    assert world.sp.shed_events == 1


async def test_a_waiting_message_that_no_longer_fits_holds_up_no_later_one(world):
    heard, may_finish = [], asyncio.Event()

    @world.sp.conversation("support")
    async def support(turn):
        heard.append(turn.message)
        if turn.message == "bye":
            await may_finish.wait()
            await turn.finish()
        return "ok"

    for number, message in enumerate(["bye", random.Random(0).randbytes(100_000).hex(), "later"]):
        await world.sp.send("support", "a", message, message_id=str(number), wait=0)
    lower(world, Topic.CHECKPOINTS, 50_000)
    may_finish.set()
    await until(lambda: len(heard) == 3)
    assert "too large to pass on" in heard[1]
    assert heard[2] == "later"


def test_a_next_run_remembers_as_many_message_ids_as_fit():
    last, now = History(), 1_772_444_400_000_000
    last.remembered = {f"{number:032x}": [1, now] for number in range(MESSAGE_IDS_MAX)}
    first = first_record(ConversationRef.of("default", "support", "a", "salt"), "a", 2, last, None, now, 700_000)
    assert len(first.remembered) > 5000 and len(repr(first.remembered)) < 400_000
    assert list(first.remembered)[-1] == list(last.remembered)[-1]
