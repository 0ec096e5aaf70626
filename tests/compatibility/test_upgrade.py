"""A live upgrade: the previous release's real processes and this release's share one namespace."""

import asyncio
import functools
import json
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest

from safepoint import Policy, Safepoint
from safepoint.common.dead_letters import read_dead_letters
from safepoint.settings import Settings
from tests.compatibility import agents, story
from tests.compatibility.release import Release
from tests.support.pipeline import client, consumers
from tests.support.waiting import until
from tests.workers.hosting import hosting, parked

ROOT = Path(__file__).parents[2]
SECRET = "not a secret: only these tests use it"
ASKED, APPROVED = ["committed", "queued_for_review", "pending"], ["committed", "committed", "approved"]
# Enough text that the run's next boundary is a snapshot.
SNAPSHOT = 100_000
pytestmark = pytest.mark.timeout(600)


@dataclass
class Deployment:
    settings: Settings
    old: Release
    new: Release
    sp: Safepoint  # Of this release, and not yet connected.
    ledger: Path

    def payments(self):
        return sorted(self.ledger.read_text().split())

    async def migrate(self):
        output = await self.new.command("migrate", "--no-sync")
        assert output.status == 0, output.err

    async def check_stored(self, payments):
        """Each payment was made once, every record is stored and verifies, and no consumer set one aside."""
        await story.caught_up(self.sp)
        assert self.payments() == sorted(payments)
        for run in await self.sp.runs(limit=1000):
            assert await self.sp.verify(run.id)
        assert await read_dead_letters(self.sp._connected().backend) == []


@pytest.fixture
async def live(request, previous_tree, new_namespace, tmp_path, monkeypatch):
    """A namespace that the previous release has made. It is encrypted, unless the test asks for `plain`."""
    keys = story.KEYS[getattr(request, "param", "encrypted")]
    settings = Settings(**new_namespace.model_dump() | {"encryption_keys": keys or "off", "lease_seconds": 3})
    ledger = tmp_path / "ledger"
    ledger.touch()
    monkeypatch.setenv("LEDGER", str(ledger))
    variables = settings.as_environment() | {
        "SAFEPOINT_ENCRYPTION_KEYS": keys or "",
        "SAFEPOINT_HOME": str(tmp_path),  # It has no local stack, whose key this release would use.
        "SAFEPOINT_GATEWAY_SECRET": SECRET,
        "OTEL_TRACES_EXPORTER": "none",
    }
    old, new = Release(previous_tree, variables, tmp_path / "old"), Release(ROOT, variables, tmp_path / "new")
    try:
        output = await old.command("migrate", "--partitions", "3")
        assert output.status == 0, output.err
        yield Deployment(settings, old, new, agents.host(client(settings, policy=Policy())), ledger)
    finally:
        await old.close()
        await new.close()


def paid(run_id, count):
    return [f"paid {each}" for each in entries(run_id, count)]


def entries(run_id, count):
    return [f"{run_id}:{number}" for number in range(1, count + 1)]


async def reviews_of(sp, run_id, count):
    async def are_listed():
        return len(await sp.reviews.list(run=run_id)) == count

    await until(are_listed, 60)


