"""The record limit follows the topics, and a record over it stops nothing else."""

import asyncio
import random

import pytest

from safepoint import Evidence, LeaseLost, MessageTooLarge, StateTooLarge
from safepoint.adapters.kafka import size_limits
from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.common.dead_letters import read_dead_letters
from safepoint.core.log.keys import format_key
from safepoint.core.ports import Topic
from safepoint.tools.doctor.examine import examine
from tests.support.pipeline import client, consumers
from tests.support.topics import cap_messages
from tests.support.waiting import until

CAP = 1_000_000


def noise(size, seed=0):
    """Text that compresses very little."""
    return "".join(map(chr, random.Random(seed).choices(range(93, 127), k=size)))


def patient(settings, **options):
    return client(settings, lease_seconds=30, timeout_seconds=20, **options)


@pytest.fixture
async def log(settings):
    opened = KafkaLog(settings.model_copy(update={"timeout_seconds": 20}))
    yield opened
    await opened.close()


@pytest.fixture
def requests(monkeypatch):
    """The size of each produce request, and the kind of every other."""
    seen, send = [], Cluster.send

    async def noting(self, broker, request, *more, **options):
        is_write = type(request).__name__ == "ProduceRequest"
        seen.append(len(request.body) if is_write else request)
        return await send(self, broker, request, *more, **options)

    monkeypatch.setattr(Cluster, "send", noting)
    return seen


@pytest.mark.parametrize("keys", ["off", format_key("a", bytes(32))], ids=["plain", "encrypted"])
async def test_a_state_over_the_topics_limit_is_refused_and_one_just_under_it_is_stored(settings, keys):
    await cap_messages(settings, CAP, [Topic.CHECKPOINTS])
    async with patient(settings, encryption_keys=keys) as sp:
        async with sp.run("case") as run:
            run.state["text"] = noise(CAP)
            with pytest.raises(StateTooLarge) as refused:
                await run.checkpoint("step_completed")
            assert 0.74 * CAP < refused.value.limit < CAP
            run.state["text"] = fits = noise(refused.value.limit - 1000)
            await run.checkpoint("step_completed")
        assert (await sp.state("case"))["text"] == fits


async def test_an_open_run_follows_a_limit_that_is_lowered_and_raised_again(settings, sp, monkeypatch):
    monkeypatch.setattr(size_limits, "_FRESH_SECONDS", 0)
    async with sp.run("case") as run:
        await run.checkpoint("step_completed")
        await cap_messages(settings, CAP, [Topic.CHECKPOINTS])
        run.state["text"] = large = noise(2 * CAP)
        with pytest.raises(StateTooLarge):
            await run.checkpoint("step_completed")
        run.state["text"] = "small"
        await run.checkpoint("step_completed")
        await cap_messages(settings, 4 * CAP, [Topic.CHECKPOINTS])
        run.state["text"] = large
        await run.checkpoint("step_completed")
    assert (await sp.state("case"))["text"] == large


async def test_a_queued_record_that_kafka_refuses_frees_the_run_for_its_next_opening(settings, sp, monkeypatch):
    monkeypatch.setattr(size_limits, "_FRESH_SECONDS", 600)
    with pytest.raises(LeaseLost, match="Open the run again"):
        async with sp.run("case") as run:
            run.state["text"] = "saved"
            await run.checkpoint("step_completed")
            await cap_messages(settings, CAP, [Topic.CHECKPOINTS])
            run.state["text"] = noise(2 * CAP)
            with pytest.raises(StateTooLarge, match="Open the run again"):
                await run.checkpoint("step_completed")
            await run.checkpoint("step_completed")
    async with sp.run("case") as run:
        assert run.state == {"text": "saved"}
        await run.checkpoint("step_completed")


async def test_a_turn_that_a_lowered_limit_refuses_is_taken_again_and_so_is_the_next(settings):
    async with patient(settings) as sp, consumers(settings, "persister"):

        @sp.conversation("support", attempts=2)
        async def support(turn):
            return noise(2 * CAP) if turn.message == "large" else "ok"

        assert (await sp.send("support", "a", "small", message_id="1")).value == "ok"
        await cap_messages(settings, CAP, [Topic.CHECKPOINTS])
        assert (await sp.send("support", "a", "large", message_id="2")).status == "failed"
        assert (await sp.send("support", "a", "small", message_id="3")).value == "ok"


