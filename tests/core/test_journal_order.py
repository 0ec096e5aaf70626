"""A writer applies an external record when it reads it, which may be after chain records that follow it in the log.

Each seed plays a run through the SDK, and then folds its accepted records in every order that a writer could meet.
"""

import contextlib
import itertools
import json
import pickle
import random
from collections import Counter

from safepoint import (
    AlreadyDecided,
    EffectInDoubt,
    EffectRejected,
    EffectUnseen,
    Evidence,
    HandoffConflict,
    InvalidArgument,
    NotFound,
    RunFinished,
)
from safepoint.core.log.codec import content_of
from safepoint.core.log.journal import Journal
from safepoint.core.log.view import view_of
from safepoint.core.names import RunRef
from safepoint.testing import World

SEEDS = range(20)
OPENINGS = 4
RUN = "case"
EVIDENCE = [Evidence(source="transcript:1", excerpt="it is gone")]
# As (kind, outcome). The histories must hold each of these.
COVERED = {
    *(("result", outcome) for outcome in ("applied", "rejected")),
    *(("verdict", outcome) for outcome in ("committed", "queued_for_review")),
    *(("decision", outcome) for outcome in ("approved", "overridden", "handed_back", "applied", "not_applied")),
    *(("end", outcome) for outcome in ("completed", "failed")),
    *((kind, None) for kind in ("intent", "claim", "proposal", "handoff", "signal", "retry", "cancel")),
    ("timer", "awaiting_input"),
    ("decision", "correction"),
}


class Player:
    """Makes a seed's calls, as the agent and as the people outside its run. Calls that the run refuses are skipped."""

    def __init__(self, world, seed):
        self._world, self._sp, self._random = world, world.sp, random.Random(seed)
        self._numbers = itertools.count()

    async def play(self):
        inside = [self.effect] * 3 + [self.claim, self.claim, self.propose, self.hand_off, self.wait, self.checkpoint]
        outside = [self.signal, self.signal, self.review, self.review, self.settle, self.settle, self.settle]
        for _ in range(OPENINGS):
            # An opening from a hot copy changes the journal and writes no record, so only snapshots would show it.
            await self._world.crash("redis")
            with contextlib.suppress(InvalidArgument, NotFound):  # Unless the run has failed.
                await self._sp.retry(RUN, actor="ana")
            with contextlib.suppress(RunFinished, EffectInDoubt):
                async with self._sp.run(RUN) as run:
                    for call in self._random.choices(inside + outside, k=10):
                        with contextlib.suppress(*_REFUSALS):
                            await call(run)
                    await self.maybe_end(run)

    def _name(self, kind):
        return f"{kind} {self._random.randrange(3)}"

    async def effect(self, run):
        outcome = self._random.choice((None, EffectRejected("No."), ConnectionError(), ConnectionError()))

        async def pay(payee, *, idempotency_key):
            if self._random.random() < 0.2:  # The lease is gone, so a person may settle the effect while it runs.
                await self._world.crash("redis")
                await self.settle(run, name)
            if outcome:
                raise outcome
            return next(self._numbers)

        name = self._name("effect")
        await run.effect(name, pay, name, in_doubt=self._random.choice(("review", "retry")))

    async def claim(self, run):
        value, confidence = self._random.choice("AB"), self._random.choice((0.5, 0.95))
        await run.claim(self._name("field"), value, confidence=confidence, evidence=EVIDENCE, wait=0)

    async def propose(self, run):
        await run.propose(self._name("proposal"), "owed", action="B", confidence=0.9, evidence=EVIDENCE)

    async def hand_off(self, run):
        await run.handoff(self._name("queue"), self._random.choice(("Angry.", "Angry.", "Lost.")))

    async def wait(self, run):
        await run.wait_for("input", timeout=self._random.choice((None, 0, 60)))

    async def checkpoint(self, run):
        run.state["notes"] = str(next(self._numbers)) * self._random.choice((1, 5000))  # Long ones cause snapshots.
        await run.checkpoint("intent_confirmed")

    async def maybe_end(self, run):
        chance = self._random.random()
        if chance < 0.25:
            await run.fail("It broke.")
        elif chance < 0.35:
            await run.finish("done")
        elif chance < 0.4:
            await self._sp.cancel(RUN)

    async def signal(self, _):
        number = self._random.randrange(8)
        await self._sp.signal(RUN, "input", number, signal_id=str(number))

    async def settle(self, _, name=None):
        outcome = self._random.choice(("applied", "not_applied", "rejected"))
        await self._sp.settle(RUN, name or self._name("effect"), outcome, next(self._numbers), actor="ana")

    async def review(self, _):
        await self._world.settle()
        reviews = self._sp.reviews
        if not (waiting := [each for each in await reviews.list() if each.kind in ("claim", "proposal", "handoff")]):
            return
        review = self._random.choice(sorted(waiting, key=lambda each: (each.kind, each.name)))
        if review.kind == "handoff":
            await reviews.hand_back(review.id, next(self._numbers), reviewer="ana")
            return
        await reviews.assess(review.id, "My own view.", reviewer="ana")
        if self._random.random() < 0.5:
            await reviews.decide(review.id, "approve", reviewer="ana")
        else:
            await reviews.decide(review.id, "override", reviewer="ana", value="C", note="Wrong.")