@pytest.mark.parametrize("live", ["encrypted", pytest.param("plain", marks=pytest.mark.slow)], indirect=True)
async def test_open_work_goes_on_through_an_upgrade_in_the_documented_order(live):
    sp, new = live.sp, functools.partial(agents.call, live.sp)
    for service in ("persister", "gate", "worker"):
        await live.old.start(service)
    old = await live.old.agent()
    assert await old("turn", "open", 1) == paid("open", 1)
    assert (await old("turn", "timed-out", 1)).startswith("effect_in_doubt")
    assert await old("ask", "asked-of-old") == await old("ask", "asked-of-new") == ASKED
    assert await old("chat", "I lost my card") == ["I lost my card"]
    for run_id in ("parked-1", "parked-2", "parked-3"):
        await old("start", run_id)
    await until(lambda: "parked-3:1" in live.payments(), 60)
    await old("keep_open", "owned")

    # Step 1: migrate, while an old agent writes.
    migrating, turns = asyncio.create_task(live.migrate()), 0
    while not migrating.done():
        turns += 1
        assert await old("turn", f"busy-{turns}", 1) == paid(f"busy-{turns}", 1)
        await asyncio.wait([migrating], timeout=0.2)
    await migrating

    # Step 2: new consumers join the old ones' groups, and then replace them. Old agents go on.
    async with sp, consumers(live.settings, "persister", "gate"):
        assert await old("turn", "open", 2) == paid("open", 2)
        await live.old.stop("persister", "gate")
        assert await old("ask", "asked-later") == ASKED
        await reviews_of(sp, "asked-later", 2)
        assert await new("approve", "asked-of-old") == await old("approve", "asked-of-new") == 2
        assert await old("ask", "asked-of-old", 30) == APPROVED
        await parked(sp, "parked-1")
        await new("signal", "parked-1")
        assert await sp.result("parked-1") == ["paid parked-1:1", "passport", "paid parked-1:2"]

        # Step 3: old and new agents and workers run side by side.
        assert (await new("try_to_open", "owned")).startswith("run_busy"), "an old owner is not taken for dead"
        assert await old("pay_and_close", "owned", 1) == paid("owned", 1)
        await new("keep_open", "owned")
        assert (await old("try_to_open", "owned")).startswith("run_busy")
        assert await new("pay_and_close", "owned", 2) == paid("owned", 2)
        for count, agent in enumerate([new, old, new, old], 3):
            assert await agent("turn", "open", count) == paid("open", count)
        assert await new("ask", "asked-of-new", 30) == APPROVED
        assert await new("chat", "card-1", True) == ["I lost my card", "Blocked card-1."]
        for agent in (new, old):
            assert (await agent("turn", "timed-out", 2)).startswith("effect_in_doubt")
        async with hosting(sp):
            await old("signal", "parked-2")
            assert await sp.result("parked-2") == ["paid parked-2:1", "passport", "paid parked-2:2"]
            await live.old.stop("worker")
            await old("signal", "parked-3")
            assert await sp.result("parked-3") == ["paid parked-3:1", "passport", "paid parked-3:2"]

        # An old agent dies in an effect. Its run passes on when its lease ends, and the effect is not repeated.
        old.send("turn", "killed", 1)
        await until(lambda: "killed:1" in live.payments())
        old.process.kill()
        assert (await new("turn", "killed", 1)).startswith("effect_in_doubt")

        await live.check_stored(
            [
                *entries("open", 6),
                *(each for run_id in ("owned", "parked-1", "parked-2", "parked-3") for each in entries(run_id, 2)),
                *(f"{run_id}:1" for run_id in ("timed-out", "killed", "asked-of-old", "asked-of-new")),
                *(f"busy-{number}:1" for number in range(1, turns + 1)),
            ]
        )


@pytest.mark.slow
@pytest.mark.parametrize("live", story.KEYS, indirect=True)
async def test_an_upgrade_in_the_wrong_order_says_so_and_loses_nothing(live):
    sp, new = live.sp, functools.partial(agents.call, live.sp)
    for service in ("persister", "gate"):
        await live.old.start(service)
    old = await live.old.agent()
    assert await old("turn", "open", 1) == paid("open", 1)

    # New processes before the migration.
    early = await live.new.command("runs", "signal", "open", "documents")
    assert (early.status != 0, "safepoint migrate" in early.err) == (True, True), early.err
    await live.new.start("persister")
    await until(lambda: "safepoint migrate" in live.new.log("persister"), 120)
    await live.new.close()
    assert await old("turn", "open", 2) == paid("open", 2)
    await live.migrate()

    @sp.conversation("support")
    async def support(turn):
        return f"You said {turn.message}."

    # New agents before the consumers. Plain runs go on, and the old persister waits at a conversation.
    async with sp:
        assert await new("turn", "open", 3) == paid("open", 3)
        assert await new("ask", "asked") == ASKED
        await reviews_of(sp, "asked", 2)
        assert await new("approve", "asked") == 2
        assert await new("ask", "asked", 30) == APPROVED
        async with sp.run("labelled", labels={"prompt": "b"}) as run:
            await run.usage(model="small", input_tokens=100)
            await run.finish(outcome="resolved")
        await story.caught_up(sp)
        reply = await sp.send("support", "chat-1", "hello", message_id="m1")
        assert reply.value == "You said hello."
        await live.old.logged("persister", "later release")
        assert await new("turn", "open", 4) == paid("open", 4)
        await live.old.stop("persister", "gate")
        async with consumers(live.settings, "persister", "gate"):
            await story.caught_up(sp)
            assert [each["content"] for each in await sp.transcript(reply.run)] == ["hello", "You said hello."]
            # The old persister dropped these, and the new one finds them in the records.
            (labelled,) = await until(lambda: sp.runs(labels={"prompt": "b"}, outcome="resolved"), 60)
            assert (await sp.show(labelled.id)).usage["small"].input_tokens == 100
            assert await old("turn", "open", 5) == paid("open", 5)
            assert live.payments() == sorted([*entries("open", 5), "asked:1"])


