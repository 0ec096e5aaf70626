"""Copies of Postgres's real data directory: restored in its place, and beside it."""

import asyncio
import contextlib
import shutil
from datetime import UTC, datetime, timedelta

import asyncpg
import psutil
import pytest
from aiokafka.admin import AIOKafkaAdminClient

from safepoint import ConfigError, InvalidArgument, LogGap, OnHold, RunErased, RunNotFound
from safepoint.adapters.servers import server_backend
from safepoint.core.names import RunRef
from safepoint.core.ports import LATEST, Topic
from safepoint.core.times import to_datetime
from safepoint.local import temporary_stack
from safepoint.local.plan import PLAN_FILE, read_plan
from safepoint.local.ports import HOST, free_ports
from safepoint.sdk.chain.reader import Reader
from tests.recovery.common import CARD, Provider, contents, stored, the_review, turn
from tests.recovery.runbook import Operator
from tests.support.desk import Desk
from tests.support.pipeline import client, consumers
from tests.support.stores import messages_of, redis_keys, sql, wipe_redis
from tests.support.waiting import until


@pytest.fixture(scope="module")
def postgres():
    with temporary_stack(start=False) as own:
        own.postgres.start()
        yield own.postgres


@pytest.fixture
async def live(settings, postgres):
    """The namespace, with a Postgres of its own."""
    moved = settings.model_copy(update={"postgres_url": postgres.url})
    await Operator(moved).run("safepoint migrate")
    return moved


@pytest.fixture
async def sp(live):
    async with client(live, lease_seconds=30, timeout_seconds=20) as connected:
        yield connected


def take_snapshot(server, target):
    """As a volume snapshot does: every file at one instant, with no warning to Postgres."""
    family = [psutil.Process(server.pid)]
    family[0].suspend()
    try:
        family += family[0].children()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        shutil.copytree(server.data_dir, target)
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def beside(server):
    """A second Postgres, not yet started, on a snapshot of the first."""
    with temporary_stack(start=False) as second:
        plan = read_plan(server.directory.parent / PLAN_FILE).model_copy(update={"postgres_port": free_ports(1)[0]})
        (second.directory / PLAN_FILE).write_text(plan.model_dump_json())
        second.postgres.directory.mkdir(0o711)
        take_snapshot(server, second.postgres.data_dir)
        yield second.postgres


async def test_a_restored_data_directory_is_refilled_and_nothing_is_missing(live, sp, postgres, tmp_path):
    refund = Provider()
    async with consumers(live, "persister", "gate"):
        await sp.profiles.put("mira", card=CARD)
        await turn(sp, "mira-1", "mira", card=CARD)
        await turn(sp, "before", "noor", turns=1)
        desk = Desk(sp)
        await desk.say({"refund": 1})
        await stored(sp)
        busy = asyncio.gather(*(turn(sp, f"during-{each}", turns=1) for each in range(20)))
        await asyncio.to_thread(take_snapshot, postgres, tmp_path / "snapshot")
        await busy

        await turn(sp, "before", "noor", refund, turns=2)
        async with sp.run("reviewed", customer="noor") as run:
            await run.claim("intent", "lost", confidence=0.1, evidence=[], wait=30)
            await run.propose("goodwill", conclusion="owed", action={"pay": 5}, confidence=0.9, evidence=[])
        for review in await sp.reviews.list():
            await sp.reviews.assess(review.id, "Agreed.", reviewer="ana")
            await sp.reviews.decide(review.id, "approve", reviewer="ana")
        for message in ("bye", {"refund": 2}):
            paid = await desk.say(message)
        await sp.profiles.put("noor", addresses=["+447700900123"], tier="gold")
        await sp.place_hold(customer="noor")
        await sp.place_hold(run="during-0")
        await sp.erase("mira")
        await stored(sp)
        whole = await contents(live)
        assert all(whole[table] for table in ("reviews", "claims", "profiles", "addresses", "removals", "marks"))

        await asyncio.to_thread(postgres.kill)
        shutil.rmtree(postgres.data_dir)
        shutil.move(tmp_path / "snapshot", postgres.data_dir)
        await asyncio.to_thread(postgres.start)
        assert "automatic recovery in progress" in postgres.log_file.read_text()
        await Operator(live).follow("Restore a snapshot")

        async def refilled():
            return await contents(live) == whole

        await until(refilled, 60)
        await wipe_redis(live)
        await turn(sp, "before", "noor", refund)
        assert len(refund.keys) == 1
        async with client(live, timeout_seconds=20) as other:
            assert await desk.say({"refund": 2}, sp=other, message_id="m3") == paid
        assert ((await desk.say("again")).run, desk.bank.paid) == (paid.run, [1, 2])
        with pytest.raises(RunErased):
            await sp.state("mira-1")
        with pytest.raises(OnHold):
            await sp.erase("noor")
    assert "mira" not in str(await contents(live))


