"""A script that stands in for a model, so that the example runs with none. It only looks for two words."""

import json
from typing import Any

REFUNDS = {"kettle": {"order": "A-17", "amount": 49}, "coffee": {"order": "B-52", "amount": 420}}
HELP = "I am a script, not a model. Tell me that your kettle is broken, or your coffee machine, which needs approval."
REPLIES = {
    "applied": "Your refund has been made. It should reach your card within three days.",
    "awaiting_approval": "A supervisor must approve that refund. I have asked, and will tell you here.",
    "refused": "I am sorry, but the supervisor has refused that refund.",
    "rejected": "I am sorry, but I cannot refund that order again.",
}


def scripted(messages: list[dict[str, Any]]) -> tuple[str, list[tuple[str, str]]]:
    """Return what to say, and the tools to call."""
    last = messages[-1]
    if last["role"] == "tool":
        return REPLIES.get(last["content"].partition(":")[0], "I am checking on your refund."), []
    for word, arguments in REFUNDS.items():
        if word in last["content"].lower():
            return "", [("refund", json.dumps(arguments))]
    return HELP, []
