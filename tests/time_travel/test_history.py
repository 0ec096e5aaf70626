import copy
import itertools
import random
from datetime import datetime, timedelta

import jsonpatch
import pytest

from safepoint import InvalidArgument, NotFound
from safepoint.core.ports import Topic
from tests.support.pipeline import consumers
from tests.support.stores import trim_log
from tests.support.waiting import until
from tests.workers.hosting import command

EXTRACTED = {"vehicle": {"plate": "KX19"}, "estimate": 1800, "notes": ["opened"]}


async def test_a_checkpoint_is_named_by_itself_its_id_a_prefix_or_a_time(sp, at):
    checkpoint = at["extract"]
    for name in (checkpoint, checkpoint.id, checkpoint.id[:8], checkpoint.at):
        assert await sp.state("claim", name) == EXTRACTED


async def test_every_state_and_diff_is_right_across_snapshots_once_only_postgres_has_the_run(sp, settings):
    rng, states = random.Random(6), []
    async with sp.run("long") as run:
        for _ in range(30):
            run.state[rng.choice("abc/~")] = [rng.randbytes(400).hex(), None, rng.random()][: rng.randint(0, 3)]
            run.state.pop(rng.choice("abc/~xyz"), None)
            await run.checkpoint("step_completed")
            states.append(copy.deepcopy(run.state))
        await run.finish()
        assert run._opened.stored.view.snapshot_bytes > 0
    async with consumers(settings, "persister"):
        await until(lambda: sp.runs(status="completed"))
    await trim_log(settings, Topic.CHECKPOINTS)

    history = (await sp.history("long"))[:-1]
    assert [await sp.state("long", each) for each in history] == states
    for one, other in rng.sample(list(itertools.product(range(30), repeat=2)), 20):
        patch = await sp.diff("long", history[one], history[other])
        assert jsonpatch.apply_patch(states[one], patch) == states[other]


async def test_the_last_change_to_a_path_is_found(sp, at):
    expected = {
        "vehicle.plate": "extract",
        "/vehicle/value": "appraise",
        "vehicle": "appraise",
        "notes[0]": "extract",
        "notes[1]": "appraise",
        "estimate": "assess",  # Which removed it.
        "": "settle",
    }
    assert {path: (await sp.last_change("claim", path)).name for path in expected} == expected


async def test_a_change_that_python_calls_equal_is_still_a_change(sp):
    async with sp.run("r") as run:
        for number, value in enumerate([None, 1, True, True]):
            run.state["flag"] = value
            await run.checkpoint("step_completed", number=number)
    assert (await sp.last_change("r", "flag")).attributes == {"number": 2}


async def test_a_wrong_checkpoint_or_path_gets_a_clear_error(sp, at):
    for wrong, error, message in [
        ("zzzzzz", NotFound, "no checkpoint"),
        ("a", InvalidArgument, "at least 4"),
        (3, InvalidArgument, "at least 4"),
        (datetime(2030, 1, 1), InvalidArgument, "time zone"),
        (at["extract"].at - timedelta(days=1), NotFound, "began after"),
    ]:
        with pytest.raises(error, match=message):
            await sp.state("claim", wrong)
    for path in ("colour", "notes[9]", "notes.first", "payable.amount", "vehicle.plate.0", "/notes/-"):
        with pytest.raises(NotFound, match="never had"):
            await sp.last_change("claim", path)
    for path in ("/~9", None):
        with pytest.raises(InvalidArgument, match="Write the path"):
            await sp.last_change("claim", path)


async def test_the_command_line_travels_too(settings, at):
    async def runs(*arguments):
        return await command(settings, "runs", *arguments)

    before, after = at["appraise"].id[:10], at["assess"].id[:10]
    assert before in (await runs("history", "claim")).out
    assert (await runs("show", "claim", "--at", at["extract"].id[:10])).json() == EXTRACTED
    assert (await runs("show", "claim", "--at", at["extract"].at.isoformat())).json() == EXTRACTED
    assert "payment-1" in (await runs("show", "claim")).out
    assert (await runs("history", "claim", "--path", "payable", "--json")).json()[0]["id"] == at["assess"].id
    assert (await runs("diff", "claim", before, after, "--json")).json() == [
        {"op": "remove", "path": "/estimate"},
        {"op": "add", "path": "/payable", "value": 1800},
    ]
    assert "/payment" in (await runs("diff", "claim", after)).out
    with pytest.raises(InvalidArgument, match="neither"):
        await runs("show", "claim", "--at", "last-week")