async def outside(settings):
    """All that a replay must leave alone."""
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.kafka)
    await admin.start()
    try:
        names = [name for name, _ in await admin.list_consumer_groups() if settings.namespace in name]
        groups = {name: await admin.list_consumer_group_offsets(name) for name in names}
    finally:
        await admin.close()
    topics = {topic: len(await messages_of(settings, topic)) for topic in Topic}
    return groups, topics, await contents(settings)


async def kafka_time(settings):
    """Of the latest record, once Kafka's clock has moved on from it."""
    messages = [*await messages_of(settings, Topic.CHECKPOINTS), *await messages_of(settings, Topic.PROFILES)]
    latest = to_datetime(max(each.at for each in messages))
    await until(lambda: datetime.now(UTC) > latest + timedelta(milliseconds=2))
    return latest.isoformat()


async def test_a_copy_beside_the_live_store_shows_the_past_and_changes_nothing(live, sp, postgres):
    with contextlib.ExitStack() as servers:
        async with consumers(live, "persister"):
            await sp.profiles.put("mira", card=CARD)
            await turn(sp, "mira-1", "mira", card=CARD)
            await turn(sp, "case", "noor", balance=10)
            await turn(sp, "untouched", note="same")
            too_early = await kafka_time(live)
            await turn(sp, "held", note="kept")
            await sp.place_hold(run="held")
            await stored(sp)
            restored = servers.enter_context(beside(postgres))

            await turn(sp, "case", balance=20)
            await sp.profiles.put("noor", tier="gold")
            async with sp.run("handed") as run:
                await run.handoff("fraud", "Wants a person.")
            await sp._connected().backend.log.append(Topic.CHECKPOINTS, b"key", b"not a record")
            desk = Desk(sp)
            chat = (await desk.say("before")).run
            when = await kafka_time(live)
            await desk.say("after")

            await turn(sp, "case", balance=-999)
            await sp.profiles.put("noor", tier="none")
            await turn(sp, "later", note="new")
            later = await kafka_time(live)
            await sp.erase("mira")
            await sp.lift_hold(run="held")
            await sp.delete("held")
            await stored(sp)
        await asyncio.to_thread(restored.start)
        copy = live.model_copy(update={"postgres_url": restored.url})
        operator = Operator(live, COPY=restored.url, WHEN=when, RUN="case")
        await wipe_redis(live)
        before, as_restored = await outside(live), await contents(copy)

        await refusals(operator, live, restored.url, too_early)
        assert await contents(copy) == as_restored

        replayed, differences, listed, shown, history = await operator.follow("Look at the past")
        assert "2 run(s) removed and 1 customer(s) erased" in replayed
        assert [line.split()[:4] for line in differences.splitlines()[2:]] == [
            ["changed", "run", "default", "case"],
            ["changed", "run", "default", chat],
            ["changed", "profile", "default", "noor"],
            ["new", "run", "default", "later"],
        ]
        assert {line.split()[0] for line in listed.splitlines()[2:]} == {"case", "untouched", "handed", chat}
        past = await operator.json(f"SAFEPOINT_POSTGRES_URL=$COPY safepoint runs transcript {chat}")
        assert [each["content"] for each in past] == ["before", "You said before"]
        with pytest.raises(ConfigError, match="nothing is exported"):
            await operator.run("SAFEPOINT_POSTGRES_URL=$COPY safepoint runs export")
        assert '"balance": 20' in shown
        assert history.count("step_completed") == 2
        assert "mira" not in str(await contents(copy))
        await only_reads(copy)
        assert (await outside(live), await redis_keys(live)) == (before, {})

        await turn(sp, "case")  # It leaves a hot copy, with which an opening needs no Postgres.
        await only_reads(copy)
        await nothing_overruns_it(operator, copy)
        await operator.run(f"safepoint recover replay --copy $COPY --until {later}")
        nowhere = f"{HOST}:{free_ports(1)[0]}"
        async with client(copy, kafka=nowhere, redis_url=f"redis://{nowhere}") as past:
            assert (await past.state("case"), await past.state("later")) == ({"balance": -999}, {"note": "new"})
        assert "mira" not in str(await contents(copy))

        await sql(live, "DELETE FROM records WHERE run = $1 AND depth = 2", RunRef("default", "untouched").key)
        await sql(live, "DELETE FROM runs WHERE id = 'handed'")
        found = (await operator.json("safepoint recover diff --copy $COPY --limit 2"))["differences"]
        assert [(each["change"], each["id"]) for each in found] == [("inconsistent", "untouched"), ("gone", "handed")]
        table = (await operator.run("safepoint recover diff --copy $COPY --limit 1")).output
        for text in ("In the copy", "untouched", "1 of 2. Raise --limit"):
            assert text in table, table


