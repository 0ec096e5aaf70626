"""What attaching a live call adds to its caller's wait, on each framework's real pipeline."""

import contextlib
import importlib
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from benchmarks.deployment import CONSUMERS
from benchmarks.results import Repeats, Section, p99
from benchmarks.rig import Rig
from benchmarks.timing import check, interleave
from safepoint import Safepoint

# Each module has a `Dial` named `dial`. It is imported only here, as a framework takes seconds to load.
FRAMEWORKS = {"Pipecat": "benchmarks.contenders.pipecat_call", "LiveKit": "benchmarks.contenders.livekit_call"}

# Says something, and returns the seconds from its final transcript to the first audio, once the answer has ended.
Ask = Callable[[str], Awaitable[float]]
_WORDS = {"a reply": "hello", "a reply after a tool": "refund 40"}


class Dial(Protocol):
    def __call__(
        self, sp: Safepoint | None, refund: Callable[..., Awaitable[Any]]
    ) -> contextlib.AbstractAsyncContextManager[Ask]:
        """Begin a call whose model and speech answer at once. Without `sp` it is the framework's own, unattached."""


class _Bank:
    paid = 0

    async def refund(self, order: str, amount: float) -> str:
        """Refund an order."""
        self.paid += 1
        return "applied: done"


async def voice(rig: Rig, section: Section) -> None:
    await rig.floor()  # It warms the broker up.
    async with rig.deploy(*CONSUMERS) as deployment:
        await measure(deployment.sp, section, rig.sizes.calls, rig.sizes.repeats)


async def measure(sp: Safepoint, section: Section, turns: int, repeats: int) -> None:
    tool = sp.tool((bank := _Bank()).refund)

    def trial(dial: Dial, words: str, *, is_attached: bool) -> Callable[[], Awaitable[list[float]]]:
        async def call() -> list[float]:
            before = bank.paid
            async with dial(sp if is_attached else None, tool if is_attached else bank.refund) as ask:
                seconds = [await ask(words) for _ in range(turns + 1)][1:]  # The first has the call's opening.
            check(bank.paid - before == (turns + 1) * ("refund" in words), "each refund is made once")
            return seconds

        return call

    for framework, module in FRAMEWORKS.items():
        dial = importlib.import_module(module).dial
        for what, words in _WORDS.items():
            trials = {how: trial(dial, words, is_attached=how == "attached") for how in ("alone", "attached")}
            found: dict[str, Repeats] = await interleave(trials, repeats)
            alone, attached = (section.add(f"{framework}, {what}, {how}", "ms", found[how]) for how in trials)
            section.add(f"{framework}, {what}, attached, p99", "ms", found["attached"], p99)
            section.add_one(f"{framework}, {what}, added", "ms", (attached.value - alone.value) / 1000)
