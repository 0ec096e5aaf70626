"""A handler with a forgetful model, and its tools.

A message is a number and some wishes: "m3 plain-4 approve-5". The model asks for each wish until it is told how that
ended, in new words and a new order each time. It remembers only what its turns that ended uninterrupted were told.
"""

import asyncio
import itertools
import json
import re

from safepoint import LeaseLost, Unavailable
from tests.simulation.agents import EVIDENCE
from tests.simulation.conversations.checker import TRANSCRIPT
from tests.simulation.conversations.provider import TOOL_SECONDS_MAX

NAME = "support"
TOOLS = ("plain", "idempotent", "look_up", "approve")
POISON = "poison"  # A turn for a message with this word always raises.
DONE = "done"
_CHANCES = {"raise": 0.15, "finish": 0.4, "timer": 0.3, "handoff": 0.2, "propose": 0.2, "claim": 0.4, "drop": 0.3}


class Flaky(Exception):
    """The handler's own failure."""


class Agent:
    def __init__(self, schedule, ledger, checker, provider):
        self._schedule, self._ledger, self._checker, self._provider = schedule, ledger, checker, provider
        self._random = draw = schedule.random
        self._numbers = itertools.count()
        self._is_recorded, self._rewords, self._gathers = (draw.random() < chance for chance in (0.5, 0.7, 0.4))
        self._approve_is_idempotent = draw.random() < 0.5
        self._chances = {what: draw.choice((0, 0, chance)) for what, chance in _CHANCES.items()}
        if schedule.is_careless:
            self._rewords = True
            self._chances |= {"raise": 0.4, "drop": 0.4, "finish": draw.choice((0, 0.5))}
        self.makes_claims = self._chances["claim"] > 0

    def register(self, sp, process, **options):
        def tool(name, **how):
            async def call(wish: str, wording: int, amount: int = 200) -> dict:
                arguments = {"wish": wish, "wording": wording, "amount": amount}
                checks = {"honours_key": how.get("idempotent", False), "needs_approval": "approve" in how}
                return await self._provider.request(process, arguments, **checks)

            return sp.tool(name=name, timeout=TOOL_SECONDS_MAX, **how)(call)

        async def look_up(key):
            return await self._provider.look_up(process, key)

        tools = {
            "plain": tool("plain"),
            "idempotent": tool("idempotent", idempotent=True),
            "look_up": tool("look_up", look_up=look_up),
            "approve": tool("approve", approve=lambda amount: amount > 100, idempotent=self._approve_is_idempotent),
        }

        @sp.conversation(NAME, **options)
        async def handler(turn):
            try:
                return await self._take_turn(turn, tools)
            except Exception as error:
                self._ledger.require(isinstance(error, Flaky | Unavailable | LeaseLost), "no surprise", repr(error))
                raise

        @handler.summary
        async def summary(turn):
            await asyncio.sleep(self._random.random() * 0.05)
            return "A summary."

    def _happens(self, what):
        return self._schedule.stormy and self._random.random() < self._chances[what]

    async def _take_turn(self, turn, tools):
        attempt, known, order = next(self._numbers), dict(self._checker.known), self._checker.order
        self._schedule.note("attempt", attempt, "at turn", turn.number, turn.message or turn.event.kind)
        turn.state.setdefault("attempts", []).append(attempt)
        heard = [each["content"] for each in turn.transcript if each["role"] == "user"]
        so_far = order[: order.index(heard[-1]) + 1] if heard else []
        wishes = [word for text in so_far for word in text.split() if "-" in word]
        if turn.event and turn.event.result:
            _learn(known, None, turn.event.result)
        for _ in range(3):
            ask = turn.call(self._model, wishes, known) if self._is_recorded else self._model(wishes, known)
            if not (calls := await ask):
                break
            turn.emit("One moment. ")
            for call, result in await self._call_all(calls, tools):
                self._schedule.note("attempt", attempt, "is told", call, result.status, result.value)
                _learn(known, call, result)
            if self._happens("raise"):
                raise Flaky
        if POISON in (turn.message or ""):
            raise Flaky
        await self._wrap_up(turn)
        self._ledger.require(is_well_formed(turn.transcript), TRANSCRIPT, turn.transcript)
        return {"to": turn.message, "attempt": attempt, "heard": heard, "known": known}

    async def _model(self, wishes, known) -> list:
        """Return the next calls. One that awaits approval is sometimes made again, in the same words."""
        draw = self._random
        await asyncio.sleep(draw.random() * 0.03)
        calls = [
            {"wish": wish, "wording": known.get(wish, draw.randrange(1000) if self._rewords else 0)}
            for wish in wishes
            if wish not in known or (known[wish] != DONE and draw.random() < 0.3)
        ]
        return draw.sample(calls, min(len(calls), 3 if self._gathers else 1))

    async def _call_all(self, calls, tools):
        making = asyncio.gather(*(tools[call["wish"].partition("-")[0]](**call) for call in calls))
        try:
            async with asyncio.timeout(0.03 if len(calls) == 1 and self._happens("drop") else None):
                results = await making
        except TimeoutError:  # As a framework's own time-out drops a call.
            return []
        return zip(calls, results, strict=True)

    async def _wrap_up(self, turn):
        if self._happens("timer"):
            turn.set_timer("nudge", self._random.random() * 0.3)
        if self._happens("handoff"):
            self._note_answer(turn, "billing", await turn.handoff("billing", "Please look."))
        if self._happens("propose"):
            asked = turn.propose("goodwill", "Owed.", action=5, confidence=0.9, evidence=EVIDENCE, expires=0.4)
            self._note_answer(turn, "goodwill", await asked)
        if self._happens("claim"):
            await turn.claim("reason", "broken", confidence=0.99, evidence=EVIDENCE, wait=self._random.choice((0, 0.1)))
        if self._happens("finish"):
            await turn.finish()

    def _note_answer(self, turn, name, answer):
        if answer.status != "pending":
            self._checker.answered_in_turn.add((turn.run, f"{name}#turn-{turn.number}"))


def _learn(known, call, result):
    """Note what a result says, of this call or of an earlier one. Every result and reason names its wish."""
    if result.value is not None:
        known[result.value["wish"] if isinstance(result.value, dict) else result.value] = DONE
    elif result.status == "awaiting_approval" and call:
        known.setdefault(call["wish"], call["wording"])
    elif earlier := re.search(r"Its arguments: (.*)\n.*(must approve|has approved)", str(result)):
        arguments = json.loads(earlier[1])
        known.setdefault(arguments["wish"], arguments["wording"])


def is_well_formed(transcript):
    """Whether each call of a tool has its own id, and is followed by its answer."""
    calls = [(index + 1, call["id"]) for index, each in enumerate(transcript) for call in each.get("tool_calls", ())]
    answers = [(index, each["tool_call_id"]) for index, each in enumerate(transcript) if each["role"] == "tool"]
    return calls == answers and len({call_id for _, call_id in calls}) == len(calls)
