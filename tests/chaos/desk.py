"""The people around runs: they start them, send their documents, decide their reviews and settle their doubts."""

import asyncio
import contextlib
import random

from safepoint import AlreadyDecided, NotFound, Unavailable
from tests.chaos.cases import DOCUMENTS, HOSTED_AGENT
from tests.chaos.chat_agent import IDLE_SECONDS, TOOLS

_REVIEWER = "reviewer"
_POLL_SECONDS = 0.5
_DOCUMENT_SECONDS_MAX = 1.5


class Desk:
    def __init__(self, sp, bank, tell):
        self._sp, self._bank, self._tell = sp, bank, tell

    async def open_case(self, run_id):
        chance = random.Random(run_id)
        await self._patiently(run_id, lambda: self._sp.start(HOSTED_AGENT, run_id, customer=f"customer-{run_id}"))
        self._tell(run_id, "started")
        for name in DOCUMENTS:
            # So a document comes before its wait, during the parking, or after it; and now and then twice.
            await asyncio.sleep(chance.uniform(0, _DOCUMENT_SECONDS_MAX))
            for _ in range(2 if chance.random() < 0.2 else 1):
                await self._patiently(run_id, lambda n=name: self._sp.signal(run_id, "document", n, signal_id=n))
            self._tell(run_id, "signalled", value=name)

    async def review_for_ever(self):
        deciding = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                deciding = {key: task for key, task in deciding.items() if not task.done()}
                for review in await self._patiently("", self._sp.reviews.list):
                    if review.id not in deciding:
                        deciding[review.id] = tasks.create_task(self._review(review))
                await asyncio.sleep(_POLL_SECONDS)

    async def _review(self, review):
        """A restored Postgres lists a decided review again, and it gets the same answer."""
        reviews = self._sp.reviews
        try:
            if review.kind == "effect":
                with contextlib.suppress(AlreadyDecided):  # The run has retried or looked it up meanwhile.
                    await self._settle(review)
                return
            if review.name in TOOLS:
                details = await self._decide_late(review)
            elif review.kind == "handoff":
                details = await reviews.hand_back(review.id, {"pick_up": "Monday"}, reviewer=_REVIEWER)
            else:
                if (await reviews.show(review.id)).status == "open":
                    await reviews.assess(review.id, "The evidence supports it", reviewer=_REVIEWER)
                if review.kind == "proposal" and random.Random(review.run).random() < 0.3:
                    lower = {"value": {"amount": 25}, "note": "Only one item was damaged"}
                    details = await reviews.decide(review.id, "override", reviewer=_REVIEWER, **lower)
                else:
                    details = await reviews.decide(review.id, "approve", reviewer=_REVIEWER)
            self._tell(review.run, "decided", id=review.id, status=details.status)
        except NotFound:
            pass  # Postgres was restored, and will list it again once it has healed.
        except Exception as error:
            # An outage can keep a guess's source from being read. It is then held, and the run's next claim closes it.
            is_superseded = review.kind == "claim" and isinstance(error, AlreadyDecided) and "superseded" in str(error)
            if not is_superseded:
                self._tell.error(review.run, error)

    async def _decide_late(self, review):
        """Approve, change or refuse a tool's call, often when its conversation would have gone idle."""
        chance = random.Random(review.id)
        await asyncio.sleep(chance.uniform(0, 2 * IDLE_SECONDS))
        return await self.decide(review, chance.choice(("approve", "change", "refuse")))

    async def decide(self, review, answer):
        reviews = self._sp.reviews
        if (await reviews.show(review.id)).status == "open":
            await reviews.assess(review.id, "The transcript supports it", reviewer=_REVIEWER)
        if answer == "approve":
            return await reviews.decide(review.id, "approve", reviewer=_REVIEWER)
        value = {"wording": review.id, "amount": 25} if answer == "change" else None
        return await reviews.decide(review.id, "override", value=value, note="Too much", reviewer=_REVIEWER)

    async def _settle(self, review):
        """Ask the bank. Some people first answer wrongly and then correct it, which the bank's key makes harmless.

        Nobody does so in a conversation, where a model that is told `not_applied` asks again under a new key.
        """
        effects = {each.name: each for each in (await self._sp.show(review.run)).effects}
        if (effect := effects.get(review.name)) is None:  # A restored Postgres lists a review that is long over.
            return
        found, is_action = await self._bank.look_up(effect.idempotency_key), "#" in effect.name
        if found is None or (not is_action and random.Random(review.id).random() < 0.3):
            await self._sp.settle(review.run, effect.name, "not_applied", actor=_REVIEWER)
        if found is not None:
            await self._sp.settle(review.run, effect.name, "applied", found, actor=_REVIEWER)

    async def _patiently(self, run_id, call):
        while True:
            try:
                return await call()
            except Exception as error:  # The checker knows which of them a fault may cause.
                self._tell.error(run_id, error)
                await asyncio.sleep(_POLL_SECONDS if isinstance(error, Unavailable) else 10 * _POLL_SECONDS)
