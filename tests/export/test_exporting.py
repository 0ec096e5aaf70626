"""What an export has, what it leaves out, and what it records."""

import contextlib

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from safepoint import InvalidArgument, RunNotFound, Safepoint, Unavailable
from safepoint.adapters.archive import ObjectArchive
from safepoint.admin.export import exporting
from safepoint.admin.export.trail import export_events
from safepoint.core.conversation.history import History
from safepoint.core.customers.privacy_events import PrivacyEvent
from safepoint.core.customers.profiles import customer_key
from safepoint.core.log.exported import records_of
from safepoint.core.log.records import Outcome
from safepoint.core.names import RunRef
from safepoint.core.ports import RunFilter, Topic
from safepoint.integrations.langgraph import SafepointSaver
from safepoint.sdk.removal.writes import remove_run
from safepoint.testing import World
from tests.conversations.desk import answers
from tests.export.common import export_of, lines
from tests.privacy.common import CARD, key
from tests.retention.common import DAY, policy
from tests.support.desk import Desk


async def finish(sp, run_id, **options):
    async with sp.run(run_id, **options) as run:
        run.state["card"] = CARD
        await run.checkpoint("account_verified")
        await run.finish({"card": CARD})


async def cases(world, *customers):
    for each in customers:
        await finish(world.sp, f"case-{each}", customer=each)
        await world.advance(1)


async def trail(world):
    return [each async for each in export_events(world.sp._connected().backend.log)]


def ids(runs):
    return [each.id for each in runs]


async def test_a_conversation_has_its_transcript_and_a_log_that_folds_to_it(world):
    desk = Desk(world.sp)
    await desk.say("Hello", customer="mira", labels={"prompt": "v1"})
    run = (await desk.say({"refund": 5})).run
    (line,) = await lines(world.sp)
    assert (line.id, line.agent, line.customer, line.labels) == (run, "support", "mira", {"prompt": "v1"})
    assert line.messages == await world.sp.transcript(run) == History.of(records_of(line)).whole_transcript()
    assert answers(line.messages) == ["applied"]


async def test_a_line_has_the_outcome_and_the_usage(world):
    async with world.sp.run("case") as run:
        run.usage(model="small", input_tokens=10, output_tokens=2, cost=0.5)
        await run.finish(outcome="resolved")
    (line,) = await lines(world.sp, outcome="resolved")
    assert (line.outcome, line.usage["small"].input_tokens, line.usage["small"].cost) == ("resolved", 10, 0.5)


