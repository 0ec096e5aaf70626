"""Dead copies, stragglers, zombies and outages."""

import asyncio
import contextlib
import random

import httpx2
import pytest

from safepoint.core.errors import Unavailable
from safepoint.core.ports import Topic
from safepoint.gateway.remote import session
from tests.gateway.agent import Agent, Refusal
from tests.gateway.copies import refused, token

GROUNDS = {"confidence": 0.99, "evidence": [{"source": "transcript:12"}]}
WRITES = {
    "checkpoint": ({"state": {"n": 1}, "steps": ["verify"]}, "step_completed"),
    "effects/intent": ({"name": "order", "in_doubt": "review"}, "effect_started"),
    "effects/result": ({"name": "begun", "outcome": "in_doubt"}, "effect_in_doubt"),
    "claim": ({"field": "stolen", "value": True, **GROUNDS}, "claim_made"),
    "propose": ({"name": "refund", "conclusion": "Faulty", **GROUNDS}, "resolution_proposed"),
    "handoff": ({"queue": "fraud", "summary": ""}, "handed_off"),
    "identify": ({"customer": "c-42"}, "customer_identified"),
    "finish": ({"result": 1}, "run_completed"),
    "fail": ({"reason": "no"}, "run_failed"),
    "release": ({"state": {"n": 1}}, "state_saved"),
}


@pytest.mark.parametrize("lands", ["before the retry", "after the retry"])
async def test_each_write_counts_once_when_its_copy_dies(world, copies, agent, lands):
    for route, (body, event) in WRITES.items():
        run = await agent.open(route)
        await run.call("effects/intent", name="begun")
        if route == "finish":
            await run.call("effects/result", name="begun")
        before = await world.sp.history(route)
        with copies[0].dying(landed=lands == "before the retry") as land, refused(503, "unavailable"):
            await run.call(route, via=copies[0], **body)
        reply = await run.post(route, via=copies[1], seq=run.seq, **body)
        await land()
        assert await run.post(route, via=copies[0], seq=run.seq, **body) == reply
        written = [each.event for each in await world.sp.history(route)][len(before) :]
        review = ["effect_blocks_run"] if route in ("effects/result", "fail", "release") else []
        assert sorted(written) == sorted([event, *review])
        if route == "effects/intent":
            assert reply["status"] == "start"
        if route == "claim":  # Though the copy that wrote it never told the gate.
            assert reply["facts"] == {"stolen": True}
        if route in ("finish", "fail", "release"):
            assert await copies[0].backend.hot.owned([world.sp._ref(route, None).key]) == [False]


async def test_a_record_that_kafka_took_and_the_fold_refused_is_not_acknowledged(world, copies, agent, monkeypatch):
    run = await agent.open("case")
    with copies[0].dying(landed=False) as land, refused(503, "unavailable"):
        await run.call("checkpoint", via=copies[0], state={"n": 1})
    append = copies[1].backend.log.append

    async def just_after_the_dead_copy(*message):
        await land()
        return await append(*message)

    monkeypatch.setattr(copies[1].backend.log, "append", just_after_the_dead_copy)
    await run.call("checkpoint", via=copies[1], state={"n": 2})
    assert await world.sp.state("case") == {"n": 2}


async def test_a_straggler_or_a_reused_number_changes_nothing(world, agent):
    run = await agent.open("case")
    await run.call("checkpoint", state={"n": 1})
    await run.call("checkpoint", state={"n": 2})
    for seq, state in ((1, {"n": 1}), (2, {"n": 3})):
        with refused(409, "out_of_order"):
            await run.post("checkpoint", seq=seq, state=state)
    assert await world.sp.state("case") == {"n": 2}


async def test_a_straggler_does_not_make_its_copy_read_the_run_again(world, copies, agent, monkeypatch):
    run = await agent.open("case")
    for n in (1, 2):
        await run.call("checkpoint", via=copies[0], state={"n": n})
    with refused(409, "out_of_order"):
        await run.post("checkpoint", via=copies[0], seq=1, state={"n": 1})
    monkeypatch.setattr(copies[0].backend.store, "load", None)
    await run.call("checkpoint", via=copies[0], state={"n": 3})
    assert await world.sp.state("case") == {"n": 3}


