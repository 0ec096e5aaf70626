"""What runs in the simulation: writers that compete for one run, a hosted agent, and people outside both."""

import asyncio
import contextlib
import itertools

from safepoint import (
    AlreadyDecided,
    DuplicateStep,
    EffectInDoubt,
    Evidence,
    LeaseLost,
    NotFound,
    RunBusy,
    RunFinished,
    RunNotFound,
    Unavailable,
)

SHARED, HOSTED = "shared", "hosted"
SIGNALS = ("s0", "s1", "s2")
EFFECTS = ("retry", "review", "look up")  # Each is named after what it does when in doubt.
EVIDENCE = [Evidence(source="transcript:1", excerpt="it is gone")]


class Agents:
    def __init__(self, schedule, ledger):
        self._schedule = schedule
        self._random = schedule.random
        self._ledger = ledger
        self._numbers = itertools.count()
        self._bank = {}

    def mark(self, run, opening):
        """Change the state in a way that says who did it. Some marks are long, so that snapshots are written."""
        run.state.setdefault("marks", []).append(f"{opening}/{next(self._numbers)}")
        if self._random.random() < 0.15:
            run.state["padding"] = str(next(self._numbers)) * 3000

    async def checkpoint(self, run, opening):
        self.mark(run, opening)
        marks = list(run.state["marks"])
        await run.checkpoint("intent_confirmed")
        self._ledger.saved(run.id, marks)

    async def step(self, run, opening, name=None):
        name = name or f"step {self._random.randrange(3)}"

        async def work(run):
            self._ledger.require(name not in run.state.get("steps", ()), "a step is done once", name)
            run.state.setdefault("steps", []).append(name)
            self.mark(run, opening)
            await asyncio.sleep(0.004)

        await run.step(work, name=name)
        self._ledger.require(name in self._ledger.runs[run.id].state.get("steps", ()), "no boundary lost", name)

    async def effect(self, run, opening, name=None):
        name = name or self._random.choice(EFFECTS)
        called = self._ledger.effect_asked(run.id, name, at_most_once=name == "review")

        async def bank(idempotency_key):
            called(idempotency_key)
            receipt = self._bank.setdefault(idempotency_key, next(self._numbers))
            await asyncio.sleep(self._schedule.latency())
            if self._schedule.strikes("lost reply"):
                raise ConnectionError
            return receipt

        async def look_up(idempotency_key):
            return self._bank.get(idempotency_key)

        receipt = await run.effect(name, bank, in_doubt=look_up if name == "look up" else name, retry=1)
        self._ledger.effect_returned(run.id, name, receipt)

    async def claim(self, run, opening, number=None, wait=0.03):
        """Field 0 is always claimed alike. The other's value changes, and the gate holds some claims on it."""
        number = self._random.choice((0, 1, 1, 1)) if number is None else number
        value, confidence = (self._random.choice("AB"), self._random.choice((0.5, 0.95, 0.95))) if number else (0, 0.95)
        verdict = await run.claim(f"field {number}", value, confidence=confidence, evidence=EVIDENCE, wait=wait)
        self._ledger.claim_returned(run.id, verdict.id, run.facts)
        return verdict

    async def claim_thrice(self, run, opening):
        for _ in range(3):
            await self.claim(run, opening, 1)

    async def take_signal(self, run, opening):
        signal = await run.wait_for("input", wait=self._random.choice((0, 0.03)))
        if signal.status == "received":
            run.state.setdefault("signals", []).append(signal.value)
        return signal.status == "received"

    async def propose(self, run, opening):
        decision = await run.propose("refund", "owed", action=5, confidence=0.9, evidence=EVIDENCE, expires=0.5)
        if decision.status != "pending":
            self._ledger.decision_told(run.id, decision.status)

    async def dawdle(self, run, opening):
        await run.checkpoint("tool_called")
        self.mark(run, opening)
        await asyncio.sleep(self._schedule.stall())

    async def both(self, run, opening):
        tasks = [asyncio.create_task(each(run, opening)) for each in (self.checkpoint, self.effect)]
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def writer(self, sp, name):
        """Opens the shared run again and again, and carries on after any error that allows it."""
        operations = [self.checkpoint] * 3 + [self.effect, self.dawdle]
        if not self._schedule.duel:
            operations += [
                self.effect,
                self.take_signal,
                self.take_signal,
                self.step,
                self.claim,
                self.claim_thrice,
                self.propose,
                self.both,
            ]
        while self._schedule.stormy:
            opening = f"{name}.{next(self._numbers)}"
            opened = self._ledger.opening(SHARED)
            try:
                async with self._schedule.impatience(0.2), sp.run(SHARED, wait=0.1) as run:
                    self._schedule.note(opening, "opened")
                    opened(opening, run.state.get("marks", ()))
                    for operation in self._random.choices(operations, k=self._random.randint(1, 5)):
                        await self._try(operation, run, opening)
                self._schedule.note(opening, "left")
                self._ledger.saved(SHARED, run.state.get("marks", ()))
            except (Unavailable, LeaseLost, RunBusy, TimeoutError) as error:
                self._schedule.note(opening, "gave up:", type(error).__name__)
            except RunFinished:
                return
            await asyncio.sleep(self._random.random() * 0.08)

    async def _try(self, operation, run, opening):
        try:
            async with self._schedule.impatience(0.02):
                await operation(run, opening)
            self._schedule.note(opening, operation.__name__, "returned")
        except (Unavailable, TimeoutError, EffectInDoubt, DuplicateStep) as error:
            self._schedule.note(opening, operation.__name__, "raised", type(error).__name__)
            if isinstance(error, Unavailable | TimeoutError) and self._random.random() < 0.3:
                raise

    async def hosted(self, run, input):
        opening = f"worker.{next(self._numbers)}"
        await self.step(run, opening, "first")
        await self.claim(run, opening, 0)
        for name in EFFECTS:
            await self.effect(run, opening, name)
        while len(run.state.get("signals", ())) < len(SIGNALS):
            await self.take_signal(run, opening)
        await self.propose(run, opening)
        await run.sleep(0.05)
        await self.step(run, opening, "last")
        return input

    async def starter(self, sp, run_id):
        """Start the hosted agent that is named after the run."""
        await insist(self._schedule, lambda: sp.start(run_id, run_id, "done"))

    async def signaller(self, sp, run_id):
        with contextlib.suppress(RunFinished):
            for signal in SIGNALS:
                await insist(self._schedule, lambda signal=signal: sp.signal(run_id, "input", signal, signal_id=signal))
                self._ledger.require(signal in self._ledger.runs[run_id].signals, "signals once, in order", signal)

    async def canceller(self, sp, run_id):
        await asyncio.sleep(self._random.random() * 0.6)
        with contextlib.suppress(RunFinished):
            await insist(self._schedule, lambda: sp.cancel(run_id))
            self._ledger.runs[run_id].cancel_returned = True

    async def reviewer(self, sp, run_id, decision):
        truth = self._ledger.runs[run_id]
        await _until(lambda: truth.proposal)

        async def decide():
            await sp.reviews.assess(truth.proposal.id, "mine", reviewer=decision)
            value = {"value": 1, "note": "Too much."} if decision == "override" else {}
            return await sp.reviews.decide(truth.proposal.id, decision, reviewer=decision, **value)

        with contextlib.suppress(AlreadyDecided):
            self._ledger.decision_told(run_id, (await insist(self._schedule, decide)).status)

    async def operator(self, sp, run_id):
        truth = self._ledger.runs[run_id]
        await _until(lambda: any(intent.held and intent.name == "review" for intent in truth.doubts))
        with contextlib.suppress(AlreadyDecided):
            await insist(self._schedule, lambda: sp.settle(run_id, "review", "applied", "by hand", actor="operator"))


async def insist(schedule, call):
    """As a careful caller does: again, until there is an answer."""
    while True:
        await asyncio.sleep(0.01 + schedule.random.random() * 0.15)
        with contextlib.suppress(Unavailable, RunNotFound, NotFound, RunBusy):
            return await call()


async def _until(condition):
    while not condition():
        await asyncio.sleep(0.1)
