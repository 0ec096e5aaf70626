"""Keys, a customer whose card number is everywhere, and a search of the servers for it."""

import base64
import contextlib

import cramjam
import pytest

from safepoint import EffectInDoubt, Evidence
from safepoint.core.ports import Topic
from tests.support.stores import messages_of, redis_keys, redis_of, sql

CARD = "4929123412341234"
PHONE = "+14155550134"
EVIDENCE = [Evidence(source="transcript:1", excerpt=f"my card is {CARD}")]


def key(name, fill=None):
    return f"{name}:{base64.b64encode((fill or name).encode().ljust(32, b'.')).decode()}"


def with_keys(settings, *keys):
    return type(settings)(**settings.model_dump() | {"encryption_keys": ",".join(keys) or "off"})


async def order(card, idempotency_key):
    return {"replaces": card}


async def never_called(card, idempotency_key):
    pytest.fail("the effect was started")


async def time_out(card, idempotency_key):
    raise TimeoutError(f"no answer about {card}")


async def serve(sp, customer, card=CARD, phone=PHONE):
    """Puts the card number in every kind of content. Leaves one run finished, one open, and a fork."""
    await sp.profiles.put(customer, addresses=[phone], card=card)
    async with sp.run(f"{customer}-done", customer=customer) as run:
        run.state["card"] = card
        await run.effect("order", order, card)
        await run.finish({"card": card}, summary=f"replaced {card}")
    async with sp.run(f"{customer}-open", customer=customer) as run:
        run.state["transcript"] = [f"turn {turn}: {card}" for turn in range(500)]
        await run.checkpoint("account_verified")
        await run.claim("card", card, confidence=0.99, evidence=EVIDENCE, wait=30)
        await run.propose("refund", f"refund {card}", action={"card": card}, confidence=0.7, evidence=EVIDENCE)
        await run.handoff("fraud", f"look at {card}")
        with contextlib.suppress(EffectInDoubt):
            await run.effect("freeze", time_out, card)
    await sp.signal(f"{customer}-open", "upload", card)
    await sp.fork(f"{customer}-open", new_id=f"{customer}-fork")


def _readings(value):
    """As it is, and as anyone could unpack it without a key."""
    yield value
    with contextlib.suppress(cramjam.DecompressionError):
        yield bytes(cramjam.zstd.decompress(value))


def _holds(value, text):
    shifted = (base64.urlsafe_b64encode(b"x" * pad + text.encode())[4:-4] for pad in range(3))
    spellings = [text.encode(), *(each for each in shifted if len(each) >= 8)]
    return any(spelling in reading for reading in _readings(value) for spelling in spellings)


async def tables_holding(settings, text):
    found = set()
    for (table,) in await sql(settings, "SELECT tablename FROM pg_tables WHERE schemaname = $1", settings.namespace):
        cells = [cell for row in await sql(settings, f"SELECT * FROM {table}") for cell in row]
        if any(_holds(cell if isinstance(cell, bytes) else str(cell).encode(), text) for cell in cells):
            found.add(table)
    return found


async def topics_holding(settings, text):
    found = set()
    for topic in Topic:
        for message in await messages_of(settings, topic):
            if any(_holds(part or b"", text) for part in (message.key, message.value, *dict(message.headers).values())):
                found.add(topic)
    return found


async def redis_holding(settings, text):
    reads = {b"string": ["GET"], b"hash": ["HGETALL"], b"set": ["SMEMBERS"], b"zset": ["ZRANGE", 0, -1]}
    reads[b"stream"] = ["XRANGE", "-", "+"]
    found = set()
    async with redis_of(settings) as redis:
        for name in await redis_keys(settings):
            if (kind := await redis.type(name)) != b"none":
                command, *arguments = reads[kind]
                if text in repr((name, await redis.execute_command(command, name, *arguments))):
                    found.add(name)
    return found


def stored(world):
    return repr(world._servers.postgres.tables)


async def replay(world, topic, messages):
    for message in messages:
        await world.sp._connected().backend.log.append(topic, message.key, message.value)
    await world.settle()


def messages(world, topic):
    return [each for (name, _), some in world._servers.kafka.messages.items() if name is topic for each in some]


async def assert_gone(world):
    await world.settle()
    assert CARD not in stored(world)
    assert "mira" not in stored(world)
    assert await world.sp.runs(customer="mira") == []
