"""One schedule of the workloads that open a run themselves, or have a worker host it."""

import asyncio
import contextlib
from functools import partial

from safepoint import RunFinished, Safepoint
from safepoint.apps.worker.worker import Worker
from safepoint.core.names import RunRef
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.tracer.handler import Tracer
from safepoint.sdk.client import setup_of
from safepoint.testing.spans import Collector
from tests.simulation.agents import HOSTED, SHARED, Agents
from tests.simulation.cluster import POLICY, Cluster
from tests.simulation.gateways import Gateways
from tests.simulation.graphs import THREAD, Graphs
from tests.simulation.http_client import HttpClient
from tests.simulation.network import LEASE_SECONDS
from tests.simulation.payments import HOSTED_PAYMENTS, PAYMENTS, Payments

STORM_SECONDS = 1


class RunSimulation(Cluster):
    def __init__(self, seed):
        super().__init__(seed)
        self.agents, draw = Agents(self.schedule, self.ledger), self.random
        self.servers.kafka.on_append.append(self.ledger.on_append)
        self.is_hosted = self.schedule.host == "sdk" and not self.schedule.duel and draw.random() < 0.5
        run_ids = (PAYMENTS, HOSTED_PAYMENTS) if self.schedule.pays else (SHARED, HOSTED)
        self.run_id = THREAD if self.schedule.host == "saver" else run_ids[self.is_hosted]
        self.truth = self.ledger.runs[self.run_id]
        self.payments = Payments(self.schedule, self.ledger, self.run_id)
        self.gateways = Gateways(self.schedule, self.ledger)
        self.graphs = Graphs(self.schedule, self.ledger, self.agents, self.payments)
        self.collector = Collector()

    async def play(self):
        self.populate()
        await self.storm(STORM_SECONDS)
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
                self.start(f"worker{number}", self.worker(f"worker{number}"))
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

    def worker(self, name):
        return self.client(lambda sp: Worker(sp).run(self.some_time_later(self.processes[name])))

    def gateway(self, name):
        return self.client(lambda sp: self.gateways.serve(sp, self.processes[name]))

    def client(self, work):
        async def program(backend):
            sp = Safepoint(policy=POLICY)
            setup_of(sp).backend_for = lambda _: backend
            sp.agent(HOSTED, attempts=1000)(self.agents.hosted)
            sp.agent(HOSTED_PAYMENTS, attempts=1000)(self.payments.hosted)
            async with sp:
                await work(sp)

        return program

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
