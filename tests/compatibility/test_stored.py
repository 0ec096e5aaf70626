"""This version opens what every released version stored."""

import json

import pytest
from langgraph.types import Command

from safepoint import EffectInDoubt, OnHold, RunErased
from safepoint.admin.migrate import migrate
from safepoint.core.ports import STORED_TOPICS
from tests.compatibility import stored, story
from tests.support.pipeline import consumers
from tests.support.stores import trim_log
from tests.workers.hosting import GROUNDS, decide, hosting

FILES = sorted(stored.FOLDER.glob("*/*.json"))
ORDER = {"order": "for card-1"}
RUNS = {
    "default/archived": "completed",
    "default/finished": "completed",
    "default/forked": "working",
    "default/hot": "working",
    "default/in-doubt": "input-required",
    "default/open": "working",
    "default/parked": "input-required",
    "default/reviewed": "input-required",
    "default/thread": "input-required",
    "other/open": "working",
}


@pytest.fixture(params=FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
async def namespace(request, settings, tmp_path):
    """Its log and its archive, beside an empty Postgres and Redis."""
    content = json.loads(request.param.read_text(encoding="utf-8"))
    settings = stored.settings_for(settings, request.param.stem, tmp_path)
    await stored.load_log(settings, content)
    stored.load_archive(settings, content)
    return settings, content


def as_then(now, then):
    """Without the fields that later versions have added to our models."""
    if isinstance(now, dict) and isinstance(then, dict):
        exact = ("state", "input", "facts", "result", "value")
        return {name: now[name] if name in exact else as_then(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


async def check_whole(sp, content):
    seen = await story.look(sp)
    assert {name: run["details"]["status"] for name, run in seen["runs"].items()} == RUNS
    assert as_then(seen, content["seen"]) == content["seen"]
    assert seen["runs"]["default/archived"]["details"]["archived"]
    with pytest.raises(RunErased):
        async with sp.run("erased"):
            pass
    for held in ("finished", "open"):
        with pytest.raises(OnHold):
            await sp.delete(held)


async def check_resumes(sp, run_id):
    bank = story.Bank()
    async with sp.run(run_id, customer="c-3") as run:
        await bank.replace_card(run)
        assert (run.resumed, run.state["order"], run.state["balance"], bank.calls) == (True, ORDER, 10.5, [])
        await run.finish(await run.effect("spare", bank.order, "card-2"))
    assert bank.calls == ["card-2"]
    assert await sp.verify(run_id)


async def check_work_goes_on(sp):
    await check_resumes(sp, "open")
    bank = story.Bank()
    bank.host(sp)
    async with hosting(sp):
        await sp.signal("parked", "documents", "passport")
        assert await sp.result("parked") == [{"ticket": 1}, ORDER, "passport"]
    async with sp.run("in-doubt") as run:
        with pytest.raises(EffectInDoubt):
            await run.effect("spare", bank.order, "card-2")
    assert bank.calls == []

    await decide(sp, next(each for each in await sp.reviews.list() if each.name == "refund"))
    async with sp.run("reviewed") as run:
        for name in ("waive", "refund"):
            decision = await run.propose(name, "It is fair.", action={name: 5}, wait=30, **GROUNDS)
            assert (decision.status, decision.action) == ("approved", {name: 5})

    thread = await story.graph_on(sp).ainvoke(Command(resume="card-1"), story.THREAD, durability="sync")
    assert [each.content for each in thread["messages"]] == ["I lost my card", "Which card?", "Blocked card-1."]

    await sp.contacts.send("call-1", address="+441632960011")
    assert (await sp.contacts.context("call-1", wait=30)).customer == "c-1"
    async with sp.run(customer="c-1") as run:
        assert (await run.context()).profile["account_status"] == "active"


async def fences(sp, run_id):
    return len(await sp.history(run_id, everything=True)) - len(await sp.history(run_id))


def test_there_is_a_namespace_of_each_kind():
    assert {path.stem for path in FILES} == story.KEYS.keys()
    for path in FILES:
        content = json.loads(path.read_text(encoding="utf-8"))
        assert ("Replaced the card" in json.dumps(content["messages"])) == (path.stem == "plain")


async def test_the_rows_open_after_a_migration_and_outlive_the_log(namespace):
    settings, content = namespace
    await stored.load_rows(settings, content)
    await migrate(settings)
    await stored.load_hot_copy(settings, content)
    for topic in STORED_TOPICS:
        await trim_log(settings, topic)
    async with story.patient_client(settings) as sp:
        await check_whole(sp, content)
        async with consumers(settings, "persister", "hydrator"):
            before = await fences(sp, "hot")
            await check_resumes(sp, "hot")
            assert await fences(sp, "hot") == before + 1, "the old hot copy is passed over, for the log"
            await check_work_goes_on(sp)


async def test_the_records_alone_rebuild_the_same(namespace):
    settings, content = namespace
    async with story.patient_client(settings) as sp, consumers(settings, "persister", "hydrator"):
        await story.caught_up(sp)
        await check_whole(sp, content)
        await check_work_goes_on(sp)
