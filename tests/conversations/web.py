"""One support agent, for a test's own process and for the child processes that it kills and freezes.

As a program it is a web process. Each line of its input is the arguments of one `sp.send`, and it closes its client
when its input ends. SIGUSR1 lets it go on from where a message told it to stop.
"""

import asyncio
import contextlib
import json
import signal
import sys
from pathlib import Path

from safepoint import Safepoint, idempotency_key
from safepoint.tools.demo.processes import announce, start_python


class Ledger:
    """What the agent did outside safepoint, in any process."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, what, value):
        with self.path.open("a") as file:
            file.write(json.dumps([what, value]) + "\n")

    def of(self, what):
        return [value for each, value in map(json.loads, self.path.read_text().splitlines()) if each == what]


def with_agent(sp, ledger, *, idle=1800, stop=None):
    """The agent replies with every message's first word so far. `stop(place)` is awaited where a message asks."""

    async def reach(place, asked):
        if stop is not None and f"stop-in-{place}" in asked:
            await stop(place)

    async def model(word):
        ledger.add("model", word)
        return word

    async def pay(amount: int, words: list[str]):
        ledger.add("paid", [idempotency_key(), amount])
        await reach("tool", words)
        return {"refunded": amount}

    refund = sp.tool(name="refund", approve=lambda amount: amount > 100)(pay)
    credit = sp.tool(name="credit", idempotent=True)(pay)

    @sp.conversation("support", idle=idle)
    async def support(turn):
        if turn.event:
            ledger.add("event", [turn.event.kind, turn.event.status])
            return turn.event.status
        words = turn.message.split()
        heard = turn.state["heard"] = [*turn.state.get("heard", []), await turn.call(model, words[0])]
        await reach("turn", words)
        if tool := {"refund": refund, "credit": credit}.get(words[0]):
            return (await tool(int(words[1]), words)).status
        if words[0] == "measure":
            return sum(len(each["content"]) for each in turn.transcript if each["role"] == "user")
        if words[0] == "bye":
            await turn.finish()
        return " ".join(heard)

    @support.summary
    def summary(turn):
        return " ".join(turn.state["heard"])

    return sp


class Web:
    def __init__(self, child):
        self.child = child

    def send(self, message, message_id):
        self.child.process.stdin.write(json.dumps({"message": message, "message_id": message_id}).encode() + b"\n")

    def go_on(self):
        self.child.send_signal(signal.SIGUSR1)

    async def reply(self):
        return (await self.child.expect("reply", 60))["value"]

    async def ask(self, message, message_id):
        self.send(message, message_id)
        return await self.reply()

    async def stop_at(self, message, message_id):
        self.send(message, message_id)
        await self.child.expect("stopped", 60)

    async def start_closing(self):
        self.child.process.stdin.close()
        await self.child.expect("closing", 60)


@contextlib.asynccontextmanager
async def web_process(settings, ledger, *, idle=1800):
    child = await start_python("web process", __file__, str(ledger.path), str(idle), env=settings.as_environment())
    try:
        await child.expect("ready")
        yield Web(child)
    finally:
        await child.kill()


async def _serve(ledger, idle):
    orders, go, sending = asyncio.StreamReader(2**24), asyncio.Event(), set()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, go.set)

    async def stop(place):
        announce("stopped", place=place)
        await go.wait()

    async def send(arguments):
        reply = await sp.send("support", "chat-1", **arguments)
        announce("reply", status=reply.status, value=reply.value)

    async with with_agent(Safepoint(), ledger, idle=idle, stop=stop) as sp:
        announce("ready")
        async for line in orders:
            sending.add(asyncio.create_task(send(json.loads(line))))
        announce("closing")
        for task in sending:
            task.cancel()


if __name__ == "__main__":
    asyncio.run(_serve(Ledger(sys.argv[1]), float(sys.argv[2])))
