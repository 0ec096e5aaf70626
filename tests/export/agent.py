"""An agent for the command line's tests. APPROVE_ABOVE, ORDER and GREETING change it, as a deploy would."""

import os
import sys

from safepoint import Safepoint, current_turn

sp = Safepoint()
paid = []


@sp.tool(approve=lambda amount: amount > float(os.environ.get("APPROVE_ABOVE", "100")))
async def refund(order: str, amount: float) -> dict:
    paid.append(amount)
    return {"refunded": amount}


async def model(message):
    current_turn().usage(model="small", input_tokens=1200, output_tokens=30)
    return {"amount": sum(message)} if isinstance(message, list) else {"text": os.environ.get("GREETING", "Hello")}


@sp.conversation("support")
async def support(turn):
    sys.stdout.write("Debugging output\n")
    answer = await turn.call(model, turn.message)
    if "text" in answer:
        return f"{answer['text']}. You said {turn.message}"
    return (await refund(os.environ.get("ORDER", "A1"), answer["amount"])).status
