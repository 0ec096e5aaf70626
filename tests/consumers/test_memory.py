"""What a reader of the log has in hand is bounded in bytes after decompression."""

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from safepoint.adapters.kafka import consuming, inflating, reader
from safepoint.adapters.kafka.batches import Allowance, Fetched
from safepoint.common import dead_letters
from safepoint.common.dead_letters import read_dead_letters, retry_dead_letter, waiting_dead_letters
from safepoint.common.scanning import pages
from safepoint.core.log.unreadable import Unreadable
from safepoint.core.names import RunRef
from safepoint.core.ports import EVERYTHING, LATEST, Topic
from safepoint.pipeline.persister.handler import Persister
from safepoint.sdk.chain import reader as chain_reader
from tests.privacy.common import messages
from tests.support.pipeline import consumers
from tests.support.poison import append_foreign_batch
from tests.support.waiting import until

MIB = 1024 * 1024
CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


def batch_of(codec, values):
    builder = DefaultRecordBatchBuilder(2, CODECS[codec], 0, -1, -1, -1, 2**30)
    for offset, value in enumerate(values):
        builder.append(offset, 7, b"key", value, [("name", b"value")])
    return bytes(builder.build())


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_of_any_codec_is_read_whole_within_the_bound_and_refused_over_it(monkeypatch, codec):
    monkeypatch.setattr(inflating, "BATCH_BYTES_MAX", 3 * MIB)

    def read(values, offset=0):
        fetched = Fetched((Topic.CONTACTS, 0), offset, batch_of(codec, values), ())
        return list(fetched.messages(Allowance(1), check_crcs=True)), fetched.next_fetch_offset

    for values in ([b"a" * 500, None, b"c"], [b"a" * MIB, b"b" * MIB, b"c"]):
        found, end = read(values, offset=1)
        assert ([each.value for each in found], end) == (values[1:], 3)
        assert (found[0].key, found[0].headers, found[0].at) == (b"key", [("name", b"value")], 7000)
    (refused,), end = read([b"a" * MIB] * 4)
    assert (type(refused), refused.offset, end) == (Unreadable, 3, 4)


def taken_from(data, allowance=1):
    fetched = Fetched((Topic.CONTACTS, 0), 0, bytes(data), ())
    return list(fetched.messages(Allowance(allowance), check_crcs=True)), fetched.next_fetch_offset


@pytest.mark.parametrize(("version", "codec"), [(0, "gzip"), (1, "gzip"), (1, "snappy"), (1, "lz4")])
def test_a_batch_in_a_legacy_format_has_the_same_bound(monkeypatch, version, codec):
    monkeypatch.setattr(inflating, "BATCH_BYTES_MAX", 3 * MIB)

    def read(values):
        builder = LegacyRecordBatchBuilder(version, CODECS[codec], 2**30)
        for offset, value in enumerate(values):
            builder.append(offset, 7, b"key", value)
        return taken_from((len(values) - 1).to_bytes(8) + builder.build()[8:])  # A broker sets the last offset.

    found, end = read([b"a" * MIB, b"b"])
    assert ([each.value for each in found], end) == ([b"a" * MIB, b"b"], 2)
    (refused,), end = read([b"a" * MIB] * 4)
    assert (type(refused), refused.offset, end) == (Unreadable, 3, 4)


@pytest.mark.parametrize("codec", [0, CODECS["zstd"]])
def test_headers_count_against_a_batchs_bound_and_a_polls(monkeypatch, codec):
    monkeypatch.setattr(inflating, "BATCH_PARTS_MAX", 1000)

    def batch(offset, *header_counts):
        builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 2**30)
        for number, count in enumerate(header_counts):
            builder.append(number, 7, None, b"a" * 300, [("", None)] * count)
        return offset.to_bytes(8) + builder.build()[8:]

    assert [len(each.headers) for each in taken_from(batch(0, 499, 499))[0]] == [499, 499]
    for counts in ([499, 500], [0] * 1001):
        assert [type(each) for each in taken_from(batch(0, *counts))[0]] == [Unreadable]
    assert taken_from(batch(0, 900) + batch(1, 900), allowance=50_000)[1] == 1


