"""An agent with default settings, at a provider that ignores idempotency keys, and the person who settles its doubts.

The agent behaves as a model's tool loop does. It asks for every payment that its state does not show, each time under
a new name, however often it was interrupted. Each payment must still happen at most once.
"""

import asyncio
import contextlib
import itertools
from collections import Counter

from safepoint import (
    AlreadyDecided,
    EffectInDoubt,
    EffectRejected,
    EffectUnseen,
    LeaseLost,
    RunBusy,
    RunFinished,
    Unavailable,
)
from safepoint.testing.process import running_in_dead_process
from tests.simulation.agents import EVIDENCE, insist

PAYMENTS, HOSTED_PAYMENTS = "payments", "hosted-payments"
PAYEES = ("rent", "phone", "power", "water", "blocked")  # The provider refuses the last.
MISTAKE = "A mistake."

_CALL_SECONDS_MAX = 0.05


class Provider:
    def __init__(self, schedule, ledger, truth):
        self.receipts = {}  # By key, which the provider only logs. None for a refusal.
        self.in_flight = Counter()
        self._schedule, self._ledger, self._truth = schedule, ledger, truth
        self._paid = Counter()
        self._numbers = itertools.count()

    async def pay(self, payee, *, idempotency_key) -> dict[str, str]:
        loop = asyncio.get_running_loop()
        deadline, may_stop = loop.time() + _CALL_SECONDS_MAX, True
        self.in_flight[idempotency_key] += 1
        try:
            await self._travel()
            receipt = self.receipts[idempotency_key] = self._transfer(payee)
            await self._travel()
        except asyncio.CancelledError:
            may_stop = loop.time() >= deadline - 1e-6 or running_in_dead_process() or self._truth.ended
            raise
        finally:
            self._ledger.require(may_stop, "a started effect outlasts its caller", payee)
            self.in_flight[idempotency_key] -= 1
        if receipt is None:
            raise EffectRejected("The payee is blocked.")
        return receipt

    async def _travel(self):
        """A request or a reply, which is sometimes lost, and sometimes takes longer than the effect's time-out."""
        draw = self._schedule.random
        await asyncio.sleep(draw.random() * (0.08 if self._schedule.stormy and draw.random() < 0.3 else 0.01))
        if self._schedule.strikes("lost reply"):
            raise ConnectionError

    def _transfer(self, payee):
        if payee == "blocked":
            return None
        self._paid[payee] += 1
        self._schedule.note("provider paid", payee)
        # A payment may be repeated only on a person's wrong word, and only if the run used that before its correction.
        excused = sum(
            (each.arguments, each.note, each.correctable) == ([payee], MISTAKE, False)
            for each in self._truth.intents.values()
        )
        self._ledger.require(self._paid[payee] <= 1 + excused, "each action at most once", payee)
        return {"payee": payee, "number": str(next(self._numbers))}


