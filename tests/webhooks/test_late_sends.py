import asyncio

from safepoint.gateway.webhooks import late_sends, routes
from safepoint.testing import World
from tests.support.waiting import until
from tests.webhooks import events
from tests.webhooks.test_receiving import SECRET, client, deliver, published


async def test_events_that_were_answered_with_503_still_reach_a_slow_kafka_up_to_a_bound(monkeypatch):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_GENESYS_SECRET", SECRET)
    monkeypatch.setattr(routes, "PUBLISH_SECONDS", 0.01)
    monkeypatch.setattr(late_sends, "_LATE_EVENTS_MAX", 2)
    async with World() as world:
        log, elected, http = world.sp._connected().backend.log, asyncio.Event(), client(world)
        append = log.append

        async def after_the_election(*arguments):
            await elected.wait()
            return await append(*arguments)

        monkeypatch.setattr(log, "append", after_the_election)
        for total in (2, 4):
            elected.clear()
            assert [(await deliver(http, "genesys", events.genesys())).status_code for _ in range(3)] == [503] * 3
            elected.set()
            await until(lambda: published(world))
            await world.settle()
            assert len(await published(world)) == total
