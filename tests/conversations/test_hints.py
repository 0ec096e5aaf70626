"""A hint starts its turn at once, without waiting for a host's next look at Postgres."""

import asyncio

from tests.support.waiting import until


async def test_an_event_that_comes_as_the_owner_leaves_needs_no_postgres(world, chat, monkeypatch):
    backend, other = world.sp._connected().backend, await world.client()
    read, check, release = backend.log.read, backend.hot.check, backend.hot.release
    reading, released, events = asyncio.Event(), asyncio.Event(), []

    async def slow_read(*arguments):
        reading.set()
        await released.wait()
        return await read(*arguments)

    async def signal_during_the_last_check(lease):
        monkeypatch.setattr(backend.hot, "check", check)
        monkeypatch.setattr(backend.log, "read", slow_read)
        await other.signal(run, "paid")
        await reading.wait()
        for _ in range(20):  # The host acts on the hint.
            await asyncio.sleep(0)
        return await check(lease)

    async def noting_release(*arguments):
        await release(*arguments)
        released.set()

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message == "second":
            monkeypatch.setattr(backend.hot, "check", signal_during_the_last_check)
            monkeypatch.setattr(backend.hot, "release", noting_release)
        elif turn.event:
            events.append(turn.event.name)

    run = (await chat.say("first")).run
    await world.settle()
    await world.stop("persister")
    await world.stop("worker")
    await chat.say("second")
    assert await until(lambda: events, timeout=10) == ["paid"]
