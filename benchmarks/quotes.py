"""How well and how fast the evidence check finds quotes. It needs no servers.

    python -m benchmarks.quotes CONVERSATIONS.jsonl

Each line of the file has `messages`, in OpenAI's chat form.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safepoint.core.evidence.checking import check
from safepoint.core.evidence.sources import SourceIndex
from safepoint.core.evidence.state_sources import StateSources
from safepoint.sdk.conversation.turn import Turn, attempt_of
from safepoint.testing import World

Messages = list[dict[str, Any]]

_QUOTE_WORDS = 5, 14
_CONVERSATION_BYTES = 100_000
_TIMINGS = 200
_RETYPINGS: list[Callable[[list[str]], str]] = [
    " ".join,
    lambda words: " ".join(words).upper(),
    lambda words: "\u201c" + " ".join(words).replace("'", "\u2019") + "\u201d",
    "  \n".join,
    lambda words: " ".join([*words[:2], "\u2026", *words[3:]]),
    lambda words: f"...{' '.join(words)}...",
]


def texts_of(messages: Messages, *roles: str) -> list[str]:
    return [each["content"] for each in messages if each["role"] in roles and each["content"]]


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _cut(texts: list[str], rng: random.Random) -> list[str]:
    words, length = rng.choice(texts or [""]).split(), rng.randint(*_QUOTE_WORDS)
    start = rng.randrange(max(1, len(words) - length))
    return words[start : start + length] if len(words) >= length else []


def _quotes(own: Messages, other: Messages, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yield quotes of each kind. A false one is left out if the conversation happens to have its words."""
    false = {
        "borrowed from another conversation": _cut(texts_of(other, "user", "tool"), rng),
        "the agent's own words": _cut(texts_of(own, "assistant"), rng),
    }
    if words := _cut(texts_of(own, "user", "tool"), rng):
        yield "true, retyped", rng.choice(_RETYPINGS)(words)
        place, text = rng.randrange(1, len(words)), " ".join(words)
        false['with an added "not"'] = [*words[:place], "not", *words[place:]]
        if digits := [each.start() for each in re.finditer(r"[0-9]", text)]:
            at = rng.choice(digits)
            false["with a changed digit"] = (
                f"{text[:at]}{(int(text[at]) + rng.randint(1, 9)) % 10}{text[at + 1 :]}".split()
            )
    known = "|".join(map(_bare, texts_of(own, "user", "tool")))
    yield from ((kind, " ".join(words)) for kind, words in false.items() if _bare("".join(words)) not in known)


def accuracy(conversations: list[Messages], rounds: int, seed: int = 1) -> dict[str, tuple[int, int]]:
    """Return how many quotes of each kind were found, and how many were tried."""
    rng, found, tried = random.Random(seed), Counter[str](), Counter[str]()
    for own in conversations:
        indexes: list[SourceIndex] = [StateSources().index([{"messages": own}], has_transcript=True)]
        for _ in range(rounds):
            for kind, quote in _quotes(own, rng.choice(conversations), rng):
                tried[kind] += 1
                found[kind] += check("transcript", quote, indexes.copy, lambda _: False).found
    return {kind: (found[kind], tried[kind]) for kind in sorted(tried)}


async def _median_ms(sources: Any, quote: str, *, is_found: bool) -> float:
    seconds = []
    for _ in range(_TIMINGS):
        began = time.thread_time()
        (outcome,) = await sources.check([{"source": "transcript", "excerpt": quote}], None)
        seconds.append(time.thread_time() - began)
        if outcome.found != is_found:
            raise AssertionError("The check gave the wrong answer.")
    return 1000 * statistics.median(seconds)


async def speed(conversations: list[Messages]) -> dict[str, float]:
    """Return the milliseconds of processor time for one check, in 100 KB of messages."""
    oldest = "My zebra kettle came broken"
    messages: Messages = [{"role": "user", "content": oldest}]
    for each in (each for conversation in conversations for each in conversation if each["role"] != "system"):
        if len(json.dumps(messages)) >= _CONVERSATION_BYTES:
            break
        messages.append(each)
    results: dict[str, float] = {}

    async def measure(where: str, sources: Any) -> None:
        began = time.thread_time()
        await sources.check([{"source": "transcript", "excerpt": oldest}], None)
        results[f"{where}: the first check, of the oldest message"] = 1000 * (time.thread_time() - began)
        results[f"{where}: later, of the oldest message"] = await _median_ms(sources, oldest, is_found=True)
        results[f"{where}: later, not found"] = await _median_ms(sources, "It never arrived at all", is_found=False)

    async with World() as world:

        @world.sp.conversation("support")
        async def support(turn: Turn[Any]) -> None:
            if turn.message == "measure":
                await measure("conversation", attempt_of(turn).owned.opened.sources)

        async with world.sp.run(state={"messages": messages}) as run:
            await measure("messages in the state", run._opened.sources)
        for number, text in enumerate([*texts_of(messages, "user", "tool", "assistant"), "measure"]):
            await world.sp.send("support", "chat", text, message_id=str(number))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rounds", type=int, default=60, help="Quotes of each kind from each conversation.")
    arguments = parser.parse_args()
    conversations = [json.loads(line)["messages"] for line in arguments.file.read_text(encoding="utf-8").splitlines()]
    for kind, (found, tried) in accuracy(conversations, arguments.rounds).items():
        print(f"{kind}: {found:,} of {tried:,} found ({found / tried:.2%})")
    for name, milliseconds in asyncio.run(speed(conversations)).items():
        print(f"{name}: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
