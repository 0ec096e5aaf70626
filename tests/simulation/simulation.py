"""One schedule: a storm of faults, then calm, in which everything must come to its end."""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial
from unittest import mock

from structlog.testing import capture_logs

from safepoint import Policy, RunFinished, Safepoint
from safepoint.adapters.memory.servers import MemoryServers
from safepoint.apps.worker.worker import Worker
from safepoint.core.names import RunRef
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.tracer.handler import Tracer
from safepoint.sdk.client import setup_of
from safepoint.settings import Settings
from safepoint.testing.process import tasks_belong_to_processes
from safepoint.testing.pump import Pump
from safepoint.testing.spans import Collector
from tests.simulation.agents import HOSTED, SHARED, Agents
from tests.simulation.gateways import Gateways
from tests.simulation.graphs import THREAD, Graphs
from tests.simulation.http_client import HttpClient
from tests.simulation.ledger import Ledger
from tests.simulation.network import LEASE_SECONDS, TIMEOUT_SECONDS, FaultyProcess
from tests.simulation.payments import HOSTED_PAYMENTS, PAYMENTS, Payments
from tests.simulation.schedule import Schedule
from tests.simulation.virtual_time import VirtualLoop

STORM_SECONDS = 1
CALM_SECONDS_MAX = 200  # Outlasts a worker's longest back-off.
SETTINGS = Settings.model_construct(lease_seconds=LEASE_SECONDS, timeout_seconds=TIMEOUT_SECONDS)
POLICY = Policy()


@dataclass
class Result:
    seed: int
    schedule: Schedule
    ledger: Ledger

    def story(self):
        return "\n".join(f"{at:9.4f}  {' '.join(map(str, words))}" for at, words in self.schedule.trace)


def simulate(seeds):
    """Yields each seed's result."""
    # Reading the environment for every client would take longer than the schedule itself.
    with mock.patch("safepoint.sdk.client.load_settings", lambda **_: SETTINGS), capture_logs() as log:
        for seed in seeds:
            log.clear()
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                result = runner.run(_one(seed))
            for line in log:
                result.ledger.require(_is_expected(line), "no surprise", line)
            yield result


def _is_expected(line):
    """A worker catches what it and its agent raise, so a bug there shows only in its log."""
    if line["event"] == "the agent raised":
        return "may or may not have happened" in line["error"]
    return line["log_level"] != "error"


async def _one(seed):
    simulation = Simulation(seed)
    with tasks_belong_to_processes(), mock.patch("safepoint.apps.worker.worker.random", simulation.schedule.random):
        await simulation.run()
    return Result(seed, simulation.schedule, simulation.ledger)


