"""Dead endpoints and a live one, in one partition of a real Kafka."""

import contextlib
import itertools
import json

from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.kafka.topics import running_copies
from safepoint.common.new_records import new_record
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.log.record_types import TurnEnded
from safepoint.core.log.records import Outcome
from safepoint.core.ports import Topic
from safepoint.pipeline.notifier import delivery
from tests.support.pipeline import consumers
from tests.support.waiting import until
from tests.webhooks.receiver import HANGS

BACKLOG = 30


async def add_replies(backend, tenants, turns):
    """Copy each tenant's replies to partition 0 as the persister would, with the tenants taking turns."""
    conversations = []
    for tenant in tenants:
        for number in itertools.count():
            conversation = ConversationRef.of(backend.namespace, tenant, "support", str(number))
            if await backend.log.partition_of(Topic.HANDOFFS, conversation.key.encode()) == 0:
                conversations.append(conversation)
                break
    copies = []
    for turn, conversation in itertools.product(turns, conversations):
        times = {"began": 0, "ended_at": 0, "span": "0" * 16}
        ended = TurnEnded(turn=turn, agent="support", outcome=Outcome.ANSWERED, notify=True, reply=turn, **times)
        copies.append((conversation.key.encode(), new_record(backend, conversation.run(1), ended).raw))
    await backend.log.append_all(Topic.HANDOFFS, copies)


async def test_dead_endpoints_hold_up_no_other_and_lose_nothing_across_a_restart(
    sp, settings, new_receiver, monkeypatch
):
    monkeypatch.setattr(delivery, "_KEPT_BYTES_MAX", 4000)  # So that a backlog is several pages.
    receivers = {tenant: new_receiver() for tenant in ("refuses", "hangs", "fails", "live")}
    refuses, hangs, fails, live = receivers.values()
    hangs.answer, fails.answer = lambda _: HANGS, lambda _: 500
    for each in (hangs, fails, live):
        await each.listen()
    monkeypatch.setenv("SAFEPOINT_WEBHOOKS", json.dumps([r.entry("reply", tenant=t) for t, r in receivers.items()]))
    backend, lags, turns = sp._connected().backend, LagReader(settings), list(range(BACKLOG + 2))

    async def lag_is(records):
        return [each.records for each in await lags.lags() if each.consumer == "notifier"] == [records]

    try:
        await add_replies(backend, receivers, turns[:BACKLOG])
        async with consumers(settings, "notifier"):
            await until(lambda: len(live.taken) == BACKLOG and hangs.tries and len(fails.tries) > 1)
            await add_replies(backend, receivers, [BACKLOG])
            await until(lambda: len(live.taken) == BACKLOG + 1)
            await until(lambda: lag_is(4 * (BACKLOG + 1)))
        assert {post["data"]["reply"] for post in hangs.tries + fails.tries} == {0}

        hangs.answer = lambda _: 204
        async with consumers(settings, "notifier"):
            await add_replies(backend, receivers, [BACKLOG + 1])
            await until(lambda: len(live.taken) >= len(turns) and len(hangs.taken) >= len(turns))
            fails.answer = lambda _: 204
            await refuses.listen()
            await until(lambda: lag_is(0))
    finally:
        await lags.close()
    assert [[post["data"]["reply"] for post in each.taken] for each in receivers.values()] == [turns] * 4


async def test_a_backlog_passes_between_copies_as_they_come_and_go(sp, settings, receiver, new_receiver, monkeypatch):
    live, backend = await new_receiver().listen(), sp._connected().backend
    receiver.answer = lambda _: 500
    monkeypatch.setenv("SAFEPOINT_WEBHOOKS", json.dumps([receiver.entry("reply"), live.entry("reply", tenant="live")]))

    async def add(turn):
        await add_replies(backend, ["dead", "live"], [turn])
        await until(lambda: turn in live.replies)

    async def copies_are(count):
        return (await running_copies(settings, ["notifier"]))["notifier"] == count

    async with contextlib.AsyncExitStack() as second:
        async with consumers(settings, "notifier"):
            await add(0)
            await second.enter_async_context(consumers(settings, "notifier"))
            await until(lambda: copies_are(2))
            await add(1)
        await add(2)
        receiver.answer = lambda _: 204
        await until(lambda: 2 in receiver.replies)
    assert receiver.replies == live.replies == [0, 1, 2]
