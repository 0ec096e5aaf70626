import re
from collections import Counter
from contextlib import closing

import pytest

from tests.simulation.cluster import KEEPS_ITS_LEASE
from tests.simulation.conversations import checker
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.schedule import CALL_FAULTS, EVENTS, SCENARIOS, seeds_of
from tests.simulation.simulation import simulate

# A process that is killed as it starts leaves its coroutines unstarted.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

SEEDS = range(360)
# Tried first, to save time. A change to the product shifts every schedule, and then the search goes on.
LIKELY_SEEDS = {1, 3, 12, 18, 33, 51, 52, 59, 62, 108, 182, 209, 305, 1324, 3379}
LIKELY_SEEDS |= {20, 21, 45, 47, 68, 71, 116, 191, 236, 359, 623, 1007}  # Of conversations.
# Many seeds catch these. Any other can take minutes to catch once the schedules have shifted, so its test is slow.
CAUGHT_EARLY = {"no fence", "no lease check after the ack", "a doubt is retried by default"}
PROMISES = {
    "no boundary lost",
    "one history",
    "a step is done once",
    "no effect without its intent",
    "no recorded effect again",
    "no effect after a cancel",
    "no fact without a verdict",
    "signals once, in order",
    "one decision",
    "the call goes on",
    KEEPS_ITS_LEASE,
    "Postgres holds the log",
    "no fact that a newer claim contests",
    "each action at most once",
    "a blocking doubt has a review",
    "a settlement stands until corrected",
    "a used settlement is final",
    "a started effect outlasts its caller",
    "no ending hides a doubt",
    "an ending withdraws its requests",
    "requests once, in order",
    "a thread reads back as it was written",
    checker.ANSWERED_ONCE,
    checker.SAME_REPLY,
    checker.STATE,
    checker.UNSEEN,
    checker.APPROVED,
    checker.EVENTS_ONCE,
    checker.ENDS,
    checker.NOT_EARLY,
    checker.TRANSCRIPT,
    checker.JOURNAL,
    checker.FAILURES,
}


def test_the_promises_hold_under_every_schedule():
    broken, injected, checked = {}, Counter(), Counter()
    for result in simulate(SEEDS):
        injected += result.schedule.injected
        checked += result.ledger.checked
        if result.ledger.violations:
            broken[result.seed] = result.ledger.violations[0]
    assert not broken, "Replay one with `python -m tests.simulation SEED`."
    assert min(injected[fault] for fault in (*CALL_FAULTS, *EVENTS)) >= 50
    assert min(checked[promise] for promise in PROMISES) >= 50


def test_a_seed_replays_exactly():
    # A record's id follows from its random salt.
    first, second = (
        [re.sub("[0-9a-f]{32}", "", result.story()) for result in simulate(range(len(SCENARIOS)))] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.parametrize("name", MUTANTS)
def test_each_mutant_still_fits_the_source(name):
    with mutated(name):  # It asserts that each piece that it replaces is there.
        pass


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in CAUGHT_EARLY else [pytest.mark.slow]) for name in MUTANTS]
)
def test_the_checker_catches(name):
    mutant = MUTANTS[name]

    def objects(result):
        return any(promise in mutant.breaks for promise, *_ in result.ledger.violations)

    seeds = sorted(seeds_of(range(6000), *mutant.scenario), key=lambda seed: seed not in LIKELY_SEEDS)
    with mutated(name), closing(simulate(seeds)) as results:
        caught = next(filter(objects, results), None)
    assert caught, "The mutant survived."
    (intact,) = simulate([caught.seed])
    assert not intact.ledger.violations