async def test_one_request_on_two_copies_at_once_is_written_once(world, agent):
    run = await agent.open("case")
    replies = await asyncio.gather(
        *(run.post("effects/intent", seq=1, name="order", in_doubt="review") for _ in range(4))
    )
    assert {each["status"] for each in replies} == {"start"}
    assert len(await world.sp.history("case")) == 1


async def test_only_the_agent_keeps_its_lease_alive(world, agent):
    run = await agent.open("case")
    for _ in range(4):
        await world.advance(2)
        await run.post("renew")
        with refused(409, "run_busy"):
            await agent.open("case", wait=0)
    await world.advance(4)
    await run.post("renew")  # Nobody came meanwhile.
    with refused(409, "run_busy"):
        await agent.open("case", wait=0)
    await world.advance(4)
    async with agent.run("case", wait=0) as successor:
        pass
    with refused(409, "run_closed"):
        await successor.post("renew")
    await agent.open("case", wait=0)


@pytest.mark.parametrize("successor", ["http", "sdk"])
@pytest.mark.parametrize("redis", ["up", "wiped", "down"])
async def test_nothing_of_a_zombie_counts(world, copies, agent, successor, redis):
    zombie = await agent.open("case")
    await zombie.call("checkpoint", state={"by": "first"})
    with copies[0].dying(landed=False) as land, refused(503, "unavailable"):
        await zombie.call("checkpoint", via=copies[0], state={"by": "zombie"})
    await world.advance(4)
    async with (agent if successor == "http" else world.sp).run("case", wait=0) as run:
        assert run.state == {"by": "first"}
    await land()
    if redis != "up":
        await (world.crash if redis == "wiped" else world.stop)("redis")
    for route, (body, _) in WRITES.items():
        with refused(409, "lease_lost"):
            await zombie.call(route, **body)
    with refused(409, "lease_lost"):
        await zombie.post("renew")
    assert [each.event for each in await world.sp.history("case")] == ["step_completed"]


@pytest.mark.parametrize("how", ["erase", "delete"])
async def test_a_run_that_is_removed_under_its_agent_starts_nothing_more(world, copies, agent, how):
    run = await agent.open("case", customer="c-42")
    for copy in copies:
        await run.call("checkpoint", via=copy, state={"pin": 1})
    await (world.sp.erase("c-42") if how == "erase" else world.sp.delete("case", free_id=True))
    for call in (run.post("renew"), run.call("effects/intent", name="order"), run.call("checkpoint")):
        with refused(409, "run_erased"):
            await call
    if how == "delete":
        again = await agent.open("case", wait=0)
        assert again.state == {}
        for copy in copies:
            await again.call("checkpoint", via=copy, state={"new": 1})
        with refused(409, "run_erased"):
            await run.call("checkpoint")
        assert await world.sp.state("case") == {"new": 1}


async def test_while_kafka_is_down_no_effect_starts_and_the_same_request_works_afterwards(world, copies, agent):
    run = await agent.open("case")
    await world.stop("kafka")
    body = {"lease": run.opened["lease"], "seq": 1, "name": "order"}
    response = await copies[0].post(
        "/v1/runs/case/effects/intent", json=body, headers={"Authorization": f"Bearer {token()}"}
    )
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    with refused(503, "unavailable"):
        await agent.open("another")
    await run.post("renew")
    await world.start("kafka")
    assert (await run.call("effects/intent", name="order"))["status"] == "start"


