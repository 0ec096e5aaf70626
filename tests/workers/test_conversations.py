"""A worker that hosts only conversations."""

import asyncio
import json
from pathlib import Path

import httpx2
from pydantic import BaseModel

from safepoint.apps.worker.check import check_open_runs
from safepoint.pipeline.runtime.health import Health
from safepoint.sdk.client import setup_of
from safepoint.testing import World
from tests.conversations.desk import Chat
from tests.privacy.common import key, with_keys
from tests.support.desk import Desk
from tests.support.pipeline import client, process
from tests.support.waiting import until
from tests.workers import conversations
from tests.workers.hosting import hosting

TARGET = f"{Path(conversations.__file__)}:sp"


async def test_sigterm_hands_a_turn_and_a_tool_over_at_no_cost_in_attempts(sp, settings, persister, tmp_path):
    calls, log = tmp_path / "calls", tmp_path / "log"
    calls.touch()
    env = {"STALLS": "1", "SAFEPOINT_LEASE_SECONDS": "600", "SAFEPOINT_METRICS_PORT": "0"}
    sent = [Chat(sp, what).start([what, str(calls)], wait=80) for what in ("think", "wire")]
    with log.open("w") as stderr:
        async with process(settings, "-m", "safepoint", "worker", TARGET, env=env, stderr=stderr) as first:
            await until(lambda: {"think", "wire"} <= set(calls.read_text().split()), 60)
            (port,) = [json.loads(line)["port"] for line in log.read_text().splitlines() if '"monitoring"' in line]
            async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probe:
                assert (await probe.get("/readyz")).status_code == 200
                assert 'safepoint_worker_runs{state="held"} 2.0' in (await probe.get("/metrics")).text
            first.terminate()
            second = client(settings, lease_seconds=30, timeout_seconds=20)
            second.conversation("support", attempts=1)(setup_of(conversations.sp).handlers["support"].fn)
            async with hosting(second):
                assert (await sent[0]).value == [1, None]
                assert first.returncode is None  # It waits for the tool.
                Path(f"{calls}.done").touch()
                assert (await sent[1]).value == [1, "sent"]
            assert await asyncio.wait_for(first.wait(), 60) == 0
    assert calls.read_text().split().count("wire") == 1


async def test_a_tool_that_hangs_through_a_shutdown_is_left_in_doubt_at_no_cost_in_attempts():
    async with World() as world:
        desk, gateway = Desk(world.sp), await world.client()
        setup_of(world.sp).owners_here().close()  # So that only the worker hosts.
        desk.bank.answers.clear()
        sent = desk.start({"refund": 5}, sp=gateway, wait=600)
        await desk.bank.reached.wait()
        stopping = asyncio.ensure_future(world.stop("worker"))
        for _ in range(17):
            await world.advance(1)
        await stopping
        await world.start("worker")
        await world.advance(1)
        assert (sent.result().value, desk.bank.paid) == ("in_doubt: 5 for A1", [5])


async def test_a_worker_without_a_conversations_key_is_unready(settings, persister):
    health = Health()
    async with client(with_keys(settings, key("a"), key("b")), timeout_seconds=20) as sender:
        await Chat(sender).say("Hello", wait=0)
    host = client(with_keys(settings, key("b")), timeout_seconds=20)
    Desk(host)
    async with hosting(host, health=health):
        assert "'a'" in await until(lambda: health.why_unready().get("keys"))


async def test_the_check_finds_a_state_that_does_not_load_and_an_approval_that_could_not_be_made():
    class Strict(BaseModel):
        turns: str = ""

    async def handler(turn):
        pass

    async def refund(order: str, cents: int):
        pass

    async def problems(tool=None, **options):
        new = await world.client(host=False)
        new.conversation("support", **options)(handler)
        if tool:
            new.tool(tool)
        return [each.problem for each in (await check_open_runs(new)).problems]

    async with World() as world:
        desk = Desk(world.sp)
        await desk.say({"refund": 500})
        assert await problems(desk.bank.refund) == []
        assert await problems() == ["refund#1 awaits approval, and this code has no tool 'refund'."]
        assert await problems(refund) == ["refund#1 awaits approval, and its arguments do not fit this code's tool."]
        assert ["turns" in each for each in await problems(desk.bank.refund, state=Strict)] == [True]
