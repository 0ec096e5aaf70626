"""`safepoint serve gateway` on real servers, with the TypeScript example as its agent."""

import asyncio
import contextlib
import json
import socket
from pathlib import Path

import httpx2
import pytest

from safepoint.core.errors import ConfigError
from safepoint.core.ports import Topic
from safepoint.gateway.server import serve_gateway
from safepoint.local.tools import Tools
from safepoint.pipeline.runtime.http import listen
from safepoint.settings import Settings
from tests.gateway.agent import Agent
from tests.gateway.copies import SECRET, Copy, refused, served, token
from tests.support.pipeline import client, consumers, spawned
from tests.support.stores import wipe_redis

CARD = Path(__file__).parents[2] / "examples" / "typescript" / "card.ts"
BARGE_IN = Path(__file__).with_name("barge_in.mts")


@contextlib.asynccontextmanager
async def card_agent(address, folder, bank_seconds, script=CARD):
    node = await asyncio.to_thread(Tools().extra, "nodejs 24.*") / "node"
    env = {"SAFEPOINT_URL": address, "SAFEPOINT_TOKEN": token(), "TMPDIR": str(folder), "BANK_SECONDS": bank_seconds}
    async with spawned(node, script, "case/1", env=env, stdout=asyncio.subprocess.PIPE) as child:
        yield child


async def test_the_typescript_agent_and_its_gateway_are_killed_and_one_card_is_ordered(settings, sp, tmp_path):
    async with consumers(settings, "persister", "gate"):
        async with served(settings) as (_, address), card_agent(address, tmp_path, "600") as agent:
            said = await agent.stdout.readuntil(b"kill -9")
        assert b"Asking the caller to verify." in said
        assert agent.returncode == -9

        async with served(settings) as (gateway, address):
            async with card_agent(address, tmp_path, "0") as agent:
                said, _ = await agent.communicate()
            async with httpx2.AsyncClient(base_url=address, trust_env=False, timeout=60) as http:
                details = await Agent([http], token()).get("case/1")
            gateway.terminate()
            assert await gateway.wait() == 0
    assert said.decode().splitlines() == [
        "Resuming the case.",
        "The claim that the card was stolen is committed.",
        "Asking the bank whether it has the order.",
        "Result: order-1",
    ]
    ledger = (tmp_path / "safepoint-example-cards.txt").read_text()
    assert ledger.split() == [details["effects"][0]["idempotency_key"]]
    assert await sp.result("case/1") == details["result"] == {"order": "order-1"}


async def test_the_typescript_client_pays_once_through_a_barge_in_and_keeps_large_integers(settings, sp, tmp_path):
    async with sp.run("case/1") as run:
        run.state["account"] = 2**63 + 1
    async with served(settings) as (_, address), card_agent(address, tmp_path, "0", BARGE_IN) as agent:
        said, _ = await agent.communicate()
    assert json.loads(said) == {
        "heard": ["AbortError", "receipt-1", "AbortError", "receipt-2", "receipt-3", "Error", "effect_in_doubt"],
        "paid": [39, 5, 7, 0],
    }
    assert await sp.state("case/1") == {"account": 2**63 + 1, "left": True}


async def test_postgres_puts_a_run_that_saved_nothing_after_the_customers_session(settings, sp):
    async with sp.run("case", customer="c-42") as run:
        run.state["n"] = 1
    agent = Agent([Copy(sp)], token(), tries=5)
    await agent.open(customer="c-42")
    async with consumers(settings, "persister"):
        await sp._connected().persisted(Topic.CHECKPOINTS)
        (rows,) = await sp._connected().backend.store.customers([("default", "c-42")])
    assert [run.ref.id == "case" for run, _ in rows.sessions] == [True, False]


async def test_two_copies_keep_an_encrypted_run_through_a_wipe_of_redis(settings):
    async with client(settings, lease_seconds=30, timeout_seconds=20, encryption_keys=f"k1:{'A' * 43}=") as sp:
        run = await Agent([Copy(sp), Copy(sp)], token(), tries=5).open("case")
        key, backend = sp._ref("case", None).key, sp._connected().backend
        for number in range(2):
            await wipe_redis(settings)
            await (run.post("renew") if number else run.call("checkpoint", state={"pin": "PRIVATE"}))
            assert await backend.hot.owned([key]) == [True]
        await run.call("checkpoint", state={"pin": "PRIVATE", "n": 1})
        await run.call("release", state={"pin": "PRIVATE", "n": 2})
        async with sp.run("case", wait=0) as resumed:
            assert resumed.state == {"pin": "PRIVATE", "n": 2}
        page = await backend.log.read(
            Topic.CHECKPOINTS, await backend.log.partition_of(Topic.CHECKPOINTS, key.encode()), 0
        )
    assert len(page.messages) > 4
    assert not [each for each in page.messages if b"PRIVATE" in each.value]


async def test_a_copy_that_cannot_reach_kafka_answers_503_and_another_takes_the_retry(settings, sp):
    run = await Agent([Copy(sp)], token()).open("case")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with client(
            settings, kafka=f"127.0.0.1:{closed.getsockname()[1]}", timeout_seconds=0.2, lease_seconds=30
        ) as cut_off:
            with refused(503, "unavailable"):
                await run.call("effects/intent", via=Copy(cut_off), name="order")
    assert (await run.post("effects/intent", seq=run.seq, name="order"))["status"] == "start"


async def test_a_gateway_that_cannot_serve_says_why(monkeypatch):
    with pytest.raises(ConfigError, match="SAFEPOINT_GATEWAY_SECRET"):
        await serve_gateway(Settings(), {"port": 0}, asyncio.Event())
    monkeypatch.setenv("SAFEPOINT_GATEWAY_SECRET", SECRET)
    with listen("127.0.0.1", 0) as taken, pytest.raises(ConfigError, match="--port"):
        await serve_gateway(Settings(), {"port": taken.getsockname()[1]}, asyncio.Event())
