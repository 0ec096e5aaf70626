"""A conversation's id is hashed with a secret, which outlasts a change of key and a loss of its topics."""

import pytest

from safepoint import KeyMissing
from safepoint.adapters.kafka.topics import admin_client
from safepoint.admin.migrate import migrate
from safepoint.core.conversation.ids import ConversationRef
from tests.privacy.common import PHONE, key, with_keys
from tests.support.pipeline import client
from tests.support.waiting import until


async def run_of(settings):
    async with client(settings) as sp:
        return (await sp.send("support", PHONE, "Hello", message_id="m1", wait=0)).run


def guess(settings):
    return ConversationRef.of(settings.namespace, "default", "support", PHONE).run(1).id


async def test_a_number_cannot_be_confirmed_without_a_key_and_keeps_its_run_under_another(new_namespace):
    old, new = key("old"), key("new")
    first, both, last = (with_keys(new_namespace, *ring) for ring in ([old], [new, old], [new]))
    await migrate(first, partitions=1, sync=False)
    async with client(first) as sp:
        secret = await sp._connected().backend.key_check.id_secret()
    assert guess(first) != await run_of(first) == await run_of(both)
    with pytest.raises(KeyMissing, match="safepoint migrate"):
        await run_of(last)
    await migrate(both)
    async with admin_client(last) as admin:

        async def markers():
            return [each for each in await admin.list_topics() if each.startswith(f"{last.namespace}.id-secret.")]

        async def are_gone():
            return not await markers()

        names = await markers()
        assert len(names) == 2 and secret not in "".join(names)
        await admin.delete_topics(names)
        await until(are_gone)
    await migrate(last)
    async with client(last) as sp:
        assert await sp._connected().backend.key_check.id_secret() == secret


async def test_conversations_go_on_when_a_plain_namespace_is_encrypted(settings):
    encrypted = with_keys(settings, key("new"))
    assert await run_of(settings) == await run_of(encrypted) == guess(settings)
    await migrate(encrypted)
    assert await run_of(encrypted) == guess(settings)