async def refusals(operator, live, copy_url, too_early):
    replay = "safepoint recover replay --copy {} --until {}"
    with pytest.raises(ConfigError, match="the same database"):
        await operator.run(replay.format(f"{live.postgres_url}?application_name=alias", "$WHEN"))
    with pytest.raises(ConfigError, match="already past"):
        await operator.run(replay.format("$COPY", too_early))
    for when, problem in {"2999-01-01T00:00Z": "in the future", "02/03/2026": "year first"}.items():
        with pytest.raises(InvalidArgument, match=problem):
            await operator.run(replay.format("$COPY", when))
    as_a_persister = await asyncpg.connect(live.postgres_url)
    try:
        with pytest.raises(ConfigError, match="may be a live store"):
            swapped = replay.format(live.postgres_url, datetime.now(UTC).isoformat())
            await operator.run(f"SAFEPOINT_POSTGRES_URL={copy_url} {swapped}")
    finally:
        await as_a_persister.close()


async def only_reads(copy):
    async with client(copy) as past:
        assert await past.state("case") == {"balance": 20}
        assert await past.verify("case") == 3
        with pytest.raises(RunNotFound):
            await past.state("later")
        for removed in ("mira-1", "held"):
            with pytest.raises((RunErased, RunNotFound)):
                await past.state(removed)
        handoff = await the_review(past, "handed")
        for write in (
            past.run("case").__aenter__,
            past.run().__aenter__,
            lambda: past.start("agent"),
            lambda: past.signal("case", "hello"),
            lambda: past.cancel("case"),
            lambda: past.fork("case"),
            lambda: past.delete("case"),
            lambda: past.erase("noor"),
            lambda: past.profiles.put("noor", tier="gold"),
            lambda: past.reviews.hand_back(handoff, reviewer="ana"),
        ):
            with pytest.raises(ConfigError, match="can only be read"):
                await write()


async def nothing_overruns_it(operator, copy):
    frozen = await contents(copy)
    await operator.run("SAFEPOINT_POSTGRES_URL=$COPY safepoint migrate")
    with pytest.raises(ConfigError, match="can only be read"):
        await operator.run("SAFEPOINT_POSTGRES_URL=$COPY safepoint recover accept-loss --yes")
    with pytest.raises(ConfigError, match="can only be read"):
        async with consumers(copy, "persister") as (persister,):
            await until(persister.done, 60)
    unaware = server_backend(copy)  # As of a client that connected while the copy was down.
    try:
        with pytest.raises(LogGap, match="frozen in the past"):
            await Reader(unaware, RunRef("default", "case")).read(LATEST)
    finally:
        await unaware.close()
    assert await contents(copy) == frozen
