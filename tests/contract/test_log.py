import pytest

from safepoint import LogGap
from safepoint.core.ports import Page, Topic


async def read_all(log, topic, partition, offset=0, key=None):
    messages = []
    while True:
        page = await log.read(topic, partition, offset, key)
        messages, offset = messages + page.messages, page.next
        if offset >= page.end:
            return messages


async def test_an_append_is_read_back_as_it_was_written(backend, other):
    log, topic = backend.log, Topic.CONTACTS
    expected = dict.fromkeys(Topic, 3) | {Topic.DEAD_LETTERS: 1, Topic.ACCESS: 1}
    assert {each: await log.partitions(each) for each in Topic} == expected
    assert [await log.partition_of(topic, key) for key in (b"a", b"b", b"c", b"abc")] == [1, 2, 1, 0]
    assert await log.read(topic, 1, 0) == Page([], 0, 0)
    before = backend.now() // 1000 * 1000
    assert await log.append(topic, b"a", b"\x00\xff", [("name", b"text"), ("none", None)]) == 0
    assert await log.append(topic, b"a", None) == 1
    first, second = await read_all(other.log, topic, 1)
    assert (first.topic, first.partition, first.offset, first.key, first.value) == (topic, 1, 0, b"a", b"\x00\xff")
    assert list(first.headers) == [("name", b"text"), ("none", None)]
    assert (second.offset, second.value, list(second.headers)) == (1, None, [])
    assert before <= first.at <= second.at <= backend.now()
    assert [await log.bounds(topic, each) for each in range(3)] == [(0, 0), (0, 2), (0, 0)]
    assert await log.ends(topic) == {0: 0, 1: 2, 2: 0}
    assert await log.ends(topic, [1]) == {1: 2}
    assert await log.bounds(Topic.STEPS, 1) == (0, 0)
    await log.append(Topic.STEPS, None, b"no key")
    (keyless,) = await read_all(log, Topic.STEPS, await log.partition_of(Topic.STEPS, b""))
    assert keyless.key is None


async def test_a_batch_keeps_its_order_and_is_read_from_any_offset_by_key(backend):
    log, topic = backend.log, Topic.CHECKPOINTS
    batch = [(key, b"%d" % number) for number in range(600) for key in (b"a", b"b", b"c")]
    await log.append_all(topic, [])
    await log.append_all(topic, batch)
    assert [(each.key, each.value) for each in await read_all(log, topic, 1)] == [e for e in batch if e[0] != b"b"]
    assert [each.offset for each in await read_all(log, topic, 1, 701, b"c")] == list(range(701, 1200, 2))
    unmatched = await log.read(topic, 1, 0, b"other")
    assert (unmatched.messages, unmatched.next > 0, unmatched.end) == ([], True, 1200)
    assert await log.read(topic, 1, 1200) == Page([], 1200, 1200)
    for outside in (-1, 1201):
        with pytest.raises(LogGap):
            await log.read(topic, 1, outside)
