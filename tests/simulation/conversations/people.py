"""The customer, whose messages come through several processes, and the person who answers reviews."""

import asyncio
import contextlib
import itertools

from safepoint import AlreadyDecided, NotFound, RunBusy, RunFinished, Unavailable
from tests.simulation.conversations.agent import NAME, POISON, TOOLS

CHAT = "chat-1"
_MESSAGES_MAX = 8


class Customer:
    def __init__(self, schedule, checker):
        self._schedule, self._checker = schedule, checker
        self._random = draw = schedule.random
        self._numbers = itertools.count()
        self._tools = draw.sample(TOOLS, 1 if schedule.is_careless else draw.choice((1, 1, 2, 4)))
        self._pause_seconds = draw.choice((0.3, 0.7, 1.5))
        self._customer = draw.choice((None, "c-42"))
        self._acts = [self._say] * 4 + [self._repeat] * 2
        self._acts += draw.choice(([], [self._interrupt], [self._interrupt] * 3)) + draw.choice(([], [], [self._leave]))
        self._acts += draw.choice(([], [], [self._signal]))
        self.sent = []

    async def talk(self, sp):
        """Talk through one process until the storm is over. No act waits for the one before it."""
        async with asyncio.TaskGroup() as acts:
            while self._schedule.stormy:
                acts.create_task(self._act(sp))
                await asyncio.sleep(self._random.random() * self._pause_seconds)

    async def _act(self, sp):
        with contextlib.suppress(Unavailable, TimeoutError):
            async with self._schedule.impatience(0.1):
                await self._random.choice(self._acts)(sp)

    async def _say(self, sp):
        draw = self._random
        if len(self.sent) < _MESSAGES_MAX:
            wishes = [
                f"{draw.choice(self._tools)}-{next(self._numbers)}{'!' * (draw.random() < 0.1)}"  # "!" is rejected.
                for _ in range(draw.choice((1, 2, 3) if self._schedule.is_careless else (0, 1, 1, 2)))
            ]
            poison = [POISON] * (self._checker.may_fail and draw.random() < 0.15)
            self.sent.append(" ".join([f"m{len(self.sent)}", *wishes, *poison]))
            await self.send(sp, self.sent[-1], draw.choice((0, 0.1, 2)))

    async def _repeat(self, sp):
        if self.sent:
            await self.send(sp, self._random.choice((self.sent[-1], *self.sent)), self._random.choice((0, 2)))

    async def send(self, sp, text, wait):
        self._schedule.note("customer sends", text)
        reply = await sp.send(NAME, CHAT, text, message_id=text.split()[0], customer=self._customer, wait=wait)
        self._schedule.note("customer is told", text, reply.status)
        self._checker.sender_told(text, reply)
        return reply

    async def _interrupt(self, sp):
        self._checker.may_be_interrupted = True
        self._schedule.note("customer interrupts")
        await sp.interrupt(NAME, CHAT, self._random.choice((None, 3, "One")))

    async def _signal(self, sp):
        for run_id in [run_id for run_id, run in self._checker.runs.items() if run.chain][-1:]:
            with contextlib.suppress(RunFinished):
                await sp.signal(run_id, "ping", value := f"s{next(self._numbers)}", signal_id=value)

    async def _leave(self, sp):
        self._schedule.note("customer leaves")
        await sp.end_conversation(NAME, CHAT)


class Supervisor:
    """Decides approvals, settles doubts with the provider's account, and hands cases back. Each may come late."""

    def __init__(self, schedule, checker, provider):
        self._schedule, self._random, self._checker, self._provider = schedule, schedule.random, checker, provider
        self._pause_seconds = schedule.random.choice((0.05, 0.3, 2))

    async def work(self, sp):
        while True:
            await asyncio.sleep((0.2 + self._random.random()) * self._pause_seconds)
            for run_id, run in list(self._checker.runs.items()):
                for each in [*run.open_requests, *(doubt for doubt in run.doubts if doubt.in_review)]:
                    with contextlib.suppress(Unavailable, NotFound, AlreadyDecided, RunBusy):
                        await (self._answer(sp, each) if each.id in run.requests else self._settle(sp, run_id, each))

    async def _answer(self, sp, request):
        if request.is_handoff:
            await sp.reviews.hand_back(request.id, reviewer="supervisor")
            return
        asked = request.arguments
        await sp.reviews.assess(request.id, "Mine.", reviewer="supervisor")
        if not request.is_approval:
            await sp.reviews.decide(request.id, "approve", reviewer="supervisor")
        elif not request.outcome:
            change, refuse = {"value": asked | {"amount": 150}, "note": "Less."}, {"note": asked["wish"]}
            how = self._random.choice(({}, {}, change, refuse))
            await sp.reviews.decide(request.id, "override" if how else "approve", reviewer="supervisor", **how)

    async def _settle(self, sp, run_id, intent):
        if not intent.outcome:
            outcome, result, note = self._provider.account_of(intent)
            await sp.settle(run_id, intent.name, outcome, result, actor="supervisor", note=note)
