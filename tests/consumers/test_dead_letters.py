import asyncio
import json

import pytest

from safepoint import Unavailable
from safepoint.common.dead_letters import read_dead_letters
from safepoint.common.scanning import whole_topic
from safepoint.core.names import RunRef
from safepoint.core.ports import Message, Topic
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.runtime import handler
from tests.support.pipeline import cli, consumers
from tests.support.stores import count_rows, messages_of
from tests.support.waiting import until

CAUSES = ["bad_header", "null_value", "invalid_json", "unknown_version"]


async def send_four_bad(log, topic, key):
    future = json.dumps({"v": 99, "specversion": "9.0", "card": "4111111111111111"}).encode()
    for value, headers in ((b"{}", [("h", b"\xff")]), (None, []), (b'{"card": 4111111111111111', []), (future, [])):
        await log.append(topic, key, value, headers)


async def letters_by_topic(sp):
    causes = {}
    for letter in await read_dead_letters(sp._connected().backend):
        assert "4111" not in letter.cause
        causes.setdefault(letter.topic, []).append(letter.cause.split(":")[0])
    return causes


async def test_every_consumer_dead_letters_bad_records_and_goes_on(sp, settings, collector):
    log, key = sp._connected().backend.log, RunRef("default", "case").key.encode()
    topics = [Topic.CHECKPOINTS, Topic.STEPS, Topic.CLAIMS, Topic.CONTACTS, Topic.PROFILES]
    for topic in topics:
        await send_four_bad(log, topic, key)

    async def all_refused():
        return await letters_by_topic(sp) == dict.fromkeys(topics, CAUSES)

    async with consumers(settings, "persister", "gate", "hydrator", "tracer"):
        async with sp.run("case") as run:
            await run.checkpoint("tool_called")
            assert (await run.claim("f", 1, confidence=0, evidence=[], wait=30)).status == "queued_for_review"
        await until(all_refused)
        await until(sp.reviews.list)
        await until(lambda: len(collector.spans) == 4)
    assert await count_rows(settings, "records") == 3


async def test_a_dead_letter_is_listed_without_its_content_and_retried_whole(sp, settings):
    await send_four_bad(sp._connected().backend.log, Topic.CLAIMS, b"key")
    async with consumers(settings, "gate"):
        await until(lambda: letters_by_topic(sp))
    listed = await cli(settings, "dead-letters", "list", "--json")
    assert [each["cause"].split(":")[0] for each in listed.json()] == CAUSES
    assert "4111" not in listed.out

    retried = (await cli(settings, "dead-letters", "retry", "--all", "--json")).json()
    assert retried == {"retried": [each["id"] for each in listed.json()]}
    sent = [(each.key, each.value, list(each.headers)) for each in await messages_of(settings, Topic.CLAIMS)]
    assert sent[4:] == sent[:4]
    again = await cli(settings, "dead-letters", "retry", listed.json()[0]["id"])
    assert (again.status, "no dead letter" in again.err) == (1, True)


async def test_a_flood_of_bad_records_halts_the_consumer_instead_of_draining_the_topic(sp, settings, monkeypatch):
    monkeypatch.setattr(handler, "BAD_IN_A_ROW_MAX", 3)
    await send_four_bad(sp._connected().backend.log, Topic.CLAIMS, b"key")
    with pytest.raises(handler.Halt, match="bad records in a row"):
        async with consumers(settings, "gate") as (gate,):
            await asyncio.wait([gate], timeout=30)


async def test_a_batch_that_an_outage_brings_back_makes_its_dead_letters_once(world, monkeypatch):
    monkeypatch.setattr(handler, "BAD_IN_A_ROW_MAX", 3)
    backend = world.sp._connected().backend
    persister = Persister(backend)
    await world.stop("postgres")
    for _ in range(3):
        with pytest.raises(Unavailable):
            await persister.handle([Message(Topic.CHECKPOINTS, 0, offset, b"key", b"{") for offset in range(2)])
    assert len([each async for each in whole_topic(backend.log, Topic.DEAD_LETTERS)]) == 2