async def test_a_thread_and_a_state_have_their_chat_as_messages(world):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "name": "find", "args": {"id": 7}}]}
    said = [call, {"role": "tool", "tool_call_id": "c1", "content": "Found"}, ("ai", "It is on its way")]
    builder = StateGraph(MessagesState).add_node("reply", lambda _: {"messages": said}).add_edge(START, "reply")
    graph = builder.compile(checkpointer=SafepointSaver(world.sp))
    await graph.ainvoke({"messages": [("user", "Where is 7?")]}, {"configurable": {"thread_id": "thread"}})
    async with world.sp.run("state") as run:
        for chat in ([("caller", "Hi")], [("caller", "Hi"), ("bot", "Hel")], [("caller", "Hi"), ("bot", "Hello")], []):
            run.state["chat"] = [{"speaker": who, "text": text} for who, text in chat]
            await run.checkpoint("intent_confirmed")

    thread, state = await lines(world.sp, "thread", "state")
    asked = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id":7}'}}
    assert thread.messages == [
        {"role": "user", "content": "Where is 7?"},
        {"role": "assistant", "content": None, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c1", "content": "Found"},
        {"role": "assistant", "content": "It is on its way"},
    ]
    assert state.messages == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


async def test_runs_are_chosen_within_a_tenant_and_without_forks(world, monkeypatch):
    monkeypatch.setattr(exporting, "_PAGE_ROWS", 2)
    monkeypatch.setattr(exporting, "_BATCH_RUNS", 2)
    await cases(world, "a", "b", "c")
    await finish(world.sp, "theirs", tenant="other")
    await world.sp.fork("case-a", new_id="fork")
    assert ids(await lines(world.sp)) == ["case-c", "case-b", "case-a"]
    assert ids(await lines(world.sp, limit=2)) == ["case-c", "case-b"]
    assert ids(await lines(world.sp, tenant="other")) == ["theirs"]
    assert ids(await lines(world.sp, "case-a", "case-a")) == ["case-a"]
    recorded = await trail(world)
    with pytest.raises(RunNotFound):
        await lines(world.sp, "case-a", "theirs")
    with pytest.raises(InvalidArgument, match="is a fork"):
        await lines(world.sp, "fork")
    with pytest.raises(InvalidArgument, match="not both"):
        await lines(world.sp, "case-a", agent="support")
    assert await trail(world) == recorded


async def test_an_encrypted_run_in_the_archive_comes_whole_and_readable(tmp_path):
    async with World(Safepoint(encryption_keys=key("k1"))) as world:
        world._servers.archive = ObjectArchive(str(tmp_path), "memory")
        await world.crash()
        await cases(world, "mira")
        (before,) = await lines(world.sp)
        await world.advance(2 * DAY)
        assert (await (await world.client(policy=policy(archive_after_days=1))).apply_retention()).archived == 1
        (after,) = await lines(world.sp)
    assert after.records[: len(before.records)] == before.records
    assert after.result == {"card": CARD} and CARD in after.records[1]
    assert not any(each.key_label for each in records_of(after))


async def test_an_open_review_withholds_the_agents_side_until_the_exporter_has_assessed_it(world):
    await Desk(world.sp).say({"refund": [1000, 234]})
    (line,) = await lines(world.sp)
    assert line.withheld and "1234" not in line.model_dump_json()
    assert [each["content"] for each in line.messages] == ['{"refund":[1000,234]}', "[withheld]"]
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.assess(review.id, "Owed", reviewer="analyst")
    (line,) = await lines(world.sp)
    assert not line.withheld and "1234" in line.messages[-1]["content"]
    assert (await lines(world.sp, actor="another"))[0].withheld


async def erase_whole(world):
    await world.sp.erase("b")


async def erase_run_with_no_persister(world):
    await world.stop("persister")
    (row,) = await world.sp._connected().backend.store.runs(RunFilter("default", customer="b"))
    await remove_run(world.sp._connected(), row, Outcome.ERASED)


async def erase_customer_with_no_persister(world):
    await world.stop("persister")
    backend, customer = world.sp._connected().backend, customer_key("default", "b")
    event = PrivacyEvent(mark="erased", v=1, id="e" * 32, customer_key=customer, tenant="default", at=backend.now())
    await backend.log.append(Topic.PROFILES, customer.encode(), event.model_dump_json().encode())


@pytest.mark.parametrize("erase", [erase_whole, erase_run_with_no_persister, erase_customer_with_no_persister])
async def test_a_customer_who_is_erased_during_an_export_or_before_it_is_left_out(world, erase):
    await cases(world, "a", "b", "c")
    export = export_of(world.sp)
    stream = export.lines()
    assert (await anext(stream)).id == "case-c"
    await erase(world)
    assert (ids([each async for each in stream]), export.removed) == (["case-a"], 1)

    assert ids(await lines(world.sp, "case-b", "case-a")) == ["case-a"]
    assert (await trail(world))[-1].runs == [RunRef("default", "case-a").key]


async def test_a_customer_who_comes_back_after_an_erasure_is_exported(world):
    await world.sp.erase("a")
    await world.advance(1)
    await cases(world, "a")
    assert ids(await lines(world.sp)) == ["case-a"]


async def test_runs_are_on_record_before_they_are_handed_over(world, monkeypatch):
    monkeypatch.setattr(exporting, "_BATCH_BYTES", 1)
    await cases(world, "a", "b", "c")
    async with contextlib.aclosing(export_of(world.sp, outcome="completed").lines()) as stream:
        await anext(stream)
        start, batch = await trail(world)
        assert (start.actor, start.selection, start.runs) == ("analyst", "outcome=completed", [])
        assert (batch.export, batch.runs) == (start.id, [RunRef("default", "case-c").key])

        async def refuse(*_):
            raise Unavailable("Kafka is down.")

        monkeypatch.setattr(world.sp._connected().backend.log, "append", refuse)
        with pytest.raises(Unavailable):
            await anext(stream)
