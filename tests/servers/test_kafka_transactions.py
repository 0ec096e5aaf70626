"""Another system's transactions leave markers and aborted records in our topics. They are no data, lag or gap."""

import asyncio
import json

import pytest

from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.lag import LagReader
from safepoint.admin.recovery.loss import _restart_of
from safepoint.common.continuity import Gap, find_gaps
from safepoint.common.dead_letters import read_dead_letters
from safepoint.common.scanning import covered_until, whole_topic
from safepoint.core.customers.profiles import customer_key, seal_profile
from safepoint.core.ports import Topic
from tests.support.kafka import Transactions, closing
from tests.support.pipeline import consumers
from tests.support.stores import sql
from tests.support.waiting import until


@pytest.fixture
async def backend(sp):
    return sp._connected().backend


@pytest.fixture
async def transact(settings, backend):
    """Write a transaction to partition 0, end it by `commit` or `abort`, and wait for its marker."""
    producer = await asyncio.to_thread(Transactions, settings.kafka, settings.namespace)

    async def write(topic, *values, end, key=b"key", meanwhile=None):
        await asyncio.to_thread(producer.begin, topic_name(settings, topic), 0, *values, key=key)
        if meanwhile:
            await meanwhile()
        marker = (await backend.log.ends(topic))[0]
        await asyncio.to_thread(getattr(producer, end))

        async def has_marker():
            return (await backend.log.read(topic, 0, marker)).next > marker

        await until(has_marker)

    return write


async def test_a_reader_gets_only_committed_records_from_any_offset(backend, transact):
    log, topic = backend.log, Topic.CONTACTS

    async def check_that_nothing_open_is_read():
        page = await log.read(topic, 0, 2)
        assert (page.messages, page.next, page.end) == ([], 2, 4)

    await transact(topic, b"first", end="commit")
    await transact(topic, b"aborted", b"aborted too", end="abort", meanwhile=check_that_nothing_open_is_read)
    await transact(topic, b"last", end="commit")
    assert [(each.offset, each.value) async for each in whole_topic(log, topic)] == [(0, b"first"), (5, b"last")]
    for offset in range(1, 6):
        assert [each.value for each in (await log.read(topic, 0, offset)).messages] == [b"last"]
    assert await covered_until(log, (topic, 0), 0, {0, 5}, 7) == 7
    assert await covered_until(log, (topic, 0), 3, (), 7) == 5, "A record that is missing is not passed."


async def test_accepting_a_loss_finds_where_to_restart_among_markers(backend, transact):
    log, place = backend.log, (Topic.PROFILES, 0)
    for value, end in (b"stored", "commit"), (b"aborted", "abort"), (b"new", "commit"):
        await transact(Topic.PROFILES, value, end=end)
    stored, new = (await log.read(*place, 0)).messages
    for last in stored, new:
        assert await _restart_of(log, Gap(place, 100, last.at, 0, 6)) == (last.offset + 1, last.at)


async def test_the_hydrator_is_given_no_aborted_record_and_has_no_lag(settings, backend, transact):
    envelope = {"specversion": "1.0", "id": "1", "source": "/pbx", "type": "safepoint.contact.started"}
    contact = json.dumps(envelope | {"data": {"contact_id": "call-1", "customer": "c-1"}}).encode()
    await transact(Topic.CONTACTS, b"It would be a dead letter.", end="abort")
    await transact(Topic.CONTACTS, contact, end="commit")

    async def lag():
        return [(each.records, each.seconds > 0) for each in await reader.lags() if each.consumer == "hydrator"]

    async def has_no_lag():
        return await lag() == [(0, False)]

    async with closing(LagReader(settings)) as reader:
        async with consumers(settings, "hydrator"):
            await until(lambda: backend.hot.contexts.staged(customer_key("default", "c-1")))
            await until(has_no_lag)
        await transact(Topic.CONTACTS, contact, end="abort")
        assert await has_no_lag()
        await transact(Topic.CONTACTS, contact, end="commit")
        assert await lag() == [(2, True)]
    assert await read_dead_letters(backend) == []


async def test_the_persister_passes_markers_between_records_and_at_the_end(sp, settings, backend, transact):
    def profile(customer):
        return seal_profile(backend.keys, "default", customer, backend.now(), [], {"tier": "gold"})

    async def write(customer, end):
        await transact(Topic.PROFILES, profile(customer), end=end, key=customer_key("default", customer).encode())

    for customer, end in ("first", "commit"), ("aborted", "abort"), ("last", "commit"):
        await write(customer, end)
    async with consumers(settings, "persister"):
        await sp._connected().require_persisted(Topic.PROFILES, None, 30)
    await write("later", "commit")
    assert await find_gaps(backend) == []
    async with consumers(settings, "persister"):
        await sp._connected().require_persisted(Topic.PROFILES, None, 30)
    stored = await sql(settings, "SELECT customer FROM profiles")
    assert sorted(customer for (customer,) in stored) == ["first", "last", "later"]