@pytest.mark.slow
async def test_the_consumers_can_be_rolled_back_before_the_agents_are_upgraded(live):
    await live.migrate()
    old = await live.old.agent()
    async with live.sp as sp:
        async with consumers(live.settings, "persister", "gate"):
            assert await old("turn", "open", 1) == paid("open", 1)
            assert await old("ask", "asked") == ASKED
            await old("start", "parked")
            await story.caught_up(sp)
        output = await live.old.command("migrate")
        assert output.status == 0, output.err
        for service in ("persister", "gate", "worker"):
            await live.old.start(service)
        assert await old("turn", "open", 2) == paid("open", 2)
        assert await old("approve", "asked") == 2
        assert await old("ask", "asked", 30) == APPROVED
        await old("signal", "parked")
        await sp.result("parked")
        await live.check_stored([*entries("open", 2), *entries("parked", 2), "asked:1"])

        # When the upgrade is made again, the reports take in what the old persister stored.
        await live.old.stop("persister")
        async with consumers(live.settings, "persister"):

            async def is_counted():
                return (await sp.report()).total.uncounted == 0

            await until(is_counted, 60)
            assert (await sp.report()).total.approvals.approved >= 1


@pytest.mark.slow
async def test_a_run_passes_between_old_and_new_owners(live):
    await live.migrate()
    sp, new = live.sp, functools.partial(agents.call, live.sp)
    old, doomed = await live.old.agent(), await live.new.agent()
    await live.old.start("hydrator")
    async with sp, consumers(live.settings, "persister", "gate", "hydrator"):
        # A new agent dies in an effect.
        doomed.send("turn", "killed", 1)
        await until(lambda: "killed:1" in live.payments())
        doomed.process.kill()
        assert (await old("turn", "killed", 1)).startswith("effect_in_doubt")

        # A cancel stops the other release's owner before its next effect.
        for run_id, owner, operator in ("canceled-1", old, new), ("canceled-2", new, old):
            await owner("turn", run_id, 1)
            await owner("keep_open", run_id)
            assert await operator("cancel", run_id) is None
            assert (await owner("pay_and_close", run_id, 2)).startswith(("run_finished", "lease_lost"))

        # Neither is served a profile that the other has replaced.
        for status, writer in ("active", old), ("frozen", new), ("closed", old):
            await writer("profile", status)
            await story.caught_up(sp)
            assert await old("profile") == await new("profile") == status

        # A contact is found by the release of the hydrator that took it. The other finds nobody, and does not fail.
        for sender, contact in (old, "call-1"), (new, "call-2"):
            found = [await sender("ring", contact), await old("caller", contact), await new("caller", contact)]
            assert set(found[1:]) in ({"c-1"}, {"c-1", None})

        # A thread goes both ways.
        assert await new("chat", "I lost my card") == ["I lost my card"]
        assert await old("chat", "card-1", True) == ["I lost my card", "Blocked card-1."]
        await old("chat", "And another")
        assert (await new("chat", "card-2", True))[1:] == ["Blocked card-1.", "And another", "Blocked card-2."]

        # A snapshot by a new agent has what an old one cannot keep. It refuses the run, and writes nothing.
        assert await old("turn", "long", 1, SNAPSHOT) == paid("long", 1)
        assert await new("turn", "long", 2, 3 * SNAPSHOT) == paid("long", 2)
        refusal = await old("turn", "long", 3)
        assert (refusal.startswith("bad_record"), "Upgrade safepoint" in refusal) == (True, True), refusal
        assert await new("turn", "long", 3) == paid("long", 3)

        await live.check_stored(["killed:1", "canceled-1:1", "canceled-2:1", *entries("long", 3)])


