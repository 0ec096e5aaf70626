"""Calls on another thread's event loop."""

import asyncio
import contextvars
import threading

import pytest

from safepoint.sdk.hosting.cross_loop import on_loop

CALLER = contextvars.ContextVar("caller")


@pytest.fixture
def away():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


async def test_calls_made_together_wake_each_thread_once_and_keep_their_own_context_and_outcome(away, monkeypatch):
    here, woken = asyncio.get_running_loop(), []
    for loop in (here, away):

        def counted(*args, loop=loop, send=loop.call_soon_threadsafe):
            woken.append(loop)
            send(*args)

        monkeypatch.setattr(loop, "call_soon_threadsafe", counted)

    async def invert():
        assert asyncio.get_running_loop() is away
        return 1 / CALLER.get()

    async def call(number):
        CALLER.set(number)
        return await on_loop(away, invert())

    half, error, quarter = await asyncio.gather(call(2), call(0), call(4), return_exceptions=True)
    assert (half, type(error), quarter) == (0.5, ZeroDivisionError, 0.25)
    assert woken == [away, here]


async def test_a_caller_that_is_cancelled_cancels_its_call(away):
    entered, cancelled = threading.Event(), threading.Event()

    async def wait():
        entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    caller = asyncio.create_task(on_loop(away, wait()))
    assert await asyncio.to_thread(entered.wait, 10)
    caller.cancel()
    assert await asyncio.to_thread(cancelled.wait, 10)
    assert caller.cancelled()


@pytest.mark.parametrize("closes_first", [True, False])
async def test_a_loop_that_closes_before_the_call_is_sent_fails_it(closes_first):
    closing = asyncio.new_event_loop()
    if closes_first:
        closing.close()
    call = asyncio.create_task(on_loop(closing, asyncio.sleep(0)))
    asyncio.get_running_loop().call_soon(closing.close)
    with pytest.raises(RuntimeError, match="closed"):
        await asyncio.wait_for(call, 10)
