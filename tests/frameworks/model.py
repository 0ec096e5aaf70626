"""A scripted model that belongs to no framework. Each driver wraps it in its framework's model class.

It is shown OpenAI chat messages, and its answer depends on nothing else.
"""

import asyncio
import itertools
import re
from dataclasses import dataclass, field, replace

PAUSE = object()  # In a script's answer: the model goes no further until `model.goes_on` is set.
STORY_START = "Once upon a time."

_STATUS = re.compile(r"\b(applied|rejected|awaiting_approval|refused|in_doubt|not_started):")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict = field(default_factory=dict)
    id: str = ""  # The model gives each call a new one, as an endpoint does.


class BadHistory(Exception):
    """What an endpoint answers with a 400."""


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def support_script(shown):
    """Answer as a careless model would: it refunds whenever it is asked to, whatever it has been told before."""
    last = next(each for each in reversed(shown) if each["role"] in ("user", "tool"))
    text = text_of(last)
    if last["role"] == "tool":
        status = _STATUS.search(text)
        return ["Your refund ", f"is {status[1].replace('_', ' ')}."] if status else [f"The tool said {text}"]
    if amount := re.search(r"refund (\d+)", text):
        return [Call("refund", {"order": "A-17", "amount": int(amount[1])})]
    if "story" in text:  # Speech synthesis takes a sentence only once the next has begun.
        return [f"{STORY_START} ", "There ", PAUSE, "was a kettle."]
    return ["You said ", f"{text}."]


def problem_with(shown):
    """Return why an endpoint would refuse this history, or None."""
    unanswered, ids = set(), set()
    for message in shown:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"The answer to {message['tool_call_id']} follows no such call."
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        for call in message.get("tool_calls") or ():
            if call["id"] in ids:
                return f"Two calls have the id {call['id']}."
            ids.add(call["id"])
            unanswered.add(call["id"])
    return f"No answer follows {sorted(unanswered)}." if unanswered else None


class ScriptedModel:
    """`script` takes the messages, and returns the answer's parts: pieces of text, `Call`s and `PAUSE`."""

    def __init__(self, script=support_script):
        self.script = script
        self.shown = []  # The messages of each request.
        self.refusals = []
        self.goes_on = asyncio.Event()
        self._numbers = itertools.count(1)

    async def stream(self, shown):
        """Yield the answer's pieces of text and its calls."""
        self.shown.append(shown := list(shown))
        if problem := problem_with(shown):
            self.refusals.append(problem)
            raise BadHistory(problem)
        for part in self.script(shown):
            if part is PAUSE:
                await self.goes_on.wait()
            else:
                yield replace(part, id=f"scripted_{next(self._numbers)}") if isinstance(part, Call) else part

    async def answer(self, shown):
        """Return the whole answer's text, and its calls."""
        parts = [part async for part in self.stream(shown)]
        return "".join(each for each in parts if isinstance(each, str)), [
            each for each in parts if isinstance(each, Call)
        ]
