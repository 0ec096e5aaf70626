"""What the conversations' tests share: a bank that counts, and a supervisor."""

import asyncio
import itertools

from safepoint import idempotency_key


class Bank:
    def __init__(self):
        self.requests = []  # Each request that reached it, with its key.
        self.reached = asyncio.Event()
        self.answers = asyncio.Event()
        self.answers.set()
        self.error = None

    @property
    def paid(self):
        return [amount for _, amount in self.requests]

    async def refund(self, order: str, amount: float) -> dict:
        """Refund an order."""
        self.requests.append((idempotency_key(), amount))
        self.reached.set()
        await self.answers.wait()
        if self.error:
            raise self.error
        return {"refunded": amount}


class Chat:
    """One customer's side of the conversation "support"."""

    def __init__(self, sp, id="chat-1"):
        self.sp, self.id = sp, id
        self._ids = (f"m{number}" for number in itertools.count(1))

    def say(self, message, *, sp=None, message_id=None, **options):
        return (sp or self.sp).send("support", self.id, message, message_id=message_id or next(self._ids), **options)

    def start(self, message, **options):
        return asyncio.ensure_future(self.say(message, **options))

    def interrupt(self, heard=None, sp=None):
        return (sp or self.sp).interrupt("support", self.id, heard)


async def decide(sp, decision="approve", **options):
    """Decide the one open review."""
    (review,) = await sp.reviews.list()
    await sp.reviews.assess(review.id, "As the evidence says.", reviewer="supervisor")
    return await sp.reviews.decide(review.id, decision, reviewer="supervisor", **options)


def said(transcript):
    return [(each["role"], each["content"]) for each in transcript if each["role"] != "tool" and each["content"]]


def answers(transcript):
    """Return the status of each call of a tool, having checked that each call is followed by its answer."""
    calls = [(index, call["id"]) for index, each in enumerate(transcript) for call in each.get("tool_calls", ())]
    assert [
        (index - 1, each["tool_call_id"]) for index, each in enumerate(transcript) if each["role"] == "tool"
    ] == calls
    assert len({call_id for _, call_id in calls}) == len(calls)
    return [transcript[index + 1]["content"].partition(":")[0] for index, _ in calls]
