"""The notifier's pauses are listed like any consumer's, and cost it none of its progress."""

import json

from safepoint.adapters.kafka.pauses import paused_partitions
from safepoint.pipeline.notifier import handler
from safepoint.pipeline.notifier.progress import Progress
from safepoint.pipeline.notifier.settings import Route
from tests.support.pipeline import consumers
from tests.support.waiting import until
from tests.webhooks.test_dead_endpoints import add_replies


async def test_a_pause_is_listed_at_its_record_while_a_route_is_further_back(sp, settings, new_receiver, monkeypatch):
    dead, live = new_receiver(), await new_receiver().listen()
    entries = [dead.entry("reply", tenant="dead"), live.entry("reply", tenant="live")]
    monkeypatch.setenv("SAFEPOINT_WEBHOOKS", json.dumps(entries))
    backend, read_post = sp._connected().backend, handler.read_post

    def failing(keys, message):
        return 1 / 0 if message.offset == 2 else read_post(keys, message)

    async def has_no_pause():
        return not await paused_partitions(settings, backend.log)

    monkeypatch.setattr(handler, "read_post", failing)
    await add_replies(backend, ["dead", "live"], [0, 1])
    async with consumers(settings, "notifier"):
        (paused,) = await until(lambda: paused_partitions(settings, backend.log))
        assert (paused.consumer, paused.id) == ("notifier", "handoffs:0:2")
        assert "ZeroDivisionError" in paused.cause
        await until(lambda: live.taken)
        monkeypatch.setattr(handler, "read_post", read_post)
        await until(lambda: live.replies == [0, 1])
        await until(has_no_pause)


def test_a_note_of_a_pause_leaves_the_progress_readable():
    route = Route("dead", "reply")
    progress = Progress(7, {route: 3})
    offset, metadata = progress.as_commit([route])
    assert Progress.of_commit(offset, f"{metadata}\npaused at 7: a cause", [route]) == progress