_REFUSALS = AlreadyDecided, EffectInDoubt, EffectRejected, EffectUnseen, HandoffConflict, NotFound


async def history_of(seed):
    async with World() as world:
        await Player(world, seed).play()
        await world.settle()
        return world._servers.postgres.tables.entries[RunRef("default", RUN).key]


def as_text(journal):
    sets_sorted = json.dumps(journal.model_dump(), sort_keys=True, default=_plain)
    return sets_sorted, tuple(journal.claims)  # The order of claims decides the facts.


def _plain(value):
    return sorted(value) if isinstance(value, set) else repr(value)


def journals_in_every_order(entries):
    """Return the distinct journals after each number of chain records and of external records, by those two numbers.

    Orders that reach the same journal are followed once, so the work is the product of the numbers.
    """
    chain, external = [each for each in entries if not each.answer], [each for each in entries if each.answer]
    reached = {(0, 0): {as_text(Journal()): Journal()}}
    for depth, count in itertools.product(range(len(chain) + 1), range(len(external) + 1)):
        following = [(chain[depth], (depth + 1, count))] if depth < len(chain) else []
        if count < len(external) and external[count].depth <= depth:  # It may come late, but never early.
            following.append((external[count], (depth, count + 1)))
        for journal, (entry, place) in itertools.product(reached.get((depth, count), {}).values(), following):
            after = pickle.loads(pickle.dumps(journal))  # Several times as fast as a deep copy.
            after.apply(entry.record, content_of(entry.record))
            reached.setdefault(place, {})[as_text(after)] = after
    return reached


def kinds_in(entries):
    headers = [each.record.header for each in entries]
    settled = Counter(each.subject for each in headers if each.event == "effect_settled")
    corrections = [("decision", "correction")] * sum(count > 1 for count in settled.values())
    return Counter([(each.kind, each.outcome) for each in headers] + corrections)


async def test_every_legal_order_gives_the_same_journal():
    kinds = Counter()
    for seed in SEEDS:
        entries = await history_of(seed)
        kinds += kinds_in(entries)
        reached, count = journals_in_every_order(entries), 0
        for length, entry in enumerate(entries, 1):
            count = max(count, entry.answer)
            # A reader's order counts too: it starts at a snapshot, which has the journal as its writer had it.
            journals = {*reached[entry.depth, count], as_text(view_of(entries[:length]).journal)}
            assert len(journals) == 1, f"Seed {seed} differs after record {length}, {entry.record.header.event}."
    assert [each for each in COVERED if not kinds[each]] == []
