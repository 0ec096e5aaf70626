"""`safepoint tokens` on real servers."""

import json

import pytest
from aiokafka.admin import NewTopic

from safepoint import InvalidArgument
from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.topics import admin_client, trim_topic
from safepoint.admin import access
from safepoint.admin.migrate import migrate
from safepoint.admin.recovery.loss import accept_loss
from safepoint.cli.tokens import _described
from safepoint.core.errors import NotFound
from safepoint.core.ports import Topic
from tests.console.harness import SECRET, command, console_app
from tests.console.test_revocation import becomes, is_signed_out, signed_in, status
from tests.gateway import copies as gateway
from tests.recovery.test_losses import lose_kafka
from tests.support.pipeline import client, consumers
from tests.support.stores import wipe_redis
from tests.support.waiting import until

SECRETS = {"SAFEPOINT_CONSOLE_SECRET": SECRET, "SAFEPOINT_GATEWAY_SECRET": gateway.SECRET}


async def tokens(settings, *arguments, **env):
    done = await command(settings, "tokens", *arguments, "--json", **env)
    if done.exception:
        raise done.exception
    return json.loads(done.stdout)


async def issue(settings, *arguments):
    (issued,) = (await tokens(settings, "issue", *arguments, "--actor", "admin", **SECRETS)).values()
    return issued


async def test_an_operator_finds_and_revokes_access_with_kafka_alone(settings, unused_servers):
    alone = settings.model_copy(update=unused_servers.model_dump(include={"redis_url", "postgres_url"}))
    agent, link = await issue(alone, "bot", "--role", "agent"), await issue(alone, "one", "--link")
    await issue(alone, "one", "--tenant", "acme")
    async with client(settings, postgres_url=unused_servers.postgres_url) as sp, console_app(alone) as console:
        copy, browser = gateway.Copy(sp), await signed_in(console, link.rpartition("=")[2])
        opened = await copy.post("/v1/runs/case/open", json={}, headers={"Authorization": f"Bearer {agent}"})
        assert opened.status_code == 200
        session, token, bot = listed = await tokens(alone, "list")
        assert [(each["kind"], each["name"]) for each in listed] == [
            ("session", "one"),
            ("token", "one"),
            ("token", "bot"),
        ]
        assert session["token_id"] == token["id"] == (await tokens(alone, "show", link))["id"]

        assert await tokens(alone, "revoke", session["id"], "--actor", "admin") == {"revoked": [session]}
        await is_signed_out(browser)
        assert await tokens(alone, "revoke", agent, "--actor", "admin") == {"revoked": [bot]}
        await becomes(copy, agent, 401)
        assert (await tokens(alone, "show", agent))["status"] == "revoked"
        by_name = await tokens(alone, "revoke", "--name", "one", "--actor", "admin")
        assert by_name == {"revoked": [token], "other_tenants": ["acme"]}
        assert [each["tenant"] for each in await tokens(alone, "list", "--all-tenants")] == ["acme"]
    await wipe_redis(settings)
    async with client(settings) as sp:
        assert await status(gateway.Copy(sp), agent) == 401

    async with consumers(settings, "persister"):
        exported = map(json.loads, (await command(settings, "audit")).stdout.splitlines())
    trail = [each for each in exported if each["kind"] == "access"]
    assert [(each["event"], each["name"], each["actor"], each["subject"]) for each in trail] == [
        ("token_issued", "bot", "admin", bot["id"]),
        ("token_issued", "one", "admin", token["id"]),
        ("signed_in", "one", "one", session["id"]),
        ("session_revoked", "one", "admin", session["id"]),
        ("token_revoked", "bot", "admin", bot["id"]),
        ("name_revoked", "one", "admin", None),
    ]


async def test_what_names_no_token_is_refused_and_never_taken_for_done(settings):
    for arguments in ([], ["x", "--name", "one"], ["not-a-token"], [gateway.token()[:30]], ["a.b"], ["\udcff.\udcff"]):
        with pytest.raises(InvalidArgument):
            await tokens(settings, "revoke", *arguments)
    with pytest.raises(NotFound, match="--force"):
        await tokens(settings, "revoke", "0" * 32)


async def test_without_kafka_a_token_is_issued_with_a_warning_and_none_is_said_to_be_revoked(unused_servers):
    issued = await command(unused_servers, "tokens", "issue", "one", **SECRETS)
    assert (issued.exit_code, "not recorded" in issued.stderr) == (0, True)
    assert (await command(unused_servers, "tokens", "revoke", issued.stdout.strip())).exit_code == 1


async def test_a_topic_that_has_dropped_its_oldest_records_is_read_from_where_it_starts(settings, sp):
    revoked, log = gateway.token(), sp._connected().backend.log
    for each in (gateway.token(), revoked):
        await access.revoke(log, _described(each), "admin")
    await trim_topic(settings, Topic.ACCESS, {0: 1})
    copy = gateway.Copy(sp)
    assert [await status(copy, each) for each in (revoked, gateway.token())] == [401, 200]


async def test_no_revoked_token_comes_back_with_a_new_log(settings):
    token = gateway.token()
    async with client(settings) as sp, consumers(settings, "persister"):
        async with sp.run("case") as run:
            await run.finish()
        await sp._connected().require_all_persisted(60)
    await tokens(settings, "revoke", token)
    await lose_kafka(settings)
    await migrate(settings, partitions=3, sync=False)
    assert (await accept_loss(settings, dry_run=False, actor="admin")).revokes_access
    async with client(settings) as sp:
        copy = gateway.Copy(sp)
        assert [await status(copy, each) for each in (token, gateway.token())] == [401, 200]


@pytest.mark.parametrize("made_by", ["migrate", "another tool"])
async def test_no_revoked_token_comes_back_with_a_new_access_topic(settings, made_by):
    token = gateway.token() if made_by == "migrate" else await issue(settings, "bot", "--role", "agent")
    await tokens(settings, "revoke", token)
    name = topic_name(settings, Topic.ACCESS)
    async with admin_client(settings) as admin:
        await admin.delete_topics([name])

        async def is_gone():
            return name not in await admin.list_topics()

        await until(is_gone)
        if made_by == "another tool":
            await admin.create_topics([NewTopic(name, 1, 1)])
    await migrate(settings, partitions=3, sync=False)
    later = await issue(settings, "bot", "--role", "agent")
    async with client(settings) as sp:
        copy = gateway.Copy(sp)
        assert [await status(copy, each) for each in (token, later)] == [401, 200]
