"""Everything that a seed decides. Each seed turns on only some kinds of fault, which finds more than all at once."""

import asyncio
import random
from collections import Counter
from typing import Literal, NamedTuple

from tests.simulation.network import LEASE_SECONDS

# Each with its chance for each call, or for each operation of an agent.
CALL_FAULTS = {"stall": 0.04, "lost reply": 0.04, "duplicate": 0.15, "partial append": 0.15, "cancelled call": 0.25}
# These come at the moment that a process calls a server, which is when they do most harm.
EVENTS = (
    "crash",
    "crash in mid-append",
    "freeze",
    "connection reset",
    "connection lost",
    "redis down",
    "redis cut off",
    "redis wiped",
    "redis wiped in mid-append",
    "redis rolled back",
    "postgres down",
    "postgres restored",
    "kafka down",
    "kafka cut off",
)
_WEIGHTS = {"append": 3, "append_all": 3, "tool": 5, "check": 2, "acquire": 0.3}


class Scenario(NamedTuple):
    # In a duel there are only writers, and they keep losing their leases. A mixed run has claims, signals and people
    # too. The agent of "payments" is in payments.py, and "conversations" has a folder.
    workload: Literal["duel", "mixed", "payments", "conversations"]
    host: Literal["sdk", "gateway", "saver"] = "sdk"
    # A "careless" agent has one tool, and keeps losing its results. It finds the rare ways to repeat an action.
    agent: Literal["any", "careless"] = "any"


# By the seed's remainder. The gateway and the saver get fewer seeds, as theirs take longer.
SCENARIOS = (
    *[Scenario("duel")] * 7,
    *[Scenario("mixed")] * 4,
    *[Scenario("payments")] * 4,
    *[Scenario(workload, "gateway") for workload in ("duel", "mixed", "payments")],
    *[Scenario(workload, "saver") for workload in ("mixed", "payments")],
    *[Scenario("conversations")] * 3,
    Scenario("conversations", agent="careless"),
)


def scenario_of(seed):
    return SCENARIOS[seed % len(SCENARIOS)]


def seeds_of(seeds, *words):
    """Return the seeds whose scenario has all of `words`, each of which is a workload, a host or an agent."""
    return [seed for seed in seeds if set(words) <= set(scenario_of(seed))]


class Schedule:
    def __init__(self, seed, on_event):
        self.random = draw = random.Random(seed)
        self.stormy = True
        self.injected = Counter()
        self.trace = []
        self._chances = {fault: chance * draw.choice((0, 0.3, 1, 2)) for fault, chance in CALL_FAULTS.items()}
        self._events = draw.sample(EVENTS, draw.randint(1, 4))
        self._event_chance = draw.choice((0.01, 0.03, 0.08))
        workload, self.host, agent = scenario_of(seed)
        self.is_careless = agent == "careless"
        self.duel, self.pays = workload == "duel", workload == "payments"
        if self.host == "gateway":  # A request makes many calls, and a record in flight is what matters most.
            self._events += ["crash in mid-append", "redis wiped in mid-append"] * 2
            self._event_chance /= 2
        if workload == "conversations":  # Its storm is longer, and its hosts poll.
            self._event_chance /= draw.choice((1, 3, 8))
        if self.pays:
            self._chances["cancelled call"] = draw.choice((0.2, 0.5))
        if self.duel:
            self._chances["stall"] = draw.choice((0.05, 0.15))
            self._events += draw.choices(("freeze", "redis wiped", "redis wiped in mid-append", "redis cut off"), k=4)
            self._events += draw.choices(("crash in mid-append", "connection reset", "connection lost"), k=1)
            self._event_chance = draw.choice((0.04, 0.1))
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()

    def strikes(self, fault):
        struck = self.stormy and self.random.random() < self._chances[fault]
        if struck:
            self.injected[fault] += 1
        return struck

    def impatience(self, seconds_max):
        """Return a time-out that sometimes cancels its block, within `seconds_max`."""
        return asyncio.timeout(self.random.random() * seconds_max if self.strikes("cancelled call") else None)

    def latency(self):
        return self.stall() if self.strikes("stall") else self.random.random() * 0.006

    def stall(self):
        return self.random.random() * self.random.choice((0.2, 1, 3)) * LEASE_SECONDS

    def before_call(self, process, action):
        weight = _WEIGHTS.get(action, 1) if process.name.startswith(("writer", "worker", "gateway")) else 0.3
        if self.stormy and self.random.random() < weight * self._event_chance:
            event = self.random.choice(self._events)
            self.injected[event] += 1
            self.note(process.name, event.upper(), "before", action)
            self._on_event(event, process)

    def note(self, *words):
        self.trace.append((self._loop.time(), words))