async def test_an_effect_whose_result_is_too_large_is_known_to_have_run(settings, sp, monkeypatch):
    monkeypatch.setattr(size_limits, "_FRESH_SECONDS", 0)
    calls = []

    async def pay(idempotency_key):
        calls.append(1)
        await cap_messages(settings, CAP, [Topic.CHECKPOINTS])
        return noise(2 * CAP)

    async with sp.run("case") as run:
        with pytest.raises(StateTooLarge, match="did run"):
            await run.effect("pay", pay)
        await run.checkpoint("step_completed")
    page = await sp._connected().backend.log.read(Topic.CHECKPOINTS, *await where(sp, "case"))
    assert len(calls) == 1
    assert any(b"did run" in each.value for each in page.messages)


async def where(sp, run_id):
    key = sp._ref(run_id, None).key.encode()
    return await sp._connected().backend.log.partition_of(Topic.CHECKPOINTS, key), 0


async def test_every_other_kind_of_record_is_refused_alone(settings):
    await cap_messages(settings, CAP)
    large = noise(CAP)
    async with patient(settings) as sp:
        async with sp.run("case") as run:
            await run.checkpoint("step_completed")
            for refused in (
                lambda: sp.signal("case", "note", large),
                lambda: sp.start("agent", "other", input=large),
                lambda: sp.fork("case", state={"text": large}),
                lambda: sp.profiles.put("ann", {"notes": large}),
                lambda: run.claim(
                    "address", large, confidence=0.9, evidence=[Evidence(source="call", excerpt="my address")]
                ),
            ):
                with pytest.raises(StateTooLarge):
                    await refused()
            await run.checkpoint("step_completed")
        with pytest.raises(MessageTooLarge, match=r"limit is 98\d,\d\d\d"):
            await sp.send("support", "a", large, message_id="1")


async def test_a_dead_letter_that_does_not_fit_is_kept_without_its_message(settings, sp, log):
    await cap_messages(settings, CAP, [Topic.DEAD_LETTERS])
    for value in (noise(CAP - 10_000).encode(), b"small"):
        await log.append(Topic.CLAIMS, b"key", value)

    async def both():
        return len(letters := await read_dead_letters(sp._connected().backend)) == 2 and letters

    async with consumers(settings, "gate"):
        assert [(each.too_large, each.value) for each in await until(both)] == [(True, None), (False, b"small")]


async def test_batches_keep_under_a_cap_on_requests_and_cost_no_other_request(settings, requests):
    log = KafkaLog(settings.model_copy(update={"timeout_seconds": 20, "kafka_request_bytes_max": 500_000}))
    try:
        await log.partitions(Topic.STEPS)
        requests.clear()
        values = [random.Random(seed).randbytes(120_000) for seed in range(20)]
        await asyncio.gather(*(log.append(Topic.STEPS, b"%d" % n, value) for n, value in enumerate(values)))
        assert all(isinstance(each, int) for each in requests)
        assert 400_000 < max(requests) < 500_000
        with pytest.raises(StateTooLarge):
            await log.append(Topic.STEPS, b"key", bytes(500_000))
    finally:
        await log.close()


async def test_small_records_get_in_beside_one_that_a_lowered_limit_refuses(settings, log):
    await log.append(Topic.STEPS, b"key", b"first")
    await cap_messages(settings, 100_000, [Topic.STEPS])
    values = [random.Random(seed).randbytes(200_000 if seed == 3 else 40_000) for seed in range(8)]
    results = await asyncio.gather(*(log.append(Topic.STEPS, b"key", each) for each in values), return_exceptions=True)
    assert isinstance(results.pop(3), StateTooLarge)
    assert results == list(range(1, 8))


async def test_a_server_that_hides_its_limit_teaches_it_by_a_refusal(settings, log, monkeypatch):
    monkeypatch.setattr(size_limits, "value_bytes_max", lambda *_: 10 * CAP)
    await cap_messages(settings, CAP, [Topic.STEPS])
    with pytest.raises(StateTooLarge):
        await log.append(Topic.STEPS, b"key", random.Random(0).randbytes(2 * CAP))
    await log.refresh_limits()
    assert log.value_bytes_max(Topic.STEPS) < 2 * CAP


def test_event_hubs_cap_is_known_from_its_address(settings):
    azure = settings.model_copy(update={"kafka": "bank.servicebus.windows.net:9093"})
    assert CAP < size_limits.value_bytes_max(azure, None) < 1_046_528 < size_limits.value_bytes_max(settings, None)


async def test_the_doctor_gives_the_limit(settings):
    await cap_messages(settings, CAP)
    (finding,) = [each for each in await examine(settings) if "StateTooLarge" in each.message]
    assert (finding.level, "748,404 bytes" in finding.message) == ("warning", True)
