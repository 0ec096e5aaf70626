"""A handoff or a reply is posted even if the topic's size limit has fallen below it since it was written."""

import json

from safepoint.core.ports import Topic
from tests.conversations.desk import Chat
from tests.privacy.common import messages
from tests.servers.test_topics_limits_in_memory import lower
from tests.support.waiting import until
from tests.webhooks.receiver import is_done, notifier_of

LONG = "".join(map(str, range(1500)))


async def test_what_no_longer_fits_is_posted_whole_and_in_order_once_postgres_has_it(world, receiver):
    @world.sp.conversation("support")
    async def support(turn):
        return LONG if turn.message == "long" else turn.message

    await world.stop("persister")
    chat, postgres = Chat(world.sp, "+441632960011"), world._servers.postgres
    for text in ("before", "long", "after"):
        await chat.say(text, wait=0)
    async with world.sp.run("case") as run:
        await run.handoff("billing", summary=LONG)
    await world.settle()
    lower(world, Topic.HANDOFFS, 2000)
    empty = postgres.tables.snapshot()
    await world.start("persister")
    await world.settle()
    await world.stop("persister")
    assert sum(each.value.startswith(b'{"reference"') for each in messages(world, Topic.HANDOFFS)) == 2

    stored, postgres.tables = postgres.tables, empty  # As it is just before the persister's commit.
    async with notifier_of(world, webhooks=json.dumps([receiver.entry("reply", "handoff")])) as notifier:
        await until(lambda: "does not have the record" in (notifier.problem or ""))
        postgres.tables = stored
        await until(lambda: is_done(notifier))
    assert [each for each in receiver.replies if each] == ["before", LONG, "after"]
    assert [post["data"]["summary"] for post in receiver.taken if post["type"] == "safepoint.handoff"] == [LONG]
