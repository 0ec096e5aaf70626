import asyncio

import pytest

from safepoint import KeyMissing
from safepoint.common.dead_letters import read_dead_letters, retry_dead_letter
from safepoint.core.ports import Topic
from safepoint.testing import World
from tests.privacy.common import (
    CARD,
    EVIDENCE,
    PHONE,
    key,
    never_called,
    order,
    redis_holding,
    serve,
    tables_holding,
    topics_holding,
    with_keys,
)
from tests.support.pipeline import cli, client, consumers
from tests.support.stores import messages_of, trim_log, wipe_redis
from tests.support.waiting import until

PATIENT = {"lease_seconds": 30, "timeout_seconds": 20}


async def fill(sp):
    """Adds what `serve` does not reach: a contact, staged context, a review's notes, and dead letters."""
    connection = sp._connected()
    await serve(sp, "mira")
    await connection.require_persisted(Topic.CHECKPOINTS, None, 60)
    await connection.require_persisted(Topic.PROFILES, None, 60)
    review = next(each for each in await sp.reviews.list() if each.kind == "proposal")
    await sp.reviews.assess(review.id, f"saw {CARD}", reviewer="r1")
    await sp.contacts.send("call-1", address=PHONE)
    hint = await sp.contacts.context("call-1", wait=60)
    assert (hint.customer, hint.staged) == ("mira", True)
    await connection.backend.log.append(Topic.CLAIMS, b"k", f'{{"broken": "{CARD}'.encode())
    await until(lambda: read_dead_letters(connection.backend))
    await connection.require_persisted(Topic.CHECKPOINTS, None, 60)


async def test_without_a_key_the_search_finds_the_card_everywhere(settings, sp, pipeline):
    await fill(sp)
    assert await topics_holding(settings, CARD) == set(Topic) - {Topic.STEPS, Topic.CONTACTS, Topic.ACCESS}
    assert await topics_holding(settings, PHONE) == {Topic.CONTACTS, Topic.PROFILES}
    assert await tables_holding(settings, CARD) == {"records", "profiles"}
    assert len(await redis_holding(settings, CARD)) >= 2


async def test_with_a_key_it_is_in_no_topic_table_redis_value_or_log(settings, caplog):
    caplog.set_level("INFO")
    keyed = with_keys(settings, key("a"))
    async with consumers(settings, "persister"), consumers(keyed, "gate", "hydrator"), client(keyed, **PATIENT) as sp:
        await fill(sp)
        await trim_log(settings, Topic.CLAIMS)  # The broken message was never ours to encrypt.
        for text in (CARD, PHONE):
            assert await topics_holding(settings, text) == set()
            assert await tables_holding(settings, text) == set()
            assert await redis_holding(settings, text) == set()
        assert await redis_holding(settings, '"a.')

        (letter,) = await read_dead_letters(sp._connected().backend)
        await retry_dead_letter(sp._connected().backend, letter)
        assert [CARD.encode() in each.value for each in await messages_of(settings, Topic.CLAIMS)] == [True]
        for _ in ("from the hot copy", "from Postgres"):
            async with sp.run("mira-open") as run:
                assert (run.facts["card"], run.state["transcript"][-1]) == (CARD, f"turn 499: {CARD}")
            await wipe_redis(settings)
    assert "dead letters" in caplog.text
    assert CARD not in caplog.text


async def test_no_span_holds_content():
    async with World() as world:
        await serve(world.sp, "mira")
        spans = await world.spans()
    assert any(span.failed for span in spans)
    assert CARD not in repr(spans)


@pytest.mark.parametrize("keys", [None, key("b"), key("a", "wrong")], ids=["none", "another", "wrong"])
async def test_without_the_key_nothing_opens_and_nothing_is_lost(keys):
    async with World() as world:
        right, wrong = await world.client(encryption_keys=key("a")), await world.client(encryption_keys=keys)
        async with right.run("case") as run:
            await run.effect("order", order, CARD)
            run.state["card"] = CARD
        for _ in ("a hot copy", "none"):
            with pytest.raises(KeyMissing, match="'a'"):
                async with wrong.run("case"):
                    pass
        with pytest.raises(KeyMissing):
            await wrong.state("case")
        assert await wrong.status("case") == "working"
        async with right.run("case") as run:
            assert run.state == {"card": CARD}
            assert await run.effect("order", never_called, CARD) == {"replaces": CARD}


