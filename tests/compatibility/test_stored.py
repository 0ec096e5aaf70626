"""This version opens what every released version stored."""

import json
from dataclasses import replace

import pytest
from langgraph.types import Command

from safepoint import EffectInDoubt, OnHold, RunErased
from safepoint.admin.migrate import migrate
from safepoint.core.ports import STORED_TOPICS, Backend
from tests.compatibility import stored, story
from tests.support.pipeline import consumers
from tests.support.stores import trim_log
from tests.support.waiting import until
from tests.workers.hosting import GROUNDS, decide, hosting, only_review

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
# From 0.2.0: each conversation's first message, status and outcome.
CHATS = [
    ("13", "input-required", None),
    ("20", "working", None),
    ("500", "input-required", None),
    ("Goodbye", "completed", "resolved"),
    ("Hello", "completed", "left"),
    ("Hello", "working", None),
]


@pytest.fixture(params=FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
async def namespace(request, settings, tmp_path, monkeypatch):
    """Its log and its archive, beside an empty Postgres and Redis."""
    content = json.loads(request.param.read_text(encoding="utf-8"))
    if has_conversations(content):
        # A conversation's run id depends on the name of its namespace, and each test has a namespace of its own.
        salt = Backend.conversation_salt
        monkeypatch.setattr(Backend, "conversation_salt", lambda it: salt(replace(it, namespace=content["namespace"])))
    settings = stored.settings_for(settings, request.param.stem, tmp_path)
    await stored.load_log(settings, content)
    stored.load_archive(settings, content)
    return settings, content


def has_conversations(content):
    return "default/long" in content["seen"]["runs"]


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
    statuses = {name: run["details"]["status"] for name, run in seen["runs"].items() if "transcript" not in run}
    assert statuses == RUNS | ({"default/long": "working"} if has_conversations(content) else {})
    chats = [(run["transcript"][0]["content"], run["summary"]) for run in seen["runs"].values() if "transcript" in run]
    found = sorted((first, summary["status"], summary["outcome"]) for first, summary in chats)
    assert found == (CHATS if has_conversations(content) else [])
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


async def check_offloaded_results_are_recalled(sp):
    bank = story.Bank()
    async with sp.run("long") as run:
        assert await bank.send_statements(run) == [f"{month:02}" * 1000 for month in range(story.STATEMENTS)]
    assert bank.calls == []


async def check_conversations_go_on(settings):
    sp, bank = story.patient_client(settings), story.Bank()
    bank.converse(sp)

    async def comes_to_say(run_id, reply):
        async def has_said():
            return (await sp.transcript(run_id))[-1]["content"] == reply

        await until(has_said)

    async with sp:
        assert len(await sp.runs(labels=story.LABELS)) == len(story.CHATS) + 1
        # A message that is delivered again gets its stored reply.
        answered = await story.say(sp, "answered", "20")
        assert answered.value == "turn 1: applied"
        assert (await story.say(sp, "answered", "Thanks")).value == "turn 2"
        assert (await story.say(sp, "waiting", "30")).value == "turn 2: applied"

        asking = await story.say(sp, "awaiting-approval", "500")
        await decide(sp, await only_review(sp, asking.run))
        await comes_to_say(asking.run, "decision: applied")

        doubting = await story.say(sp, "in-doubt", "14")
        assert doubting.value == "turn 2: in_doubt"
        await sp.settle(doubting.run, (await only_review(sp, doubting.run)).name, "applied", {"refunded": 13})
        await comes_to_say(doubting.run, "settlement: applied")

        assert (await story.say(sp, "left", "Hello again")).value == "turn 1"
        usage = (await sp.show(answered.run)).usage["small"]
        assert (usage.calls, usage.input_tokens, usage.cost) == (2, 200, 0.5)
    assert sorted(bank.calls) == ["model"] * 4 + ["refund 30", "refund 500"]


async def check_later_work_goes_on(sp, settings, content):
    if has_conversations(content):
        await check_offloaded_results_are_recalled(sp)
        await check_conversations_go_on(settings)


async def fences(sp, run_id):
    return len(await sp.history(run_id, everything=True)) - len(await sp.history(run_id))


def test_there_is_a_namespace_of_each_kind():
    assert {path.stem for path in FILES} == story.KEYS.keys()
    for path in FILES:
        content = json.loads(path.read_text(encoding="utf-8"))
        assert ("Replaced the card" in json.dumps(content["messages"])) == (path.stem == "plain")
        if has_conversations(content) and path.stem == "plain":
            assert any('"offloaded":' in each["value"] for each in content["messages"])


async def test_the_rows_open_after_a_migration_and_outlive_the_log(namespace):
    settings, content = namespace
    await stored.load_rows(settings, content)
    await stored.load_id_secret(settings, content)
    await migrate(settings)
    await stored.load_hot_copy(settings, content)
    for topic in STORED_TOPICS:
        await trim_log(settings, topic)
    async with story.patient_client(settings) as sp:
        await check_whole(sp, content)
        async with consumers(settings, "persister", "hydrator"):
            before = await fences(sp, "hot")
            await check_resumes(sp, "hot")
            # A run that is opened from its hot copy needs no fence. A copy of 0.1.0 is passed over, for the log.
            assert await fences(sp, "hot") == before + (not has_conversations(content))
            await check_work_goes_on(sp)
            await check_later_work_goes_on(sp, settings, content)


async def test_the_records_alone_rebuild_the_same(namespace):
    settings, content = namespace
    await stored.load_id_secret(settings, content)
    async with story.patient_client(settings) as sp, consumers(settings, "persister", "hydrator"):
        await story.caught_up(sp)
        await check_whole(sp, content)
        await check_work_goes_on(sp)
        await check_later_work_goes_on(sp, settings, content)
