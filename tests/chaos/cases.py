"""The agents under test. A run's id seeds its shape, so every process that opens it takes the same path.

Each step adds a fresh mark to the state's trail. A step that was acknowledged and then lost, or done twice,
therefore leaves a trail that is no prefix of the final one.
"""

import asyncio
import contextlib
import random
import secrets

from safepoint import Evidence, Unavailable
from tests.chaos.log_fold import abridged

BANK_VARIABLE = "CHAOS_BANK"
HOSTED_AGENT = "refund"
DOCUMENTS = ("receipt", "photo")
SOURCE = "call", "I had it this morning. It is gone."
EVIDENCE = [Evidence(source="call", excerpt="It is gone")]
THINK_SECONDS_MAX = 0.3

_RETRY_SECONDS = 0.2
_LARGE_RECORDS = 40
_LARGE_BYTES = 7_000_000
_LONGEST_WHEN_NORMALISED = "\ufdfa"  # Three bytes, of which normalisation makes 18 characters.


class Case:
    """One opening of a run."""

    def __init__(self, run, bank, tell):
        self._run, self._bank, self._tell = run, bank, tell
        self._chance = chance = random.Random(run.id)
        self._confidence = 0.4 if chance.random() < 0.05 else 0.95
        self._in_doubt = bank.look_up if chance.random() < 0.3 else "retry"
        self._carries_on = chance.random() < 0.5  # After Unavailable. The others leave, and open the run again.
        self._has_two_turns = chance.random() < 0.3
        self._hands_off = chance.random() < 0.4
        self._changes_its_mind = self._confidence < 0.5 or chance.random() < 0.05
        self._asks_a_person = chance.random() < 0.5  # About an effect in doubt, if a worker hosts the run.

    @contextlib.contextmanager
    def opening(self):
        self._say("opened", trail=self._trail())
        try:
            yield self
        finally:
            self._say("left")

    async def replace_card(self, pause):
        """For `sp.run` or the HTTP API. False if it leaves the run open, as after a chat's first turn."""
        await pause("opened")
        is_first_turn = not self._trail()
        await self._step("verify", self._guess, "card_stolen")
        await pause("verified")
        await self._step("find_card")
        if self._run.id.startswith("large"):
            await self._write_large_records()
        elif self._run.id.startswith("huge"):
            await self._claim("card_stolen", _LONGEST_WHEN_NORMALISED * (_LARGE_BYTES // 3))
        if self._has_two_turns and is_first_turn:
            await self._run.checkpoint("tool_called")
            return False
        await self._claim("card_stolen")
        await self._step("order", self._order, "order_card", None)
        await self._finish()
        return True

    async def refund(self):
        """For a worker. It parks for each document, for the decision and for the handoff."""
        if self._asks_a_person:
            self._in_doubt = None
        await self._step("verify", self._guess, "item_damaged")
        await self._claim("item_damaged")
        for number in range(len(DOCUMENTS)):
            await self._step(f"document-{number}", self._take_document)
        await self._step("approve", self._propose)
        if self._hands_off:
            await self._step("hand_off", self._hand_off)
        await self._step("order", self._order, "refund", self._run.state["action"])
        await self._finish()

    async def _step(self, name, work=None, *arguments):
        async def step(run):
            await self._think()
            if work:
                await work(*arguments)
            run.state["trail"] = [*self._trail(), f"{name}:{secrets.token_hex(4)}"]

        await self._patiently(lambda: self._run.step(step, name=name))
        self._say("step", trail=self._trail())

    async def _write_large_records(self):
        """Most compress to almost nothing, so only their size after decompression can bound a batch."""
        for number in range(self._run.state.get("attachments", 0), _LARGE_RECORDS):
            piece = secrets.token_hex(_LARGE_BYTES // 2 if number == 0 else 4)
            self._run.state.update(attachment=piece * (_LARGE_BYTES // len(piece)), attachments=number + 1)
            await self._run.checkpoint("step_completed")
        self._run.state.pop("attachment", None)

    async def _guess(self, field):
        """Now and then, make a fact that the run's later claim contradicts."""
        if self._changes_its_mind:
            await self._claim(field, False, 0.95)

    async def _claim(self, field, value=True, confidence=None):
        async def claim():
            await self._run.source(*SOURCE)
            return await self._run.claim(field, value, confidence=confidence or self._confidence, evidence=EVIDENCE)

        while True:
            verdict = await self._patiently(claim)
            self._say("claim", id=verdict.id, status=verdict.status, facts=abridged(self._run.facts))
            if verdict.status != "pending":
                return

    async def _order(self, operation, action):
        async def call(arguments, *, idempotency_key):
            # Slow on both sides, so that kills land before the bank has acted and after.
            await self._think()
            reply = await self._bank.call(operation, arguments, idempotency_key=idempotency_key)
            await self._think()
            return reply

        arguments = {"run": self._run.id, "action": action}
        self._run.state["order"] = await self._run.effect("order", call, arguments, in_doubt=self._in_doubt)
        self._say("effect", value=self._run.state["order"])

    async def _take_document(self):
        signal = await self._run.wait_for("document")
        self._run.state["documents"] = [*self._run.state.get("documents", []), signal.value]

    async def _propose(self):
        decision = await self._run.propose("refund", "Refund", action={"amount": 40}, confidence=0.9, evidence=EVIDENCE)
        self._say("decision", id=decision.id, status=decision.status, action=decision.action)
        self._run.state["action"] = decision.action

    async def _hand_off(self):
        handoff = await self._run.handoff("returns", "Arrange the pick-up")
        self._say("decision", id=handoff.id, status=handoff.status, action=handoff.value)

    async def _finish(self):
        result = dict(self._run.state)
        await self._patiently(lambda: self._run.finish(result))
        self._say("finished", result=result)

    async def _patiently(self, call):
        while True:
            try:
                return await call()
            except Unavailable as error:
                if not self._carries_on:
                    raise
                self._tell.error(self._run.id, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _think(self):
        await asyncio.sleep(self._chance.uniform(0, THINK_SECONDS_MAX))

    def _trail(self):
        return self._run.state.get("trail", [])

    def _say(self, what, **fields):
        self._tell(self._run.id, what, **fields)
