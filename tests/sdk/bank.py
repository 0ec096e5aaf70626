"""A provider that ignores idempotency keys, and whose answers can be held back or lost."""

import asyncio
import contextlib


class Bank:
    def __init__(self):
        self.paid = []
        self.keys = []
        self.called = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.loses_answers = False

    async def pay(self, amount, *, idempotency_key) -> dict[str, int]:
        self.paid.append(amount)
        self.keys.append(idempotency_key)
        self.called.set()
        await self.may_answer.wait()
        if self.loses_answers:
            raise TimeoutError
        return {"paid": amount}

    async def block_card(self, *, idempotency_key) -> str:
        return "blocked"

    async def interrupt(self, call):
        """Cancel `call` while the bank has its payment and has not answered."""
        self.may_answer.clear()
        self.called.clear()
        task = asyncio.ensure_future(call)
        await self.called.wait()
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def effects_of(sp, run_id="case"):
    return {each.name: each.status for each in (await sp.show(run_id)).effects}


async def reviews_of(world, run_id="case"):
    await world.settle()
    return [(each.kind, each.name) for each in await world.sp.reviews.list(run=run_id)]
