import json

import pytest

from safepoint import Evidence
from safepoint.core.customers import customer_key
from safepoint.core.ports import Topic
from tests.support.pipeline import consumers
from tests.support.stores import redis_keys
from tests.support.waiting import until

DATA = {"contact_id": "call-1", "customer_address": "+447700900123", "channel": "voice"}
ENVELOPE = {"specversion": "1.0", "id": "1", "source": "/pbx", "type": "safepoint.contact.started"}


def staged(sp, customer):
    return lambda: sp._connected().backend.hot.staged(customer_key("default", customer))


async def test_a_contact_stages_the_profile_the_session_and_the_last_three_interactions(sp, settings, pipeline):
    await sp.profiles.put("c-1", addresses=["+447700900123"], account_status="active")
    for number in range(5):
        async with sp.run(f"past-{number}", customer="c-1") as run:
            await run.finish({"n": number}, summary=f"Solved {number}")
    async with sp.run("cut-off", customer="c-1") as run:
        await run.claim("intent", "new_card", confidence=0.9, evidence=[Evidence(source="t:1")], wait=30)
        await run.claim("guess", "fraud", confidence=0.1, evidence=[], wait=30)
        await run.checkpoint("account_verified")

    async def stored():
        return [each.last_event for each in await sp.runs(status="working")] == ["account_verified"]

    await until(stored)
    async with sp.run("earlier-call", customer="c-1") as run:
        on_demand = await run.context()
        await run.fail("hung up")
    await until(lambda: sp.runs(status="failed"))

    await sp.contacts.send("call-1", address="+447700900123")
    await until(staged(sp, "c-1"))
    (lifetime,) = [ms for key, ms in (await redis_keys(settings)).items() if key.endswith(b"context")]
    assert 60_000 < lifetime <= 120_000
    async with sp.run(customer="c-1") as run:
        context = await run.context()
        await run.finish()
    assert (context.staged, on_demand.staged, context.missing) == (True, False, [])
    assert context.model_copy(update={"staged": False}) == on_demand
    assert context.profile == {"account_status": "active", "last_resolution": "Solved 4"}
    assert [each.result for each in context.recent] == [{"n": 4}, {"n": 3}, {"n": 2}]
    assert context.session.model_dump() == {
        "id": "cut-off",
        "status": "working",
        "last_event": "account_verified",
        "facts": {"intent": "new_card"},
    }
    assert await staged(sp, "c-1")() is None, "a finished run makes it stale"


@pytest.mark.parametrize("mode", ["structured", "binary"])
async def test_stale_shared_and_unknown_contacts_stage_nobody(sp, settings, mode):
    log = sp._connected().backend.log

    async def send(address, **envelope):
        envelope, data = ENVELOPE | envelope, DATA | {"customer_address": address}
        if mode == "structured":
            await log.append(Topic.CONTACTS, b"one partition", json.dumps(envelope | {"data": data}).encode())
        else:
            headers = [(f"ce_{name}", value.encode()) for name, value in envelope.items()]
            await log.append(Topic.CONTACTS, b"one partition", json.dumps(data).encode(), headers)

    async with consumers(settings, "persister"):
        for customer, address in (("late", "1"), ("mother", "2"), ("son", "2"), ("gone", "3"), ("last", "A@b.test")):
            await sp.profiles.put(customer, addresses=[address])
        await until(lambda: sp._connected().backend.store.customers([("default", "last")]))
        await send("1", time="2020-01-01T00:00:00Z")
        await send("2")
        await send("3", type="safepoint.contact.ended")
        await send("4")
        await send(None)
        await sp._connected().persisted(Topic.PROFILES)
        await send("a@B.test")
        async with consumers(settings, "hydrator"):
            await until(staged(sp, "last"))
    assert len(await redis_keys(settings)) == 1


async def test_a_run_without_a_customer_has_nothing_to_show(sp):
    async with sp.run() as run:
        assert (await run.context()).missing == ["profile", "recent", "session"]