async def test_the_call_goes_on_without_postgres_or_redis(world, copies, agent, monkeypatch):
    old = await agent.open("old")
    for _ in copies:
        await old.call("checkpoint")
    await world.stop("postgres")

    async def trimmed(*_):
        return 1, 1

    for copy in copies:  # So the runs cannot be read from the log alone.
        monkeypatch.setattr(copy.backend.log, "bounds", trimmed)
        monkeypatch.setattr(copy.backend.log, "ends", world.sp._connected().backend.log.ends)
    new = await agent.open()
    await world.stop("redis")
    for number in range(3):
        for run in (old, new):
            await run.post("renew")
            await run.call("checkpoint", via=copies[number % 2], state={"n": number})
    assert [await world.sp.state(run.id) for run in (old, new)] == [{"n": 2}] * 2


async def test_a_copy_that_fell_behind_catches_up_through_snapshots_and_answers(world, copies, agent, monkeypatch):
    run, talk = await agent.open("case"), []
    for turn in range(24):
        monkeypatch.setattr(session, "_NEAR_RECORDS", 500 if turn < 12 else 0)
        talk.append(f"{turn} " * 1000)
        body = {"field": f"f{turn}", "value": turn, "state": {"talk": talk}, **GROUNDS}
        assert len((await run.call("claim", via=copies[turn // 3 % 2], **body))["facts"]) == turn + 1
    details = await world.sp.show("case")
    assert (details.state, len(details.facts)) == ({"talk": talk}, 24)


class Network(httpx2.AsyncBaseTransport):
    """Loses requests and replies, delivers requests again much later, and lands dead copies' records late."""

    def __init__(self, world, copies, seed):
        self.world, self.copies, self.random, self.late = world, copies, random.Random(seed), []
        for copy in copies:
            copy.backend.log.append = self.unreliable(copy.backend.log.append)

    def unreliable(self, append):
        async def sometimes(topic, *message):
            await self.deliver_something_late()
            if topic is Topic.CHECKPOINTS and self.random.random() < 0.2:
                self.late.append(lambda: append(topic, *message))
                raise Unavailable("The copy died.")
            return await append(topic, *message)

        return sometimes

    async def deliver_something_late(self):
        if self.late and self.random.random() < 0.4:
            await self.late.pop(self.random.randrange(len(self.late)))()

    async def handle_async_request(self, request):
        def deliver():
            return self.random.choice(self.copies).send(request)

        if self.random.random() < 0.05:
            await self.world.crash("redis")
        response = await deliver()
        if not request.url.path.endswith("/open"):
            self.late.append(deliver)
            if self.random.random() < 0.2:
                raise httpx2.ReadError("The reply was lost.")
        return httpx2.Response(response.status_code, content=response.content)


@pytest.mark.parametrize("seed", range(3))
async def test_rival_agents_on_a_bad_network_leave_one_history(world, copies, seed):
    network = Network(world, copies, seed)
    agent = Agent(
        [httpx2.AsyncClient(transport=network, base_url="http://gateway")], token(), tries=50, pause_seconds=0
    )
    acknowledged, started, names = [], [], [f"step {number}" for number in range(8)]

    async def work(run):
        for name in names:
            if name not in run.steps:
                intent = await run.call("effects/intent", name=name, in_doubt="retry")
                assert name not in acknowledged or intent["status"] == "applied"
                yield
                if intent["status"] == "start":
                    started.append(intent["idempotency_key"])
                    await run.call("effects/result", name=name, value=name)
                    acknowledged.append(name)
                run.state["done"] = [*run.state.get("done", []), name]
                await run.call("checkpoint", state=run.state, steps=[name])
                assert name in (await world.sp.state("case"))["done"]
                yield
        await run.call("finish")

    agents = []
    while not agents or await world.sp.status("case") != "completed":
        try:
            if not agents or network.random.random() < 0.15:
                await world.advance(4)
                agents.append(work(await agent.open("case", wait=0)))
            with contextlib.suppress(StopAsyncIteration):
                await anext(agents[-1] if network.random.random() < 0.7 else network.random.choice(agents))
        except Refusal as refusal:
            assert refusal.code in ("lease_lost", "run_busy"), refusal
    while network.late:
        await network.late.pop()()
    assert await world.sp.state("case") == {"done": names}
    assert len(set(started)) == len(names)
    assert [each.name for each in await world.sp.history("case") if each.event == "step_completed"] == names