@pytest.mark.slow
async def test_old_and_new_gateways_and_consoles_serve_the_same_runs(live):
    token = (await live.old.command("tokens", "issue", "bot", "--role", "agent")).out.strip()
    await live.old.start("gateway", "--port", "0")
    await live.old.start("console", "--port", "0")
    await live.migrate()
    await live.new.start("gateway", "--port", "0")
    await live.new.start("console", "--port", "0")
    releases = live.old, live.new
    old, new = [json.loads(await each.logged("gateway", '"listening"'))["port"] for each in releases]
    options = {"trust_env": False, "timeout": 60, "follow_redirects": True}

    async with (
        live.sp as sp,
        consumers(live.settings, "persister", "gate"),
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, **options) as http,
    ):

        async def post(port, route, **body):
            response = await http.post(f"http://127.0.0.1:{port}/v1/runs/{route}", json=body)
            assert response.status_code == 200, response.text
            return response.json()

        # A load balancer sends each request of one opening to either release, and a retry to the other.
        for run_id, first, second in ("http-1", old, new), ("http-2", new, old):
            lease = (await post(first, f"{run_id}/open", customer="c-1"))["lease"]
            await post(second, f"{run_id}/renew", lease=lease)
            for port in (second, first):
                await post(port, f"{run_id}/checkpoint", lease=lease, seq=1, state={"turns": 1}, steps=["verify"])
            intent = {"lease": lease, "seq": 2, "name": "order", "args": ["card-1"]}
            started = await post(first, f"{run_id}/effects/intent", **intent)
            assert started["status"] == "start"
            assert await post(second, f"{run_id}/effects/intent", **intent) == started
            for port in (second, first):
                await post(port, f"{run_id}/effects/result", lease=lease, seq=3, name="order", value="order-17")
            await post(first, f"{run_id}/release", lease=lease, seq=4, state={"turns": 2})
            opened = await post(second, f"{run_id}/open")
            assert (opened["state"], opened["steps"], opened["in_doubt"]) == ({"turns": 2}, ["verify"], [])
            again = await post(first, f"{run_id}/effects/intent", **intent | {"lease": opened["lease"], "seq": 1})
            assert (again["status"], again["value"]) == ("applied", "order-17")
            evidence = [{"source": "transcript:1", "excerpt": "I lost my card"}]
            grounds = {"lease": opened["lease"], "confidence": 0.99, "evidence": evidence}
            for route, body in (
                ("claim", grounds | {"seq": 2, "field": "card_lost", "value": True, "wait": 0}),
                ("propose", grounds | {"seq": 3, "name": "refund", "conclusion": "It is fair."}),
                ("finish", {"lease": opened["lease"], "seq": 4, "result": "order-17"}),
            ):
                for port in (first, second):
                    await post(port, f"{run_id}/{route}", **body)

        assert await (await live.old.agent())("ask", "asked-by-old") == ASKED
        assert await agents.ask(sp, "asked-by-new") == ASKED
        await live.check_stored([])
        for release in releases:
            link = await release.logged("console", "token=")
            async with httpx2.AsyncClient(**options) as browser:
                home = (await browser.get(link)).url
                for review in await sp.reviews.list():
                    page = await browser.get(home.join(f"/reviews/{review.id}"))
                    assert (page.status_code, "I lost my card" in page.text) == (200, True)
