"""A conversation that does what each message tells it to, for the tests of what surrounds conversations."""

import asyncio

from tests.conversations.desk import Bank, Chat


class Desk(Chat):
    """Registers "support" on a client. A message is text, or a dict with `refund`, `order` and `identify`."""

    def __init__(self, sp, id="chat-1", **options):
        super().__init__(sp, id)
        self.bank, self.may_finish = Bank(), asyncio.Event()
        self.may_finish.set()
        self._refund = sp.tool(approve=lambda amount: amount > 100)(self.bank.refund)
        sp.conversation("support", **{"attempts": 1} | options)(self._answer)

    async def _answer(self, turn):
        message = turn.message
        if message is None:
            return f"{turn.event.name}: {turn.event.status}"
        turn.state["turns"] = turn.number
        if message == "bye":
            await self.may_finish.wait()
            await turn.finish()
        if not isinstance(message, dict):
            return f"You said {message}" if isinstance(message, str) else "Thank you"
        if "identify" in message:
            await turn.identify(message["identify"])
        if "refund" not in message:
            return "Noted"
        call = await turn.call(_model, message)
        turn.emit(f"Looking up {call['order']}")
        turn.preface(f"I will refund {call['amount']}")
        result = await self._refund(**call)
        if message.get("then") == "raise":
            raise ValueError("The model is down.")
        return f"{result.status}: {call['amount']} for {call['order']}"


async def _model(message):
    """The amount is a sum if it is a list, so that a test can keep it out of what the customer said."""
    amount = message["refund"]
    return {"order": message.get("order", "A1"), "amount": sum(amount) if isinstance(amount, list) else amount}