class Simulation:
    def __init__(self, seed):
        self.loop = asyncio.get_running_loop()
        self.schedule = Schedule(seed, self.inject)
        self.ledger = Ledger(self.schedule.note)
        self.agents = Agents(self.schedule, self.ledger)
        self.random = draw = self.schedule.random
        self.servers = MemoryServers(self.now, partitions=1, page_messages=draw.choice((2, 5, 500)))
        self.servers.kafka.on_append.append(self.ledger.on_append)
        self.is_hosted = self.schedule.host == "sdk" and not self.schedule.duel and draw.random() < 0.5
        run_ids = (PAYMENTS, HOSTED_PAYMENTS) if self.schedule.pays else (SHARED, HOSTED)
        self.run_id = THREAD if self.schedule.host == "saver" else run_ids[self.is_hosted]
        self.truth = self.ledger.runs[self.run_id]
        self.payments = Payments(self.schedule, self.ledger, self.run_id)
        self.gateways = Gateways(self.schedule, self.ledger)
        self.graphs = Graphs(self.schedule, self.ledger, self.agents, self.payments)
        self.processes = {}
        self.programs = {}
        self.over = False
        self.collector = Collector()
        self.old_tables, self.old_watches = self.servers.postgres.tables.snapshot(), {}
        self.loop.set_exception_handler(lambda _, context: self.ledger.require(False, "no surprise", context))

    def now(self):
        return 1_800_000_000_000_000 + round(self.loop.time() * 1_000_000)

    async def run(self):
        self.populate()
        await asyncio.sleep(STORM_SECONDS)
        self.schedule.stormy = False
        self.schedule.note("CALM")
        await self.eventually("writers leave", lambda: not any(name.startswith("writer") for name in self.programs))
        if self.run_id not in (SHARED, THREAD):
            await self.eventually("the run ends", lambda: self.truth.ended)
            self.ledger.require(self.truth.ended != "failed", "the call goes on", "the run failed")
        else:
            self.start("last", self.client(self.last_opening if self.run_id == SHARED else self.graphs.last_caller))
            await self.eventually("the run can be opened", lambda: "last" not in self.programs)
        await self.eventually("it catches up", lambda: self.stored() == self.truth.accepted, "Postgres holds the log")
        if self.random.random() < 0.1:
            self.start("tracer", self.consumer(lambda backend: Tracer(backend, self.collector)))
            await self.eventually("each record has a span", lambda: set(self.truth.chain) <= set(self.collector.spans))
        self.over = True
        for process in self.processes.values():
            process.kill()
            await process.unwound()

    def populate(self):
        agents, run_id, draw = self.agents, self.run_id, self.random
        self.start("gate", self.consumer(lambda backend: Gate(backend, POLICY.gate)))
        for number in range(draw.choice((1, 1, 2))):
            lag_seconds = draw.choice((0, 0.5, 1, 1)) if not self.is_hosted else 0
            self.loop.call_later(lag_seconds, self.start, f"persister{number}", self.consumer(Persister))
        if self.is_hosted:
            self.start("starter", self.client(partial(agents.starter, run_id=run_id)))
        for number in range(draw.choice((2, 2, 3))):
            if self.schedule.host == "gateway":
                self.start(f"gateway{number}", self.gateway(f"gateway{number}"))
            if self.is_hosted:
                self.start(f"worker{number}", self.client(lambda sp: Worker(sp).run(self.some_time_later())))
            else:
                self.start(f"writer{number}", self.writer(f"writer{number}"))
        if self.schedule.duel:
            return
        if self.schedule.pays:
            self.start("operator", self.client(self.payments.operator))
        else:
            self.start("signaller", self.client(partial(agents.signaller, run_id=run_id)))
            self.start("operator", self.client(partial(agents.operator, run_id=run_id)))
        for decision in draw.sample(("approve", "override"), draw.choice((0, 0, 1, 2))):
            self.start(decision, self.client(partial(agents.reviewer, run_id=run_id, decision=decision)))
        if draw.random() < 0.25:
            self.start("canceller", self.client(partial(agents.canceller, run_id=run_id)))

    def writer(self, name):
        """Return a writer's program. Beside the gateway's first caller, half of the writers use the SDK."""
        if self.schedule.host == "saver":
            return self.client(partial(self.graphs.caller, name=name))
        work = partial(self.payments.writer if self.schedule.pays else self.agents.writer, name=name)
        if self.schedule.host == "gateway" and (name == "writer0" or self.random.random() < 0.5):
            return lambda _: work(HttpClient(self.gateways, self.processes[name], self.schedule))
        return self.client(work)

    def gateway(self, name):
        return self.client(lambda sp: self.gateways.serve(sp, self.processes[name]))

    def some_time_later(self):
        """A deploy: some workers are asked to stop, and are started again."""
        stopping = asyncio.Event()
        if self.schedule.stormy and self.random.random() < 0.3:
            self.loop.call_later(self.random.random() * 0.5, stopping.set)
        return stopping

    def client(self, work):
        async def program(backend):
            sp = Safepoint(policy=POLICY)
            setup_of(sp).backend_for = lambda _: backend
            sp.agent(HOSTED, attempts=1000)(self.agents.hosted)
            sp.agent(HOSTED_PAYMENTS, attempts=1000)(self.payments.hosted)
            async with sp:
                await work(sp)

        return program

    def consumer(self, handler):
        # Its offsets die with it, so each crash delivers everything again.
        return lambda backend: Pump(self.servers.kafka, handler(backend), {}).run()

    def start(self, name, program):
        self.programs[name] = program
        self.launch(name)

    def launch(self, name):
        if not self.over:
            process = self.processes[name] = FaultyProcess(name, self.schedule)
            task = process.spawn(self.programs[name](self.servers.backend(process, LEASE_SECONDS, TIMEOUT_SECONDS)))
            task.add_done_callback(partial(self.exited, process))

    def exited(self, process, task):
        if process.dead or task.cancelled() or task.exception() is None:
            if process.dead or process.name.startswith("worker"):
                self.loop.call_later(self.random.random() * 0.1, self.launch, process.name)
            else:
                self.ledger.require(not task.cancelled(), "no surprise", process.name, "was cancelled")
                self.programs.pop(process.name, None)
        else:
            self.ledger.require(False, "no surprise", process.name, repr(task.exception()))
            self.programs.pop(process.name, None)

    def inject(self, event, process):
        servers, later = self.servers, partial(self.loop.call_later, self.schedule.stall())
        match event.split(" ", 1):
            case ["crash"]:
                process.kill()
            case ["crash", "in mid-append"]:
                process.during_next_append = process.kill
            case ["redis", "wiped in mid-append"]:
                process.during_next_append = partial(self.fail_redis_over, process)
            case ["freeze"]:
                process.freeze()
                later(process.thaw)
            case [server, "down"]:
                getattr(servers, server).up = False
                for each in self.processes.values():
                    each.cut()
                later(setattr, getattr(servers, server), "up", True)
            case [server, "cut off"]:
                process.cut_off.add(getattr(servers, server))
                process.cut()
                later(process.cut_off.discard, getattr(servers, server))
            case ["redis", "wiped"]:
                servers.redis.wipe()
            case ["redis", "rolled back"]:
                # Another incarnation's leases and hot copies are void, so only the watches come back.
                watches, self.old_watches = self.old_watches, dict(servers.redis.watches.items)
                servers.redis.wipe()
                servers.redis.watches.items.update(watches)
            case ["postgres", "restored"]:
                servers.postgres.tables, self.old_tables = self.old_tables, servers.postgres.tables.snapshot()

    def fail_redis_over(self, process):
        """Replace Redis with an empty one, which the process may not find for a while."""
        self.servers.redis.wipe()
        if self.random.random() < 0.5:
            process.cut_off.add(self.servers.redis)
            process.cut()
            self.loop.call_later(TIMEOUT_SECONDS, process.cut_off.discard, self.servers.redis)

    async def eventually(self, what, condition, promise="the call goes on"):
        deadline, pause = self.loop.time() + CALM_SECONDS_MAX, 0.02
        while not condition() and self.loop.time() < deadline and not self.ledger.violations:
            await asyncio.sleep(pause := min(1.3 * pause, 5))
        self.ledger.require(condition() or self.ledger.violations, promise, what)

    async def last_opening(self, sp):
        """Finds all that was acknowledged, every signal, and a verdict for a claim."""
        await asyncio.sleep(3 * LEASE_SECONDS)  # Every outage has ended.
        opened = self.ledger.opening(SHARED)
        with contextlib.suppress(RunFinished):
            async with sp.run(SHARED, wait=10) as run:
                opened("last", run.state.get("marks", ()))
                sent = list(self.truth.signals)
                while await self.agents.take_signal(run, "last"):
                    pass
                taken = run.state.get("signals", [])
                self.ledger.require(taken[: len(sent)] == sent, "signals once, in order", taken, sent)
                verdict = await self.agents.claim(run, "last", 0, wait=10)
                self.ledger.require(verdict.status == "committed", "the call goes on", "a claim is", verdict.status)
                await self.agents.checkpoint(run, "last")

    def stored(self):
        entries = self.servers.postgres.tables.entries.get(RunRef("default", self.run_id).key, ())
        return [entry.record.id for entry in entries]
