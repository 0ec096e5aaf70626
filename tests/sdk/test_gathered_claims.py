"""Claims that are made together share their requests, and each is sent and judged once."""

import asyncio
from collections import Counter

from safepoint import Evidence, Unavailable
from safepoint.core.engine.claims import ClaimIndex
from safepoint.core.log.entries import ClaimEntry
from safepoint.core.log.journal import Journal
from safepoint.core.ports import Topic
from safepoint.sdk.client import setup_of


def claim_all(run, values, wait=30):
    run.source("call", "I lost it")
    said = [Evidence(source="call", excerpt="I lost it")]
    return asyncio.gather(
        *(run.claim(f"field_{at}", each, confidence=0.99, evidence=said, wait=wait) for at, each in enumerate(values))
    )


def logged(world, topic):
    return [each for (at, _), found in world._servers.kafka.messages.items() if at is topic for each in found]


def watch_copies(world, before=lambda: None):
    """Return the size of each request that the client makes to the gate's topic."""
    log, requests = setup_of(world.sp).connected().backend.log, []
    append_all = log.append_all

    async def watched(topic, messages):
        if topic is Topic.CLAIMS:
            requests.append(len(messages))
            for _ in range(200):  # As on a network, all else that is ready runs before the answer comes.
                await asyncio.sleep(0)
            before()
        return await append_all(topic, messages)

    log.append_all = watched
    return requests


async def test_each_gathered_claim_is_copied_once_and_after_it_is_in_the_log(world):
    def all_are_in_the_log():
        assert sum(b'"kind":"claim"' in each.value for each in logged(world, Topic.CHECKPOINTS)) == 100

    requests, hints = watch_copies(world, all_are_in_the_log), []
    async with world.sp.run("case") as run:
        with setup_of(world.sp).connected().hints.calling(run._opened.ref.key, lambda: hints.append(1)):
            verdicts = await claim_all(run, range(100))
        assert {each.status for each in verdicts} == {"committed"}
        assert run.facts == {f"field_{each}": each for each in range(100)}
    await world.settle()
    assert requests == [100]
    assert len(logged(world, Topic.CLAIMS)) == 100
    assert sum(b'"kind":"verdict"' in each.value for each in logged(world, Topic.CHECKPOINTS)) == 100
    assert len(hints) < 10, "one hint wakes every waiter"


async def test_an_outage_costs_gathered_claims_two_attempts_and_the_next_call_sends_them(world):
    def refuse():
        if is_down:
            raise Unavailable("Kafka is down.")

    is_down, requests = True, watch_copies(world, refuse)
    async with world.sp.run("case") as run:
        assert {each.status for each in await claim_all(run, range(30), wait=0)} == {"pending"}
        assert requests == [30, 30]
        is_down = False
        await run.finish()
    await world.settle()
    assert len((await world.sp.show("case")).facts) == 30


async def test_a_claim_that_is_made_during_a_send_goes_in_the_next(world):
    requests = watch_copies(world)
    async with world.sp.run("case") as run:
        first = claim_all(run, [0])
        while not requests:
            await asyncio.sleep(0)
        verdicts = await claim_all(run, [0, 1]) + await first
        assert ({each.status for each in verdicts}, requests) == ({"committed"}, [1, 1])
    assert set(Counter(each.value for each in logged(world, Topic.CLAIMS)).values()) == {1}


async def test_a_copy_that_has_become_too_large_does_not_hold_up_the_others(world):
    watch_copies(world, lambda: world._servers.kafka.value_bytes_max.update({Topic.CLAIMS: 5000}))
    async with world.sp.run("case") as run:
        await claim_all(run, ["x" * 10_000, 1, 2], wait=0)
    await world.settle()
    assert (await world.sp.show("case")).facts == {"field_1": 1, "field_2": 2}


def test_the_index_follows_a_journal_that_gains_and_drops_claims():
    journal, index = Journal(), ClaimIndex()
    for number in range(30):
        journal.claims[str(number)] = ClaimEntry.model_construct(field="abc"[number % 3])
        if number % 4 == 0:
            del journal.claims[list(journal.claims)[number % len(journal.claims)]]
        field = "ab"[number % 2]
        expected = [claim_id for claim_id, claim in journal.claims.items() if claim.field == field]
        assert list(index.claims_on(journal, field)) == expected
