"""The conversations under test. Their model is careless, so only safepoint keeps it from acting twice.

It calls each tool that the customer has asked for until it knows what became of that, and words every call anew.
What it knows is in the turn's state, so an interruption or a crash makes it forget. Each reply has a fresh mark.
"""

import asyncio
import json
import random
import secrets

from safepoint import current_turn, idempotency_key

TOOLS = ("card", "block", "credit", "payout")  # In doubt: sent again, looked up, settled. The last needs approval.
IDLE_SECONDS = 1.5
THINK_SECONDS_MAX = 0.3


def name_of(chat):
    """One conversation in three is a "voice", in which a message interrupts the turn in hand."""
    return "voice" if random.Random(chat).random() < 1 / 3 else "chat"


def add_conversations(sp, bank, tell, pause=None):
    """`pause(chat)` is awaited in the turn or the tool of a message that asks for that."""

    async def reach(point):
        turn = current_turn()
        if pause and turn.message and turn.message.get("pause") == point:
            await pause(turn.conversation_id)
        await asyncio.sleep(random.uniform(0, THINK_SECONDS_MAX))

    def tool(name, **options):
        async def act(wording: str, amount: int):
            turn = current_turn()
            arguments = {"run": turn.run, "wording": wording, "amount": amount}
            await reach("before the bank")
            reply = await bank.call(name, arguments, idempotency_key=idempotency_key())
            await reach("after the bank")
            return reply

        return sp.tool(name=name, **options)(act)

    tools = {
        "card": tool("card", idempotent=True),
        "block": tool("block", look_up=bank.look_up),
        "credit": tool("credit"),
        "payout": tool("payout", approve=True),
    }

    async def model():
        await reach("model")
        return secrets.token_hex(6)

    async def answer(turn):
        state, knows = turn.state, turn.state.setdefault("knows", {})
        mark = await turn.call(model)
        if turn.event and turn.event.status != "not_started":
            knows[turn.event.name] = turn.event.status
        said = [json.loads(each["content"]) for each in turn.transcript if each["role"] == "user"]
        for name in dict.fromkeys(each["asks"] for each in said if "asks" in each):
            if name not in knows:
                wording = mark if random.random() < 0.5 else secrets.token_hex(6)  # The mark survives a crash.
                if (result := await tools[name](wording, 40)).status != "in_doubt":
                    knows[name] = result.status
                await reach("after the tool")
        if turn.message:
            state["heard"] = [*state.get("heard", []), turn.message["number"]]
            if turn.message.get("bye"):
                await turn.finish()
        return {"mark": secrets.token_hex(6), **state}

    async def handler(turn):
        tell(turn.conversation_id, "opened")
        try:
            return await answer(turn)
        except Exception as error:
            tell.error(turn.conversation_id, error)
            raise
        finally:
            tell(turn.conversation_id, "left")

    for name, overlap in (("chat", "queue"), ("voice", "interrupt")):
        # Processes are killed so often that five in a row would fail a healthy turn now and then.
        registered = sp.conversation(name, idle=IDLE_SECONDS, overlap=overlap, attempts=50)(handler)
        registered.summary(lambda turn: json.dumps(turn.state.get("heard", [])))


async def deliver(sp, tell, chat, ticket, message=None, wait=0):
    """Send a message, or without one interrupt. A line with the `ticket` tells how that went."""
    try:
        if message is None:
            await sp.interrupt(name_of(chat), chat, heard=3)
            return tell(chat, "interrupted", ticket=ticket)
        number, customer = message["number"], f"customer-{chat}"
        reply = await sp.send(name_of(chat), chat, message, message_id=str(number), customer=customer, wait=wait)
        return tell(
            chat, "replied", ticket=ticket, number=number, status=reply.status, value=reply.value, in_run=reply.run
        )
    except Exception as error:  # The checker knows which of them a fault may cause.
        return tell.error(chat, error, ticket=ticket)
