"""A process that serves calls: as a graph if the id starts with "graph", over HTTP for "http", or with `sp.run`.

Each line of its standard input is an order:

{"run": ID}                 take this run to its end
{"run": ID, "pause": POINT} the same, but stop at that point
{"go": ID}                  go on from there
{"chat": ID, ...}           send to this conversation, or interrupt it

It has the conversations' handlers, so it also takes up their unattended work.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import random
import sys
from collections import defaultdict

import uvloop

from safepoint import RunFinished, Safepoint, Unavailable
from safepoint.pipeline.runtime.logs import configure_logging
from safepoint.settings import load_settings
from safepoint.tools.demo.bank import Bank
from safepoint.tools.demo.processes import announce
from tests.chaos.cases import BANK_VARIABLE, Case
from tests.chaos.chat_agent import add_conversations, deliver
from tests.chaos.graph import Graph
from tests.chaos.over_http import GATEWAYS_VARIABLE, TOKEN_VARIABLE, Gateways
from tests.chaos.told import FILE_VARIABLE, Teller

_WAIT_SECONDS = 30
_RETRY_SECONDS = 0.5
_HTTP_TIMEOUT_SECONDS = 2


class Writer:
    def __init__(self, sp, gateways, bank, tell):
        self._sp, self._gateways, self._bank, self._tell = sp, gateways, bank, tell
        self._graph = Graph(sp, bank, tell)
        self._go = defaultdict(asyncio.Event)
        self._serving = {}
        self._delivering = set()
        add_conversations(sp, bank, tell, self._pause)

    def obey(self, order):
        if "go" in order:
            self._go[order["go"]].set()
        elif "chat" in order:
            self._delivering.add(task := asyncio.create_task(deliver(self._sp, self._tell, **order)))
            task.add_done_callback(self._delivering.discard)
        elif (run_id := order["run"]) not in self._serving:
            self._serving[run_id] = asyncio.create_task(self._serve(run_id, order.get("pause")))
            self._serving[run_id].add_done_callback(lambda _: self._serving.pop(run_id))

    async def _pause(self, run_id):
        self._tell(run_id, "paused")
        await self._go[run_id].wait()
        del self._go[run_id]

    async def _serve(self, run_id, pause_at):
        async def pause(point):
            if point == pause_at:
                await self._pause(run_id)

        chance = random.Random(run_id)
        customer, is_announced = f"customer-{chance.randrange(2000)}", chance.random() < 0.2
        if is_announced:
            with contextlib.suppress(Unavailable):
                await self._sp.contacts.send(run_id, customer=customer)
        ways = [functools.partial(self._sp.run, wait=_WAIT_SECONDS)]
        if run_id.startswith("http"):  # Some pass between the gateway and the SDK at each opening.
            ways = [self._gateways.run, *(ways if chance.random() < 0.2 else ())]

        async def take_turn(open_run):
            if run_id.startswith("graph"):
                return await self._graph.take_turn(run_id, customer)
            try:
                async with open_run(run_id, customer=customer) as run:
                    with Case(run, self._bank, self._tell).opening() as case:
                        if is_announced:
                            await run.context()
                        return await case.replace_card(pause)
            except RunFinished as finished:
                self._tell(run_id, "finished", result=finished.result)
                return True

        for open_run in itertools.cycle(ways):
            self._tell(run_id, "opening")
            try:
                if await take_turn(open_run):
                    return
            except Exception as error:  # The checker knows which of them a fault may cause.
                self._tell.error(run_id, error)
                await asyncio.sleep(_RETRY_SECONDS)


async def serve():
    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    async with Safepoint() as sp, Bank(os.environ[BANK_VARIABLE]) as bank:
        tell, lease = Teller(os.environ[FILE_VARIABLE]), load_settings().lease_seconds
        urls, token = os.environ[GATEWAYS_VARIABLE].split(), os.environ[TOKEN_VARIABLE]
        gateways = Gateways(urls, token, tell, lease_seconds=lease, timeout_seconds=min(lease, _HTTP_TIMEOUT_SECONDS))
        writer = Writer(sp, gateways, bank, tell)
        announce("ready")
        async for line in orders:
            writer.obey(json.loads(line))


def main():
    configure_logging("writer")
    uvloop.run(serve())