class Payments:
    def __init__(self, schedule, ledger, run_id):
        self._schedule, self._random, self._ledger = schedule, schedule.random, ledger
        self._run_id, self._truth = run_id, ledger.runs[run_id]
        self._provider = Provider(schedule, ledger, self._truth)
        self._numbers = itertools.count()
        self._asking = {}  # For each call of `run.effect` that is under way, the chain's length when it began.

    async def _ask(self, run, payee, answered):
        """Ask for one payment, and append to `answered` each payee whose outcome the call gave."""
        name = f"call {next(self._numbers)}"
        self._asking[name] = len(self._truth.chain)
        self._schedule.note(name, "asks to pay", payee)
        try:
            async with self._schedule.impatience(0.03):
                receipt = await run.effect(name, self._provider.pay, payee, timeout=_CALL_SECONDS_MAX)
            self._ledger.effect_returned(run.id, name, receipt)
            answered.append(receipt["payee"])
        except EffectRejected:
            answered.append(payee)
        except EffectUnseen as unseen:
            if unseen.result != self._provider.receipts.get(self._truth.intent_for(unseen.name).key):
                self._ledger.effect_returned(run.id, unseen.name, unseen.result)  # Then it is a person's account.
            answered.append(unseen.result["payee"])
        except EffectInDoubt as doubt:
            self._ledger.doubts_block(run.id, doubt.names)
            await asyncio.sleep(0.02)
        except (TimeoutError, Unavailable) as error:
            self._schedule.note(name, payee, "raised", type(error).__name__)
            if self._random.random() < 0.2:
                raise
            await asyncio.sleep(self._random.choice((0, 0.02)))
        finally:
            del self._asking[name]

    async def _converse(self, run):
        """Ask for the payments in any order. Now and then, give up on the rest."""
        while unanswered := [each for each in PAYEES if each not in run.state.get("answered", ())]:
            await self._ask(run, self._random.choice(unanswered), run.state.setdefault("answered", []))
            if self._random.random() < 0.05:
                return
            if self._random.random() < 0.3:
                await run.checkpoint("intent_confirmed")

    async def ask_for_some(self, run, answered):
        """Ask for up to two payments, as a graph's node does. Return the payees to add to `answered`."""
        added = []
        for _ in range(2):
            if unanswered := [each for each in PAYEES if each not in (*answered, *added)]:
                await self._ask(run, self._random.choice(unanswered), added)
        return added

    async def hosted(self, run, input):
        with contextlib.suppress(TimeoutError):
            await self._converse(run)

    async def writer(self, sp, name):
        """Open the run until it has ended. It ends with a proposal that may still be open."""
        while True:
            await asyncio.sleep(self._random.random() * 0.08)
            try:
                async with self._schedule.impatience(0.4), sp.run(PAYMENTS, wait=0.1) as run:
                    self._schedule.note(name, "opened")
                    await self._converse(run)
                    await run.propose("refund", "owed", action=5, confidence=0.9, evidence=EVIDENCE, wait=0)
                    await run.finish()
            except EffectInDoubt as doubt:
                self._ledger.doubts_block(PAYMENTS, doubt.names)
            except (Unavailable, LeaseLost, RunBusy, TimeoutError) as error:
                self._schedule.note(name, "gave up:", type(error).__name__)
            except RunFinished:
                return

    async def operator(self, sp):
        """Settle each doubt that has a review. The first word is sometimes wrong, and is then corrected."""
        while not self._truth.ended:
            await asyncio.sleep(0.03)
            for intent in list(self._truth.intents.values()):
                awaits_a_word = (intent.in_review and not intent.outcome) or intent.note == MISTAKE
                if awaits_a_word and not self._may_yet_be_called(intent):
                    with contextlib.suppress(AlreadyDecided):
                        await self._settle(sp, intent)

    def _may_yet_be_called(self, intent):
        """A frozen writer may be about to call the provider, so nobody could yet say that the effect did not happen."""
        return self._provider.in_flight[intent.key] or any(began <= intent.depth for began in self._asking.values())

    async def _settle(self, sp, intent):
        receipt = self._provider.receipts.get(intent.key)
        truth = "applied" if receipt else "rejected" if intent.key in self._provider.receipts else "not_applied"

        async def say(outcome, result, note):
            # The operator looks first. After an error they repeat their words, even if those got in and were used.
            if not intent.outcome or intent.correctable or intent.note == note:
                await sp.settle(self._run_id, intent.name, outcome, result, actor="operator", note=note)
                self._schedule.note("operator said", intent.name, outcome, note)
                self._ledger.require(intent.outcome == outcome, "a settlement stands until corrected", intent)

        if not intent.outcome and self._random.random() < 0.4:
            invented = {"payee": intent.arguments[0], "number": "invented"}
            await insist(self._schedule, lambda: say("not_applied" if receipt else "applied", invented, MISTAKE))
        if not intent.outcome or intent.correctable:
            await insist(self._schedule, lambda: say(truth, receipt, "The provider says so."))
