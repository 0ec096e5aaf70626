"""The content of a skipped record follows a change of key, and goes when its run or its customer does."""

import os

import pytest

from safepoint.adapters.postgres.key_rows import KeyRows
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.core.customers.privacy_events import PrivacyEvent
from safepoint.core.customers.profiles import Profile, customer_key, profile_content, seal_profile
from safepoint.core.log.codec import content_of, decode, parse, seal
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.log.records import Kind, Outcome
from safepoint.core.log.skips import Skip, Skipped
from safepoint.core.names import RunRef
from safepoint.core.ports import Changes, Message, Topic
from safepoint.pipeline.persister.projection import add_record
from tests.support.stores import sql

REF, CUSTOMER = RunRef("default", "case"), customer_key("default", "c-1")
OLD, NEW = {"old": b"o" * 32}, {"new": b"n" * 32}
FIRST = seal(REF, Kind.FENCE, 1, {"salt": "0"}, NO_KEYS, {"event": "opened"})


@pytest.fixture
async def store(settings):
    async with PostgresStore(settings) as opened:
        yield opened


async def commit(store, *records, **more):
    partition = Topic.CHECKPOINTS, 0
    offsets, heads = await store.heads([REF.key])
    changes = Changes({partition: (offsets[partition], offsets[partition] + 1)}, **more)
    for record in records:
        add_record(changes, heads, REF.key, record)
    assert await store.commit(changes)


def skipped(offset, value, topic=Topic.CHECKPOINTS, **names):
    skip = Skip(skip=offset, v=1, digest="0" * 32, at=1, actor="ops", reason="A test.", **names)
    return Skipped(skip, Message(topic, 0, offset, None, value))


async def bodies(settings):
    return [body for (body,) in await sql(settings, "SELECT body FROM skips ORDER BY place")]


async def test_skipped_content_is_counted_under_its_key_and_reencrypted(settings, store):
    old, both, new = (Keyring(each, os.urandom) for each in (OLD, NEW | OLD, NEW))
    record = seal(REF, Kind.CHECKPOINT, 1, {"salt": "0", "data": "said"}, old, {"event": "saved"}).raw
    values = [record.replace(b'"v":1', b'"v":2'), b"\xff"]
    profile = seal_profile(old, "default", "c-1", 1, [], {"tier": "gold"})
    skips = [skipped(offset, value, run_key=REF.key) for offset, value in enumerate(values)]
    await commit(store, FIRST, skipped=[*skips, skipped(2, profile, Topic.PROFILES, customer_key=CUSTOMER)])
    async with KeyRows(settings, both) as rows:
        assert await rows.counts() == {None: 1, old.label: 2}
        assert sum([count async for count in rows.reencrypt()]) == 3
        assert await rows.counts() == {new.label: 3}
    later, junk, profile = await bodies(settings)
    assert content_of(decode(later.replace(b'"v":2', b'"v":1'), new)).data == "said"
    assert (junk, profile_content(new, parse(Profile, profile)).fields) == (b"\xff", {"tier": "gold"})


@pytest.mark.parametrize("outcome", [Outcome.ERASED, Outcome.PURGED, Outcome.DELETED, Outcome.LOST])
async def test_skipped_content_goes_with_its_run(settings, store, outcome):
    await commit(store, FIRST, skipped=[skipped(0, b"said", run_key=REF.key)])
    assert await bodies(settings) == [b"said"]
    fields = {"event": "removed", "outcome": outcome, "subject": FIRST.id, "seen": 1, "due": 1}
    await commit(store, seal(REF, Kind.ERASE, 2, {"salt": "0"}, NO_KEYS, fields))
    assert await bodies(settings) == [None]


async def test_skipped_content_goes_with_its_customer(settings, store):
    await commit(store, skipped=[skipped(0, b"said", Topic.PROFILES, customer_key=CUSTOMER)])
    assert await bodies(settings) == [b"said"]
    erased = PrivacyEvent(mark="erased", v=1, id="1" * 32, customer_key=CUSTOMER, tenant="default", at=2, actor=None)
    await commit(store, marks=[erased])
    assert await bodies(settings) == [None]


async def test_skipped_content_that_retention_would_never_find_is_not_kept(settings, store):
    of_no_stored_run = skipped(0, b"said", run_key=REF.key, customer_key=CUSTOMER)
    await commit(store, skipped=[of_no_stored_run, skipped(1, b"said"), skipped(2, b"said", Topic.PROFILES)])
    assert await bodies(settings) == [None] * 3
