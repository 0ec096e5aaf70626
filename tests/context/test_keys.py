import os

import orjson
import pytest

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.adapters.servers import system_clock
from safepoint.core.customers.context import open_staged
from safepoint.core.customers.profiles import Profile, customer_key, profile_content, reencrypt_profile, seal_profile
from safepoint.core.errors import BadRecord, KeyMissing
from safepoint.core.log.codec import parse
from safepoint.core.log.keys import Keyring
from safepoint.core.policy.model import Policy
from safepoint.core.ports import Changes, Topic
from safepoint.pipeline.hydrator.handler import Hydrator
from safepoint.pipeline.persister.handler import Persister
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.calls import Contacts

OLD, NEW, CARD = {"old": b"o" * 32}, {"new": b"n" * 32}, "4111111111111111"


def ring(keys):
    return Keyring(keys, os.urandom)


class Bank:
    """Each call is made by a process with the keys given. The persister has none."""

    def __init__(self):
        self.servers = MemoryServers(system_clock, partitions=1)

    def backend(self, keys):
        backend = self.servers.backend()
        backend.keys = ring(keys)
        return backend

    def messages(self, topic):
        return self.servers.kafka.messages[topic, 0]

    def contacts(self, keys):
        connection = Connection(self.backend(keys), Policy())
        return Contacts(lambda: connection, "t")

    async def put(self, keys, customer, address):
        raw = seal_profile(ring(keys), "t", customer, 0, [address], {"card": CARD})
        await self.backend(keys).log.append(Topic.PROFILES, customer_key("t", customer).encode(), raw)
        await Persister(self.backend({})).handle(self.messages(Topic.PROFILES))
        return raw

    async def hydrate(self, keys):
        await Hydrator(self.backend(keys)).handle(self.messages(Topic.CONTACTS)[-1:])

    async def call_from(self, keys, address):
        await self.contacts(keys).send(call := os.urandom(8).hex(), address=address)
        await self.hydrate(keys)
        return await self.contacts(keys).context(call)


@pytest.fixture
def bank():
    return Bank()


async def test_nothing_readable_is_stored_and_content_is_bound_to_its_customer(bank):
    raw = await bank.put(OLD, "mira", "+447700900123")
    assert (await bank.call_from(OLD, "+44 7700 900123")).staged
    tables = bank.servers.redis.context_tables
    stored = repr((bank.servers.kafka.messages, bank.servers.postgres.tables.profiles, tables.staged.items))
    staged = open_staged(ring(OLD), "t", "mira", tables.staged.get(customer_key("t", "mira")))
    assert staged.content.profile == {"card": CARD}
    assert "old." in stored and CARD not in stored and "900123" not in stored
    assert "mira" not in repr(tables.links.items)
    assert parse(Profile, raw).address_keys != ring({}).hashes("address", "t", "+447700900123")

    for tenant, customer in (("t", "sam"), ("u", "mira")):
        moved = parse(Profile, orjson.dumps(orjson.loads(raw) | {"tenant": tenant, "customer": customer}))
        with pytest.raises(BadRecord, match="wrong_tag"):
            profile_content(ring(OLD), moved)
        with pytest.raises(BadRecord, match="wrong_tag"):
            open_staged(ring(OLD), tenant, customer, tables.staged.get(customer_key("t", "mira")))


async def test_turning_encryption_on_and_rotating_lose_nobody(bank):
    plain, old = await bank.put({}, "plain", "a@x.example"), await bank.put(OLD, "old", "b@x.example")
    await bank.put({}, "mother", "home@x.example")
    await bank.put(NEW, "son", "home@x.example")

    async def found(keys, *names):
        return [(await bank.call_from(keys, f"{name}@x.example")).customer for name in names]

    assert await found(NEW | OLD, "a", "b", "home") == ["plain", "old", None]
    rows = [reencrypt_profile(ring(NEW | OLD), raw) for raw in (plain, old)]
    assert not any(CARD.encode() in row.raw for row in rows)
    assert await bank.backend({}).store.commit(Changes(profiles={row.key: row for row in rows}))
    assert await found(NEW, "a", "b") == ["plain", "old"]


@pytest.mark.parametrize("keys", [{}, NEW, {"old": b"x" * 32}], ids=["none", "missing", "wrong"])
@pytest.mark.parametrize(
    ("sender", "customer"), [(OLD, None), ({}, "mira"), ({}, None)], ids=["encrypted", "named", "by address"]
)
async def test_a_missing_key_is_an_error_and_loses_nothing(bank, keys, sender, customer):
    await bank.put(OLD, "mira", "+447700900123")
    await bank.contacts(sender).send("call", customer=customer, address="+447700900123")
    with pytest.raises(KeyMissing):
        await bank.hydrate(keys)
    assert not bank.messages(Topic.DEAD_LETTERS)
    await bank.hydrate(OLD)
    assert (await bank.contacts(OLD).context("call")).staged
    with pytest.raises(KeyMissing):
        await bank.contacts(keys).context("call")


async def test_a_damaged_profile_is_missing_and_holds_up_nobody(bank):
    await bank.put(OLD, "mira", "a@x.example")
    await bank.put(OLD, "sam", "b@x.example")
    mira, sam = bank.servers.postgres.tables.profiles.values()
    mira.raw = orjson.dumps(orjson.loads(mira.raw) | {"content": orjson.loads(sam.raw)["content"]})
    contacts = bank.contacts(OLD)
    for name in "ab":
        await contacts.send(name, address=f"{name}@x.example")
    await Hydrator(bank.backend(OLD)).handle(bank.messages(Topic.CONTACTS))
    assert not (await contacts.context("a")).staged
    await contacts.send("named", customer="mira")
    await bank.hydrate(OLD)
    assert "profile" in (await contacts.context("named")).missing
    assert (await contacts.context("b")).staged


@pytest.mark.parametrize("keys", [{}, OLD], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    ("stored", "arrives", "customer"),
    [
        ("+525500000123", "whatsapp:+5215500000123", "mira"),
        ("+5215500000123", "+52 55 0000 0123", "mira"),
        ("5215500000123", "+525500000123", "mira"),
        ("5215500000123@c.us", "5215500000123@c.us", "mira"),
        ("22507000123", "22507000123", "mira"),
        ("266696687", "266696687", None),
        ("sip:withheld@pbx.example", "sip:withheld@pbx.example", None),
    ],
)
async def test_a_profile_that_the_first_release_stored_is_matched_rightly(bank, keys, stored, arrives, customer):
    await bank.put(keys, "mira", stored)  # As that release normalised it.
    assert (await bank.call_from(keys, arrives)).customer == customer
