"""The story's agent, as a process. Its lines and confidences are scripted; its use of safepoint is not."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from safepoint.core.log.records import Evidence
from safepoint.sdk.client import Safepoint
from safepoint.sdk.conversation.tool import idempotency_key
from safepoint.sdk.conversation.turn import Turn
from safepoint.tools.demo.bank import Bank
from safepoint.tools.demo.processes import announce, serve_until_stopped, wait_to_be_killed, work_on

AGENT = "card-support"
_TRANSACTIONS = (
    "08:12, fuel station, $84.20, chip and PIN. Used there four times this year.\n"
    "11:47, electronics shop, $310.00, online. Never used there before."
)
_REFUND_LIMIT = 100
# The caller talks over the agent within moments. This only bounds the wait.
_SPEAKING_SECONDS = 60


class Assignment(BaseModel):
    customer: str
    bank_url: str
    to_kill: bool


class CardAgent:
    def __init__(self, sp: Safepoint, bank: Bank, job: Assignment) -> None:
        self._bank, self._job = bank, job
        self.freeze_card = sp.tool(name="freeze_card", look_up=bank.look_up)(self._freeze_card)
        self.order_card = sp.tool(name="order_card", look_up=bank.look_up, requires=["facts.intent"])(self._order_card)
        self.refund = sp.tool(name="refund", look_up=bank.look_up, approve=lambda amount: amount > _REFUND_LIMIT)(
            self._refund
        )
        sp.conversation(AGENT)(self.answer)

    async def answer(self, turn: Turn[Any]) -> str:
        if turn.event is not None:
            await turn.finish(summary="Replaced a stolen card, and refunded a charge")
            if turn.event.status != "applied":
                return "I am sorry, but your refund was not made."
            return f"Good news: your refund is approved and paid, reference {turn.event.value['reference']}."
        return await (self._greet, self._replace_card, self._dispute_charges)[turn.number - 1](turn)

    async def _greet(self, turn: Turn[Any]) -> str:
        await turn.identify(self._job.customer)
        context = await turn.context()
        await turn.checkpoint("context_retrieved", staged=context.staged)
        announce("context", staged=context.staged, recent=[each.summary for each in context.recent])
        greeting = (
            f"Thank you, {(context.profile or {})['name']}. Before we start, did you know that "
            "our Platinum card comes with free travel insurance?"
        )
        turn.emit(greeting)
        announce("speaking", text=greeting)
        await asyncio.sleep(_SPEAKING_SECONDS)
        return greeting

    async def _replace_card(self, turn: Turn[Any]) -> str:
        """A second process runs this from the top, with no code of its own for that."""
        card = ((await turn.context()).profile or {})["card"]
        await _claim(turn, "intent", "replace_stolen_card", 0.97, {"transcript": turn.message})
        await self.freeze_card(card)
        order = await self.order_card(card)
        if order.status != "applied":
            return "We are checking whether your new card was ordered."
        return f"The card ending {card} is frozen, and a new one is on its way: order {order.value['reference']}."

    async def _dispute_charges(self, turn: Turn[Any]) -> str:
        turn.source("card transactions", _TRANSACTIONS)
        evidence = {"card transactions": "fuel station, $84.20, chip and PIN", "transcript": "not sure about the fuel"}
        await _claim(turn, "fuel_charge", "fraud", 0.58, evidence)
        if (await self.refund(310)).status == "awaiting_approval":
            return "A supervisor must approve the $310, and we will look into the fuel. I will let you know."
        return "I have asked the bank for the $310."

    async def _freeze_card(self, card: str) -> Any:
        return await self._bank.call("freeze_card", {"card": card}, idempotency_key=idempotency_key())

    async def _order_card(self, replaces: str) -> Any:
        receipt = await self._bank.call("order_card", {"replaces": replaces}, idempotency_key=idempotency_key())
        if self._job.to_kill:
            announce("kill_point")
            await wait_to_be_killed()
        return receipt

    async def _refund(self, amount: int) -> Any:
        return await self._bank.call("refund", {"amount": amount}, idempotency_key=idempotency_key())


async def _claim(turn: Turn[Any], field: str, value: str, confidence: float, sources: dict[str, str]) -> None:
    now = datetime.now(UTC)
    evidence = [Evidence(source=source, excerpt=excerpt, retrieved_at=now) for source, excerpt in sources.items()]
    verdict = await turn.claim(field, value, confidence=confidence, evidence=evidence, wait=60)
    announce("claimed", field=field, value=value, confidence=confidence, status=verdict.status, reasons=verdict.reasons)


async def take_calls(job: Assignment) -> None:
    sp = Safepoint()
    async with Bank(job.bank_url) as bank:
        CardAgent(sp, bank, job)
        async with sp:
            await serve_until_stopped()


if __name__ == "__main__":
    work_on(Assignment, take_calls)
