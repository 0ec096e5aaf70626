"""The support agent: two tools, and the loop that gives them to a model."""

import json
from typing import Any

from model import ask_model, describe

from safepoint import EffectRejected, Safepoint, Turn, current_turn, idempotency_key

sp = Safepoint()

PROMPT = (
    "You are the support agent of a kitchen shop. Look up the customer's orders before you refund one. "
    "Say that a refund is made only when the tool has said so. Answer briefly, in plain text."
)
STEPS_MAX = 8

# These stand in for your shop and your bank. Every visitor has the same two orders.
ORDERS = {"A-17": {"item": "kettle", "price": 49}, "B-52": {"item": "coffee machine", "price": 420}}
refunds: dict[tuple[str | None, str], str] = {}  # The key of each refund, by customer and order.


@sp.tool(read_only=True)
async def list_orders() -> dict[str, Any]:
    """List the customer's orders, with their ids and prices."""
    return ORDERS


@sp.tool(idempotent=True, approve=lambda amount: amount > 100)
async def refund(order: str, amount: float) -> dict[str, Any]:
    """Refund an order, in whole or in part."""
    if order not in ORDERS or not 0 < amount <= ORDERS[order]["price"]:
        raise EffectRejected("there is no such order, or the amount is not within its price")
    # One refund for each order, or several small ones would get round the approval.
    if refunds.setdefault((current_turn().customer, order), idempotency_key()) != idempotency_key():
        raise EffectRejected("this order already has a refund")
    return {"order": order, "refunded": amount}


TOOLS = {tool.__name__: tool for tool in (list_orders, refund)}
DESCRIPTIONS = [describe(tool) for tool in TOOLS.values()]


@sp.conversation("support")
async def support(turn: Turn) -> str:
    """A supervisor's decision starts a turn too. It is the transcript's last entry, so it needs no code here."""
    mistakes: list[dict[str, Any]] = []
    for _ in range(STEPS_MAX):
        messages = [{"role": "system", "content": PROMPT}, *turn.transcript, *mistakes]
        answer = await turn.call(ask_model, messages, DESCRIPTIONS, turn.emit)
        if not answer.calls:
            return answer.text or "Sorry, I have no answer to that."
        turn.preface(answer.text)
        mistakes = []
        for name, text in answer.calls:
            if name not in TOOLS:
                mistakes += told(len(mistakes), name, f"There is no such tool. Use one of: {', '.join(TOOLS)}.")
            elif (arguments := json_object(text)) is None:
                mistakes += told(len(mistakes), name, "The arguments were not a JSON object. Call it again.")
            else:
                await TOOLS[name](**arguments)  # The call and its outcome join the transcript.
    return "Sorry, I could not finish that. Could you put it another way?"


def json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def told(number: int, name: str, problem: str) -> list[dict[str, Any]]:
    """Return a call that could not be made, and its answer. Some endpoints refuse bad JSON even in the history."""
    call = {"id": f"mistake_{number}", "type": "function", "function": {"name": name, "arguments": "{}"}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": problem},
    ]
