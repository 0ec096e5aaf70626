"""A consumer group's offsets move past a batch only once its work is done."""

import asyncio
import contextlib

import pytest
from aiokafka import AIOKafkaConsumer, errors
from aiokafka.consumer.group_coordinator import GroupCoordinator

from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.servers import server_backend
from safepoint.core.errors import Unavailable
from safepoint.core.ports import Topic
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.runtime import consumer
from safepoint.pipeline.runtime.handler import Halt, Handler
from safepoint.pipeline.runtime.middleware import Pace
from tests.support.pipeline import consumers
from tests.support.stores import messages_of
from tests.support.waiting import until


class Recorder(Handler):
    name = "notifier"
    topics = (Topic.HANDOFFS,)

    def __init__(self, backend, then=None):
        super().__init__(backend)
        self.batches, self._then = [], then

    async def handle(self, messages):
        self.batches.append(messages)
        if self._then:
            await self._then()

    def values(self):
        return [message.value for batch in self.batches for message in batch]


@pytest.fixture
async def backend(settings):
    opened = server_backend(settings)
    yield opened
    await opened.close()


@contextlib.asynccontextmanager
async def consuming(settings, handler):
    stopping = asyncio.Event()
    task = asyncio.create_task(consumer.Consumer(settings, handler, Pace()).run(stopping))
    try:
        yield task
    finally:
        stopping.set()
        await task


async def lag(settings, name="notifier"):
    reader = LagReader(settings)
    try:
        return max((each.records for each in await reader.lags() if each.consumer == name), default=None)
    finally:
        await reader.close()


async def lag_reaches(settings, records, name="notifier"):
    async def reached():
        return await lag(settings, name) == records

    await until(reached)


async def fail():
    raise Unavailable("The receiver is down.")


async def hang():
    await asyncio.Event().wait()


@pytest.mark.parametrize("trouble", [fail, hang])
async def test_a_batch_that_is_unfinished_at_shutdown_goes_whole_to_the_next_copy(
    settings, backend, monkeypatch, trouble
):
    monkeypatch.setattr(consumer, "_STOP_SECONDS", 1)
    headers = [("binary", b"\xff"), ("null", None)]
    await backend.log.append(Topic.HANDOFFS, b"key", b"value", headers)
    first, second = Recorder(backend, trouble), Recorder(backend)
    async with consuming(settings, first):
        await until(lambda: first.batches)
        await lag_reaches(settings, 1)  # Lag is known, though no batch has ever succeeded.
    assert await lag(settings) == 1
    async with consuming(settings, second):
        await lag_reaches(settings, 0)
    assert [(each.value, list(each.headers)) for each in second.batches[0]] == [(b"value", headers)]


async def test_a_batch_that_ends_during_shutdown_is_committed(settings, backend):
    stopping = asyncio.Event()

    async def stop_meanwhile():
        await lag_reaches(settings, 1)
        stopping.set()
        await lag_reaches(settings, 1)

    await backend.log.append(Topic.HANDOFFS, b"key", b"value")
    await consumer.Consumer(settings, Recorder(backend, stop_meanwhile), Pace()).run(stopping)
    assert await lag(settings) == 0


async def test_a_halted_batch_is_not_committed(settings, backend):
    async def halt():
        await lag_reaches(settings, 1)
        raise Halt("A person must look.")

    await backend.log.append(Topic.HANDOFFS, b"key", b"value")
    with pytest.raises(Halt, match="must look"):
        async with consuming(settings, Recorder(backend, halt)) as task:
            await asyncio.wait([task], timeout=30)
    assert await lag(settings) == 1


async def test_a_commit_that_fails_is_sent_again(settings, backend, monkeypatch):
    handler, commit, failures = Recorder(backend), GroupCoordinator.commit_offsets, [errors.CommitFailedError()]

    async def fails_once(*arguments):
        if failures:
            raise failures.pop()
        await commit(*arguments)

    async with consuming(settings, handler):
        await lag_reaches(settings, 0)
        monkeypatch.setattr(GroupCoordinator, "commit_offsets", fails_once)
        await backend.log.append(Topic.HANDOFFS, b"a", b"first")
        await until(lambda: not failures)
        await lag_reaches(settings, 0)
    assert handler.values() == [b"first"]


async def test_the_persisters_group_catches_up_with_what_a_killed_copy_stored(sp, settings, backend):
    async with sp.run("case") as run:
        await run.checkpoint("account_verified")
    await Persister(backend).handle(await messages_of(settings, Topic.CHECKPOINTS))
    assert await lag(settings, "persister") > 0
    async with consumers(settings, "persister"):
        await lag_reaches(settings, 0, "persister")


async def test_a_quiet_topic_is_polled_once_so_the_consumer_never_sleeps(settings, backend, monkeypatch):
    poll, polls, ticks = AIOKafkaConsumer.getmany, [], []

    async def counted(*arguments, **options):
        polls.append(options)
        return await poll(*arguments, **options)

    class Ticking(Recorder):
        async def idle(self):
            ticks.append("tick")

    monkeypatch.setattr(AIOKafkaConsumer, "getmany", counted)
    async with consuming(settings, Ticking(backend)):
        await until(lambda: len(ticks) >= 3)
    assert len(polls) == 1
