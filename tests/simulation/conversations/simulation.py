"""One schedule of the workload "conversations". Once the storm is over, nobody sends anything again."""

import asyncio
from functools import partial

from safepoint import Safepoint
from safepoint.apps.worker.worker import Worker
from safepoint.core.names import RunRef
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.persister.handler import Persister
from safepoint.sdk.client import setup_of
from safepoint.sdk.run.effect_call import observer
from tests.simulation.cluster import POLICY, Cluster
from tests.simulation.conversations.agent import Agent, is_well_formed
from tests.simulation.conversations.checker import ANSWERED_ONCE, ENDS, SAME_REPLY, TRANSCRIPT, Checker
from tests.simulation.conversations.people import Customer, Supervisor
from tests.simulation.conversations.provider import Provider, note_intent
from tests.simulation.network import LEASE_SECONDS

STORM_SECONDS = 4


class ConversationSimulation(Cluster):
    def __init__(self, seed):
        super().__init__(seed)
        draw, schedule = self.random, self.schedule
        self.options = {
            "idle": draw.choice((0.05, 0.3, 1.5)),
            "overlap": draw.choice(("queue", "queue", "interrupt")),
            "attempts": draw.choice((2, 100, 100)),
        }
        schedule.note(self.options)
        self.checker = checker = Checker(self.ledger, schedule.note, self.options["idle"])
        checker.may_fail = self.options["attempts"] == 2
        checker.may_be_interrupted = self.options["overlap"] == "interrupt"
        provider = Provider(schedule, self.ledger, checker)
        self.agent = Agent(schedule, self.ledger, checker, provider)
        self.customer, self.supervisor = Customer(schedule, checker), Supervisor(schedule, checker, provider)
        self.clients = {}  # The latest of each sender.
        self.servers.kafka.on_append.append(checker.on_append)
        self.servers.redis.release = partial(self.release, self.servers.redis.release)

    def release(self, release, lease, hot_copy):
        if hot_copy:
            self.checker.hot_copy_left(hot_copy)
        release(lease, hot_copy)

    async def play(self):
        observer.set(note_intent)
        self.populate()
        await self.storm(STORM_SECONDS)
        await asyncio.sleep(3 * LEASE_SECONDS + 0.5)  # Every outage has ended, and every late copy has landed.
        checker = self.checker
        await self.eventually("all are answered", lambda: len(checker.answers) == len(checker.order), ANSWERED_ONCE)
        await self.eventually("each run ends", lambda: checker.has_ended, ENDS)
        await self.eventually("it catches up", self.is_stored, "Postgres holds the log")
        if not self.ledger.violations:
            await asyncio.sleep(1)
            checker.check_signals()
            self.start("auditor", self.client("auditor", self.audit))
            await self.eventually("the audit ends", lambda: "auditor" not in self.programs)

    def populate(self):
        draw = self.random
        self.loop.call_later(draw.choice((0, 0, 1, STORM_SECONDS)), self.start, "persister", self.consumer(Persister))
        if self.agent.makes_claims:
            self.start("gate", self.consumer(lambda backend: Gate(backend, POLICY.gate)))
        self.start("supervisor", self.client("supervisor", self.supervisor.work))
        roles = draw.choices(("host", "host", "handler", "sender"), k=draw.choice((1, 2, 2, 3)))
        for number, role in enumerate(roles):
            name = f"writer{number} ({role})"
            self.start(name, self.client(name, partial(self.send, name), handles=role != "sender", host=role == "host"))
        for number in range(draw.choice((0, 0, 1) if "host" in roles else (1, 2))):
            name = f"worker{number}"
            self.start(name, self.client(name, partial(self.host, name), handles=True))

    def client(self, name, work, *, handles=False, host=False):
        async def program(backend):
            sp = Safepoint(policy=POLICY, host=host)
            setup_of(sp).backend_for = lambda _: backend
            if handles:
                self.agent.register(sp, self.processes[name], **self.options)
            async with sp:
                await work(sp)

        return program

    async def send(self, name, sp):
        self.clients[name] = sp
        await self.customer.talk(sp)
        await asyncio.Event().wait()

    async def host(self, name, sp):
        await Worker(sp).run(self.some_time_later(self.processes[name]))

    def is_stored(self):
        tables = self.servers.postgres.tables
        return all(
            [entry.record.id for entry in tables.entries.get(RunRef("default", run_id).key, ())] == run.accepted
            for run_id, run in self.checker.runs.items()
        )

    async def audit(self, sp):
        """Repeat the messages, and read the transcripts, in a process that has seen none of the conversation."""
        checker, require = self.checker, self.ledger.require
        for text in list(checker.answers):
            require((await self.customer.send(sp, text, 1)).status != "pending", SAME_REPLY, text)
        for run_id in [run_id for run_id, run in checker.runs.items() if run.ended]:
            cold = await sp.transcript(run_id)
            said = [text for text, (_, _, answered_in) in checker.answers.items() if answered_in == run_id]
            require([each["content"] for each in cold if each["role"] == "user"] == said, TRANSCRIPT, cold, said)
            require(is_well_formed(cold), TRANSCRIPT, cold)
            for name, warm in self.clients.items():
                require(await warm.transcript(run_id) == cold, TRANSCRIPT, name, "has another")