async def test_a_backlog_that_compresses_well_comes_in_bounded_polls_and_pages(sp, settings, monkeypatch):
    monkeypatch.setattr(consuming, "POLL_BYTES", MIB)
    monkeypatch.setattr(reader, "PAGE_BYTES_DECOMPRESSED", MIB)
    sizes, handle, backend = [], Persister.handle, sp._connected().backend

    async def measured(self, batch):
        sizes.append(sum(len(each.value) for each in batch))
        return await handle(self, batch)

    monkeypatch.setattr(Persister, "handle", measured)
    for name in "abc":
        async with sp.run(name) as run:
            for number in range(4):
                run.state["reply"] = f"{number} " + "I am sorry. " * 50_000
                await run.checkpoint("step_completed")
    async with consumers(settings, "persister"):
        await sp._connected().require_persisted(Topic.CHECKPOINTS, None, 60)
    for number, end in (await backend.log.ends(Topic.CHECKPOINTS)).items():
        found = [page async for page in pages(backend.log, (Topic.CHECKPOINTS, number), 0, end)]
        assert [each.offset for page in found for each in page] == list(range(end))
        sizes += [sum(len(each.value) for each in page) for page in found]
    assert MIB < max(sizes) < 2 * MIB


async def test_a_foreign_batch_that_inflates_hugely_is_one_dead_letter_and_stops_nobody(sp, settings):
    backend = sp._connected().backend
    partition = await backend.log.partition_of(Topic.CHECKPOINTS, RunRef("default", "case").key.encode())
    for topic in (Topic.CHECKPOINTS, Topic.CONTACTS):
        await append_foreign_batch(settings, topic, partition, [bytes(MIB)] * 40)
    async with sp.run("case") as run:
        run.state["after"] = True

    async def letters():
        found = {(each.id, each.consumer, each.too_large, each.cause[:15]) for each in await read_dead_letters(backend)}
        return len(found) == 2 and found

    async with consumers(settings, "persister", "hydrator"):
        await sp._connected().require_persisted(Topic.CHECKPOINTS, None, 60)
        assert await until(letters) == {
            (f"checkpoints:{partition}:39", "persister", True, "batch_too_large"),
            (f"contacts:{partition}:39", "hydrator", True, "batch_too_large"),
        }
    assert await sp.state("case") == {"after": True}


@pytest.mark.parametrize("down", ["persister", "postgres"])
async def test_a_read_of_a_long_tail_keeps_only_what_it_was_asked_for(world, monkeypatch, down):
    monkeypatch.setattr(chain_reader, "_TAIL_BYTES", 50_000)
    world._servers.kafka._page_messages = 2
    await world.stop("persister")
    async with world.sp.run("case") as run:
        for number in range(30):
            run.state["reply"] = f"{number} " * 10_000
            await run.checkpoint("step_completed")
    await world.stop(down)
    reading = chain_reader.Reader(world.sp._connected().backend, RunRef("default", "case"))
    assert len((await reading.read(LATEST)).entries) < 8
    assert len((await reading.read(EVERYTHING)).entries) >= 30
    assert (await world.sp.state("case"))["reply"].startswith("29 ")


async def test_a_long_list_of_dead_letters_leaves_their_messages_in_the_log_until_each_is_needed(world, monkeypatch):
    monkeypatch.setattr(dead_letters, "_KEPT_BYTES_MAX", 2000)
    backend = world.sp._connected().backend
    await backend.log.append_all(Topic.CLAIMS, [(b"key", b"%d" % number * 1000) for number in range(3)])
    await world.settle()
    await world.stop("gate")
    letters = await waiting_dead_letters(backend)
    assert [each.value for each in letters] == [b"0" * 1000, None, None]
    await retry_dead_letter(backend, letters[2])
    assert messages(world, Topic.CLAIMS)[-1].value == b"2" * 1000
    assert len(await waiting_dead_letters(backend)) == 2
