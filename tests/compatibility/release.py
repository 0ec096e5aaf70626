"""Runs one release's real processes on a namespace."""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

from tests.support.pipeline import Output, spawned
from tests.support.waiting import until

AGENTS = Path(__file__).with_name("agents.py")
_SECONDS = 120


class Release:
    def __init__(self, tree, variables, folder):
        self._variables = variables | {"PYTHONPATH": str(tree / "services")}
        self._folder = folder
        self._children = contextlib.AsyncExitStack()
        self._services = {}
        self._tree = tree
        folder.mkdir()

    async def _spawn(self, *arguments, **options):
        child = spawned(sys.executable, *arguments, env=self._variables, cwd=self._folder, **options)
        return await self._children.enter_async_context(child)

    async def command(self, *arguments):
        child = await self._spawn("-m", "safepoint", *arguments, stdout=PIPE, stderr=PIPE)
        out, err = await asyncio.wait_for(child.communicate(), _SECONDS)
        return Output(child.returncode, out.decode(), err.decode())

    async def start(self, service, *options):
        arguments = ("worker", f"{AGENTS}:sp") if service == "worker" else ("serve", service)
        with (self._folder / f"{service}.log").open("w") as log:
            self._services[service] = await self._spawn("-m", "safepoint", *arguments, *options, stdout=log, stderr=log)

    def log(self, service):
        return (self._folder / f"{service}.log").read_text()

    async def logged(self, service, words):
        """Wait for a line of the service's log that has these words, and return it."""

        def line():
            assert self._services[service].returncode is None, self.log(service)
            return next((each for each in self.log(service).splitlines() if words in each), None)

        return await until(line, _SECONDS)

    async def stop(self, *services):
        for service in services:
            self._services[service].terminate()
        for service in services:
            assert await asyncio.wait_for(self._services[service].wait(), _SECONDS) == 0, self.log(service)

    async def agent(self):
        agent = Agent(await self._spawn(AGENTS, stdin=PIPE, stdout=PIPE))
        assert Path(await agent("location")).is_relative_to(self._tree)
        return agent

    async def close(self):
        await self._children.aclose()


class Agent:
    """A process of agents.py. Call it with the name of one of that file's functions, and its arguments."""

    def __init__(self, process):
        self.process = process

    def send(self, *call):
        self.process.stdin.write(json.dumps(call).encode() + b"\n")

    async def __call__(self, *call):
        self.send(*call)
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), _SECONDS))
