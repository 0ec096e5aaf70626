import base64
import json

from safepoint import Evidence
from safepoint.core.customers.profiles import customer_key
from safepoint.core.ports import Topic
from tests.support.pipeline import consumers
from tests.support.stores import count_rows, messages_of, redis_keys
from tests.support.waiting import until

LOADERS = """
from safepoint import Safepoint

sp = Safepoint()


@sp.profiles.loader("crm", timeout=10)
async def crm(customer):
    return {"crm_id": customer}
"""
ENVELOPE = {"specversion": "1.0", "id": "1", "source": "/pbx", "type": "safepoint.contact.started"}


def staged(sp, customer):
    return lambda: sp._connected().backend.hot.contexts.staged(customer_key("default", customer))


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
    lifetimes = await redis_keys(settings)
    (lifetime,) = [ms for key, ms in lifetimes.items() if key.endswith(b"context")]
    assert 500_000 < lifetime <= 600_000
    assert -1 not in lifetimes.values(), "every key expires"
    async with sp.run(customer="c-1") as run:
        context = await run.context()
        await run.finish()
    assert (context.staged, on_demand.staged, context.missing) == (True, False, [])
    assert context.model_copy(update={"staged": False, "recent": on_demand.recent}) == on_demand
    assert context.profile == {"account_status": "active", "last_resolution": "Solved 4"}
    assert [each.result for each in on_demand.recent] == [{"n": 4}, {"n": 3}, {"n": 2}]
    assert (context.recent[0].outcome, context.recent[1:]) == ("failed", on_demand.recent[:2])
    assert context.session.model_dump() == {
        "id": "cut-off",
        "status": "working",
        "last_event": "account_verified",
        "facts": {"intent": "new_card"},
        "in_doubt": [],
    }
    assert await staged(sp, "c-1")() is None, "a finished run makes it stale"


async def test_other_clients_events_are_staged_with_the_loaders_that_the_setting_names(
    sp, settings, tmp_path, monkeypatch
):
    (tmp_path / "crm_app.py").write_text(LOADERS)
    monkeypatch.syspath_prepend(tmp_path)
    log = sp._connected().backend.log

    async def send(mode, contact, **envelope):
        envelope, headers = ENVELOPE | envelope, []
        data = {"contact_id": contact, "customer_address": "07700 900123", "new_field": 1}
        if mode == "binary":
            value, headers = data, [(f"ce_{name}", text.encode()) for name, text in envelope.items()]
        elif mode == "base64":
            value = envelope | {"data_base64": base64.b64encode(json.dumps(data).encode()).decode()}
        else:
            value = envelope | {"data": data}
        await log.append(Topic.CONTACTS, b"one partition", json.dumps(value).encode(), headers)

    modes = ("structured", "binary", "base64")
    no_data = [(f"ce_{name}", text.encode()) for name, text in (ENVELOPE | {"type": "pbx.ping"}).items()]
    hydrating = settings.model_copy(update={"loaders": "crm_app:sp", "phone_region": "GB"})
    async with consumers(hydrating, "persister", "hydrator"):
        await sp.profiles.put("c-1", addresses=["+447700900123"])
        await until(lambda: count_rows(settings, "profiles"))
        await log.append(Topic.CONTACTS, b"one partition", None, no_data)
        for mode in modes:
            await send(mode, "skipped", time="2020-01-01T00:00:00Z")
            await send(mode, "skipped", type="safepoint.contact.ended")
            await send(mode, mode)
        await until(staged(sp, "c-1"))
        for mode in modes:
            assert (await sp.contacts.context(mode, wait=30, source="/pbx")).customer == "c-1"
        async with sp.run(customer="c-1") as run:
            assert (await run.context()).profile == {"crm_id": "c-1"}
    assert (await sp.contacts.context("skipped")).customer is None
    assert await messages_of(settings, Topic.DEAD_LETTERS) == []