@pytest.mark.parametrize("keys", [None, key("b"), key("a", "wrong")], ids=["none", "another", "wrong"])
async def test_a_process_without_the_key_writes_nothing_into_an_encrypted_run(keys):
    async with World() as world:
        async with (await world.client(encryption_keys=key("a"))).run("case"):
            pass
        with pytest.raises(KeyMissing, match="'a'"):
            await (await world.client(encryption_keys=keys)).signal("case", "upload", CARD)


async def test_an_answer_under_a_key_that_the_writer_lacks_is_not_lost():
    async with World() as world:
        old, new = [await world.client(encryption_keys=keys) for keys in (key("a"), f"{key('b')},{key('a')}")]
        async with old.run("case") as run:
            await new.signal("case", "upload", CARD)
            with pytest.raises(KeyMissing):
                await run.wait_for("upload")
        async with new.run("case") as run:
            assert (await run.wait_for("upload")).value == CARD


async def test_off_reads_what_others_encrypt_and_encrypts_nothing():
    async with World() as world:
        on, off = [await world.client(encryption_keys=keys) for keys in (key("a"), f"off,{key('a')}")]
        async with on.run("theirs") as run:
            run.state["card"] = CARD
        async with off.run("ours") as run:
            run.state["card"] = CARD
        assert await off.state("theirs") == await world.sp.state("ours") == {"card": CARD}


async def test_a_gate_without_the_key_waits_for_it(settings, caplog):
    keyed = with_keys(settings, key("a"))
    async with client(keyed, **PATIENT) as sp, sp.run("case") as run:
        async with consumers(settings, "gate"):
            assert (await run.claim("card", CARD, confidence=0.99, evidence=EVIDENCE, wait=0)).status == "pending"
            await until(lambda: "process lacks" in caplog.text)
        async with consumers(keyed, "gate"):
            assert (await run.claim("card", CARD, confidence=0.99, evidence=EVIDENCE, wait=60)).status == "committed"
    assert await messages_of(settings, Topic.DEAD_LETTERS) == []


async def test_encryption_is_turned_on_for_old_data_and_its_key_replaced(settings, sp):
    first, both, second = (with_keys(settings, *keys) for keys in ([key("a")], [key("b"), key("a")], [key("b")]))
    async with consumers(settings, "persister"):
        async with consumers(with_keys(settings, "off", key("a")), "gate"):
            await serve(sp, "mira")
        async with client(first, **PATIENT) as keyed, keyed.run("mira-open") as run:
            run.state["added"] = CARD
        history = await sp.history("mira-done", everything=True)

        before = (await cli(both, "keys", "status", "--json")).json()
        assert [(each["id"], each["role"], each["rows"] > 0) for each in before["keys"]] == [
            ("b", "encrypts", False),
            ("a", "decrypts", True),
        ]
        refused = await cli(second, "keys", "reencrypt")
        assert (refused.status, "key_missing" in refused.err) == (1, True)
        assert (await cli(both, "keys", "reencrypt", "--json")).json()["reencrypted"] > 0
        after = (await cli(both, "keys", "status", "--json")).json()

    new, old = after["keys"]
    assert (after["unencrypted_rows"], old["rows"]) == (0, 0)
    assert new["rows"] == before["unencrypted_rows"] + before["keys"][1]["rows"]
    assert old["in_kafka_until"] > old["in_snapshots_taken_before"] > old["last_written"]
    assert old["advice"].startswith(f"It can go after {old['in_kafka_until'][:10]}")
    assert await tables_holding(settings, CARD) == await tables_holding(settings, PHONE) == set()
    await asyncio.gather(wipe_redis(settings), trim_log(settings, Topic.CHECKPOINTS))
    async with consumers(second, "hydrator"), client(second, **PATIENT) as keyed:
        assert await keyed.history("mira-done", everything=True) == history
        assert await keyed.verify("mira-done") == len(history)
        assert (await keyed.state("mira-open"))["added"] == CARD
        await keyed.contacts.send("call", address=PHONE)
        assert (await keyed.contacts.context("call", wait=60)).customer == "mira"
        async with keyed.run(customer="mira") as run:
            assert (await run.context()).profile["card"] == CARD
