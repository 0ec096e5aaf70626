"""Keeps the round's processes running, as an orchestrator would."""

import asyncio
import json
import signal
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from safepoint.tools.demo.processes import Child
from tests.chaos.child import start_child

CONSUMERS = ("persister", "gate", "hydrator", "tracer", "notifier")

_COMMANDS = {
    "writer": ("writer",),
    "worker": ("worker", "tests.chaos.hosted:sp"),
    **{name: ("serve", name) for name in ("gateway", *CONSUMERS)},
}
_SILENCE_SECONDS_MAX = 24 * 3600
_RESTART_SECONDS = 1


@dataclass(eq=False)
class Member:
    role: str
    child: Child
    ready: bool = False
    frozen: bool = False
    doomed: bool = False
    metrics_port: int | None = None

    @property
    def pid(self):
        return self.child.pid

    @property
    def usable(self):
        return self.ready and not (self.frozen or self.doomed) and self.child.process.returncode is None

    def order(self, **order):
        self.child.process.stdin.write(json.dumps(order).encode() + b"\n")

    def end(self, how=signal.SIGKILL):
        self.doomed = True
        self.child.send_signal(how)

    def freeze(self):
        self.frozen = True
        self.child.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.child.send_signal(signal.SIGCONT)
        self.frozen = False

    def local_ports(self):
        try:
            return {each.laddr.port for each in psutil.Process(self.pid).net_connections("tcp4")}
        except psutil.Error:
            return set()


class Fleet:
    def __init__(self, roles, gateway_ports, environment, log_file):
        self.members = set()
        self.crashes = []  # Of processes that had been ready, and that no fault ended.
        self.logged_errors = Counter()
        self._roles, self._environment, self._log_file = roles, environment, log_file
        self._gateway_ports = iter(gateway_ports)
        self._keepers = []

    async def __aenter__(self):
        self._keepers = [asyncio.create_task(self._keep(role)) for role in self._roles]
        return self

    async def __aexit__(self, *exc_info):
        for tracker in self._keepers:
            tracker.cancel()
        await asyncio.wait(self._keepers)

    def usable(self, *roles):
        chosen = (each for each in self.members if each.usable and (not roles or each.role in roles))
        return sorted(chosen, key=lambda each: each.pid)

    def is_ready(self):
        return len(self.usable()) == len(self._roles)

    async def _keep(self, role):
        port = [f"--port={next(self._gateway_ports)}"] if role == "gateway" else []
        while True:
            child = await start_child(role, [*_COMMANDS[role], *port], self._environment)
            member = Member(role, child)
            self.members.add(member)
            try:
                while event := await child.next_event(_SILENCE_SECONDS_MAX):
                    self._note(member, event)
            finally:
                self.members.discard(member)
                await child.kill()
            if not member.doomed:
                failure = str(child.failure(f"ended with status {child.process.returncode}"))
                self._note(member, {"event": failure})
                # One that starts during an outage may say so and exit.
                if member.ready:
                    self.crashes.append(failure)
            await asyncio.sleep(_RESTART_SECONDS)

    def _note(self, member, event):
        member.ready = member.ready or event["event"] in ("ready", "listening")
        if event["event"] == "monitoring":
            member.metrics_port = event["port"]
        if event.get("level") in ("error", "critical"):
            self.logged_errors[f"{member.role}: {event['event'].splitlines()[0]}"] += 1
        print(
            json.dumps({"at": time.monotonic(), "role": member.role, "pid": member.pid, **event}), file=self._log_file
        )
