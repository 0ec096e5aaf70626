"""A process that owns runs until it is killed: `python -m tests.support.owner WHAT`. It prints a line once it does."""

import asyncio
import os
import sys
import time

from safepoint import Safepoint
from safepoint.adapters.redis.hot import RedisHotTier
from safepoint.apps.worker.worker import Worker
from safepoint.core.ports import Lease
from safepoint.settings import load_settings

RUNS = [f"run-{number}" for number in range(8)]


async def hang(*_, **__):
    print("owned", flush=True)
    await asyncio.Event().wait()


async def leases():
    """Needs only Redis. Its event loop is blocked, and a child that it forked lives until its input is closed."""
    hot = RedisHotTier(load_settings())
    for key in RUNS:
        await hot.acquire(Lease(key, key))
    await hot.acquire(remote := Lease("remote", "remote"))
    hot.abandon(remote)
    await hot.renew(remote)
    if os.fork() == 0:
        os.close(1)
        os.read(0, 1)
        os._exit(0)
    print("owned", flush=True)
    time.sleep(600)


async def effect():
    async with Safepoint() as sp, sp.run("case") as run:
        run.state["verified"] = True
        await run.effect("order", hang)


async def agent():
    sp = Safepoint()

    @sp.agent("a")
    async def hangs(run, _):
        await hang()

    await Worker(sp).run(asyncio.Event())


async def turn():
    sp = Safepoint()

    @sp.conversation("support")
    async def support(turn):
        if turn.message == "second":
            await hang()

    async with sp:
        for message in ("first", "second"):
            await sp.send("support", "c", message, message_id=message, wait=600)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]]())
