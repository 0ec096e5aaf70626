"""A conversation's customer, who repeats messages, sends several at once, talks over the agent and falls silent."""

import asyncio
import contextlib
import random
import secrets

from safepoint import Unavailable
from tests.chaos.chat_agent import IDLE_SECONDS, THINK_SECONDS_MAX, TOOLS, deliver, name_of

_WAIT_SECONDS = 5
_RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.05


class Customer:
    def __init__(self, rig, sp, chat):
        """`sp` has no handler. Most messages go through a writer, which has."""
        self._rig, self._sp, self._chat = rig, sp, chat
        self._chance = random.Random(f"{chat} customer")
        self._accepted = {}  # Each message that a sender was told of, by number.
        self._runs = set()

    async def talk(self, have_ended):
        """Returns once every run is over. `have_ended(runs)` waits for that."""
        chance, asks = self._chance, self._chance.sample(TOOLS, 2)
        async with asyncio.TaskGroup() as tasks:
            for number in range(chance.randint(3, 6)):
                message = {"number": number, "follows": sorted(self._accepted), "bye": chance.random() < 0.15}
                message |= {"asks": chance.choice(asks)} if chance.random() < 0.6 else {}
                wait = 0 if chance.random() < 0.25 else _WAIT_SECONDS
                sending = [tasks.create_task(self.send(message, wait)) for _ in range(1 + (chance.random() < 0.3))]
                if (manner := chance.random()) < 0.45:  # The next message overlaps this one.
                    await asyncio.sleep(chance.uniform(0, 3 * THINK_SECONDS_MAX))
                    if manner < 0.25:
                        await self.interrupt()
                else:
                    await asyncio.wait(sending)
                if chance.random() < 0.2:  # The next message races the idle ending.
                    await asyncio.sleep(IDLE_SECONDS + chance.uniform(-0.2, 0.5))
        if chance.random() < 0.2:
            with contextlib.suppress(Unavailable):
                await self._sp.end_conversation(name_of(self._chat), self._chat)
        await self._repeat_after_the_end(have_ended)

    async def _repeat_after_the_end(self, have_ended):
        """Only after the end, so that no repeat prompts an answer. A forwarded message's repeat names its new run."""
        ended = set()
        while runs := self._runs - ended:
            await have_ended(runs)
            ended |= runs
            for message in list(self._accepted.values()):
                await self.send(message, _WAIT_SECONDS)

    async def send(self, message, wait=0):
        """Send until a sender says that the message is accepted."""
        while (line := await self._deliver(message, wait)) is None or line["what"] == "error":
            await asyncio.sleep(_RETRY_SECONDS)
        self._accepted[message["number"]] = message
        self._runs.add(line["in_run"])

    async def interrupt(self):
        await self._deliver(None, 0)

    async def _deliver(self, message, wait):
        """Return what the sender was told, or None if it was killed or frozen first."""
        order = {"chat": self._chat, "ticket": secrets.token_hex(8), "message": message, "wait": wait}
        told, writer = self._rig.told, random.choice([None, *2 * self._rig.fleet.usable("writer")])
        if writer is None:
            await deliver(self._sp, self._rig.tell, **order)
        else:
            writer.order(**order)
        while order["ticket"] not in told.catch_up().tickets and writer.usable:
            await asyncio.sleep(_POLL_SECONDS)
        return told.tickets.get(order["ticket"])
