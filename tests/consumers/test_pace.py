"""A consumer pauses between batches only when it is up to date."""

import asyncio
import os

from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.group import HeartbeatRequest

from safepoint.adapters.kafka.client import Client
from safepoint.core.ports import Topic
from safepoint.pipeline.runtime.consumer import Consumer
from safepoint.pipeline.runtime.middleware import Pace
from tests.consumers.test_offsets import Recorder
from tests.support.waiting import until

AN_HOUR = 3_600_000


async def test_a_backlog_of_records_too_large_to_fill_a_batch_is_read_without_a_pause(sp, settings):
    backend, stopping = sp._connected().backend, asyncio.Event()
    for _ in range(6):
        await backend.log.append(Topic.HANDOFFS, b"key", os.urandom(200_000))
    recorder = Recorder(backend)
    consuming = asyncio.create_task(Consumer(settings, recorder, Pace(2000, AN_HOUR, AN_HOUR)).run(stopping))
    try:
        await until(lambda: len(recorder.values()) == 6, 60)
    finally:
        stopping.set()
        await consuming
    assert len(recorder.batches) > 1


async def test_a_consumer_that_is_up_to_date_sends_no_fetch_during_its_pause(sp, settings, monkeypatch):
    backend, stopping, sent, send = sp._connected().backend, asyncio.Event(), [], Client.send
    monkeypatch.setattr(Client, "send", lambda *all_, **more: sent.append(type(all_[2])) or send(*all_, **more))
    recorder = Recorder(backend)
    await backend.log.append(Topic.HANDOFFS, b"key", b"first")
    consuming = asyncio.create_task(Consumer(settings, recorder, Pace(2000, AN_HOUR, AN_HOUR)).run(stopping))
    try:
        await until(recorder.values, 60)
        sent.clear()
        await backend.log.append(Topic.HANDOFFS, b"key", b"second")
        await until(lambda: sent.count(HeartbeatRequest) >= 2)
    finally:
        stopping.set()
        await consuming
    assert (recorder.values(), FetchRequest in sent) == ([b"first"], False)
