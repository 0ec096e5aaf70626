"""The servers and processes of one schedule, and the faults that strike them."""

import asyncio
from functools import partial

from safepoint import GatePolicy, Policy
from safepoint.adapters.memory.servers import MemoryServers
from safepoint.testing.pump import Pump
from tests.simulation.ledger import Ledger
from tests.simulation.network import ABSENCE_SECONDS, LEASE_SECONDS, TIMEOUT_SECONDS, FaultyProcess
from tests.simulation.schedule import Schedule

CALM_SECONDS_MAX = 200  # Outlasts a worker's longest back-off.
KEEPS_ITS_LEASE = "a blip or a freeze does not end a lease early"
POLICY = Policy(gate=GatePolicy(verify_excerpts=False))  # The agents' evidence is invented.


class Cluster:
    """A subclass has `play`: a storm of faults, then calm, in which everything must come to its end."""

    def __init__(self, seed):
        self.loop = asyncio.get_running_loop()
        self.schedule = Schedule(seed, self.inject)
        self.ledger = Ledger(self.schedule.note)
        self.random = self.schedule.random
        self.servers = MemoryServers(self.now, partitions=1, page_messages=self.random.choice((2, 5, 500)))
        self.servers.redis.absence_seconds = ABSENCE_SECONDS
        self.servers.redis.acquire = partial(self._acquire, self.servers.redis.acquire)
        self.processes = {}
        self.programs = {}
        self.over = False
        self.old_tables, self.old_watches = self.servers.postgres.tables.snapshot(), {}
        self.loop.set_exception_handler(lambda _, context: self.ledger.require(False, "no surprise", context))

    async def run(self):
        await self.play()
        self.over = True
        for process in self.processes.values():
            process.kill()
            await process.unwound()

    async def storm(self, seconds):
        await asyncio.sleep(seconds)
        self.schedule.stormy = False
        self.schedule.note("CALM")

    def now(self):
        return 1_800_000_000_000_000 + round(self.loop.time() * 1_000_000)

    def some_time_later(self, process):
        """A deploy: some workers are asked to stop, and are started again."""
        stopping = asyncio.Event()

        def stop():
            process.is_stopping = True
            stopping.set()

        if self.schedule.stormy and self.random.random() < 0.3:
            self.loop.call_later(self.random.random() * 0.5, stop)
        return stopping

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
                self.crash(process)
            case ["crash", "in mid-append"]:
                process.during_next_append = partial(self.crash, process)
            case ["redis", "wiped in mid-append"]:
                process.during_next_append = partial(self.fail_redis_over, process)
            case ["connection", "reset"]:
                self.close_connection(process, 0.9 * ABSENCE_SECONDS * self.random.random())
            case ["connection", "lost"]:  # It is taken for dead, and goes on writing.
                process.may_seem_dead = True
                self.close_connection(process, ABSENCE_SECONDS + self.schedule.stall())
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

    def crash(self, process):
        """Mostly the process alone dies, which closes its connection. Otherwise its machine does."""
        if process.closed_at is None and self.random.random() < 0.7:
            process.closed_at = self.now()
        process.kill()

    def close_connection(self, process, seconds):
        def reconnect():
            if not process.dead:
                process.closed_at = None

        if process.closed_at is None:
            process.closed_at = self.now()
            process.cut()
            self.loop.call_later(seconds, reconnect)

    def _acquire(self, acquire, lease, *arguments):
        former = self.servers.redis.owners.get(lease.key)
        grant = acquire(lease, *arguments)
        if grant and grant.is_early:
            self.schedule.note("EARLY TAKEOVER from", former.name)
            self.ledger.require(former.dead or former.may_seem_dead, KEEPS_ITS_LEASE, former.name)
        return grant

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
