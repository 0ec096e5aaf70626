"""Feeds runs to the writers and the workers at a steady rate, and moves a call when its writer is lost."""

import asyncio
import contextlib
import itertools
import random
import time

from safepoint import Unavailable
from tests.chaos.customer import Customer
from tests.chaos.desk import Desk
from tests.chaos.evidence import POSTGRES_ERRORS, connect
from tests.support.pipeline import client

# Of every hundred runs. A run's id starts with its kind.
SHARES = {"call": 71, "refund": 10, "http": 10, "graph": 5, "chat": 4}

_CONTESTED_SHARE = 0.05  # Given to two writers at once.
_BACKLOG_SECONDS = 7  # No run begins while this many seconds' worth are unfinished.
_TICK_SECONDS = 0.05
_RING_SECONDS = 0.25


class Load:
    def __init__(self, rig, seed, runs_per_second, shares, *, extra_contacts=False):
        self._extra_contacts = extra_contacts
        self.begun = []
        self._rig, self._seed, self._rate = rig, seed, runs_per_second
        self._chance = random.Random(f"{seed} load")
        self._kinds = self._deal([kind for kind, share in shares.items() for _ in range(share)])
        self._calls = {}  # For each unfinished plain run, the writers that have it.
        self._followed = set()  # The unfinished hosted runs and conversations.
        self._watched = set()  # The runs whose end is awaited in Postgres.
        self._tasks = []

    @property
    def unfinished(self):
        return len(self._calls) + len(self._followed)

    async def has_begun(self, runs):
        while len(self.begun) < runs:
            await asyncio.sleep(_TICK_SECONDS)

    def new_run(self, kind):
        """Return the id of one more run, which the caller serves."""
        self.begun.append(f"{kind}-{self._seed}-{len(self.begun)}")
        return self.begun[-1]

    def new_call(self, kind):
        """Give the writers one more run, and return its id."""
        self._calls[run_id := self.new_run(kind)] = []
        return run_id

    async def run(self, runs, faults_are_done):
        """Begin at least `runs`, and more for as long as faults are still to come. Returns early if nothing ends."""
        async with client(self._rig.settings) as sp:
            desk = Desk(sp, self._rig.bank, self._rig.tell)
            self._tasks = [asyncio.create_task(each) for each in (desk.review_for_ever(), self._watch())]
            if self._extra_contacts:
                self._tasks.append(asyncio.create_task(self._ring(sp)))
            try:
                await self._feed(sp, desk, runs, faults_are_done)
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

    async def _feed(self, sp, desk, runs, faults_are_done):
        start = progress_at = time.monotonic()
        ended = 0
        while (now := time.monotonic()) - progress_at < self._rig.patience_seconds:
            wants_more = len(self.begun) < runs or not faults_are_done()
            if not (wants_more or self.unfinished):
                return
            due = int((now - start) * self._rate) - len(self.begun)
            for _ in range(min(due, round(_BACKLOG_SECONDS * self._rate) - self.unfinished) if wants_more else 0):
                self._begin(sp, desk)
            self._route_calls()
            if len(self.begun) - self.unfinished > ended:
                ended, progress_at = len(self.begun) - self.unfinished, now
            await asyncio.sleep(_TICK_SECONDS)

    async def _ring(self, sp):
        """Send contacts that no run follows, so that each hydrator always has work."""
        for number in itertools.count():
            with contextlib.suppress(Unavailable):
                await sp.contacts.send(f"ring-{number}", customer=f"caller-{number}")
            await asyncio.sleep(_RING_SECONDS)

    def _deal(self, deck):
        """So even a short round has every kind."""
        while True:
            yield from self._chance.sample(deck, len(deck))

    def _begin(self, sp, desk):
        kind, is_contested = next(self._kinds), self._chance.random() < _CONTESTED_SHARE
        run_id = self.new_run(kind)
        if kind in ("refund", "chat"):
            self._followed.add(run_id)
            self._tasks.append(asyncio.create_task(self._follow(sp, desk, kind, run_id)))
            return
        self._calls[run_id] = self._rig.fleet.usable("writer") if is_contested else []
        for writer in self._calls[run_id]:
            writer.order(run=run_id)

    async def _follow(self, sp, desk, kind, run_id):
        if kind == "chat":
            await Customer(self._rig, sp, run_id).talk(self._have_ended)
        else:
            await desk.open_case(run_id)
            await self._have_ended({run_id})
        self._followed.remove(run_id)

    async def _have_ended(self, runs):
        self._watched |= runs
        while self._watched & runs:
            await asyncio.sleep(_TICK_SECONDS)

    def _route_calls(self):
        finished, writers = self._rig.told.catch_up().finished, self._rig.fleet.usable("writer")
        for run_id, serving in list(self._calls.items()):
            if run_id in finished:
                del self._calls[run_id]
            elif writers and not any(each.usable for each in serving):
                serving.append(random.Random(run_id).choice(writers))
                serving[-1].order(run=run_id)

    async def _watch(self):
        """A worker that is killed just after a run's end tells nobody, so Postgres is asked."""
        query = "SELECT id FROM runs WHERE id = ANY($1) AND ended_at IS NOT NULL"
        while True:
            with contextlib.suppress(*POSTGRES_ERRORS):
                async with connect(self._rig) as postgres:
                    while True:
                        ended = await postgres.fetch(query, list(self._watched))
                        self._watched -= {row["id"] for row in ended}
                        await asyncio.sleep(0.5)
            await asyncio.sleep(0.5)
