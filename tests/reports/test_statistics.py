import random
from datetime import datetime
from itertools import pairwise

import pytest

from safepoint.core.log.records import Kind
from safepoint.core.reports.comparisons import compare
from safepoint.core.reports.intervals import interval_starts, zone_named
from safepoint.core.reports.results import GroupFigures
from safepoint.core.reports.shares import difference_interval, share
from safepoint.core.reports.sums import Sums
from safepoint.core.reports.tally import NAMES_PER_RUN_MAX, OTHER, Tally
from safepoint.core.reports.traits import ReportedRun
from tests.contract.test_store import Filler, key

HOUR = 3_600_000_000


def group(name, resolved, of, handed_off=0):
    sums = Sums()
    for number in range(of):
        tally = Tally(counts={"handoffs": 1, "person": 1} if number < handed_off else {})
        outcome = "resolved" if number < resolved else "idle"
        sums.add(ReportedRun(0, "", name, outcome, False, False, False, False, tally), is_a_week_old=False)
    return GroupFigures(group=name, **dict(sums.figures()))


@pytest.mark.parametrize("rate", [0.03, 0.5])
def test_the_intervals_hold_the_truth_about_as_often_as_they_say(rate):
    chance, shares, differences = random.Random(0), 0, 0
    for _ in range(2000):
        one, other = (share(sum(chance.random() < each for _ in range(60)), 60) for each in (rate + 0.1, rate))
        low, high = difference_interval(one, other, 0.05)
        shares, differences = shares + (one.low <= rate + 0.1 <= one.high), differences + (low <= 0.1 <= high)
    assert 1860 <= shares <= 1960 and 1860 <= differences <= 1960


def test_equal_groups_are_seldom_said_to_differ_in_anything():
    chance = random.Random(0)

    def drawn(name):
        return group(
            name, sum(chance.random() < 0.6 for _ in range(40)), 40, sum(chance.random() < 0.3 for _ in range(40))
        )

    alarms = sum(any(each.verdict != "unclear" for each in compare([*map(drawn, "abc")])) for _ in range(100))
    assert alarms <= 5


def test_the_same_difference_is_clear_only_with_enough_runs():
    def resolved(*groups):
        return next(each for each in compare(groups) if each.figure == "outcome=resolved")

    assert resolved(group("v1", 6, 10), group("v2", 8, 10)).verdict == "unclear"
    assert resolved(group("v1", 160, 200), group("v2", 120, 200)).verdict == "lower"
    clear = resolved(group("v1", 120, 200), group("v2", 160, 200), group(None, 0, 900))
    assert clear.sentence.startswith("Outcome resolved: 80% with v2, 60% with v1. Clearly higher with v2, by ")
    assert compare([group("v1", 1, 2), group(None, 1, 2)]) == []


@pytest.mark.parametrize(
    ("every", "zone", "hours"),
    [("day", "Europe/Paris", [10, 25, 13]), ("week", "UTC", [36, 12]), ("hour", "Europe/Paris", [1] * 48)],
)
def test_intervals_follow_the_zone_when_its_clocks_go_back(every, zone, hours):
    since = int(datetime.fromisoformat("2026-10-24T12:00Z").timestamp()) * 1_000_000
    edges = [*interval_starts(since, since + 48 * HOUR, every, zone_named(zone)), since + 48 * HOUR]
    assert [(end - start) / HOUR for start, end in pairwise(edges)] == hours


def test_a_tally_stays_small_when_every_effect_has_its_own_name():
    fill = Filler(None)
    for number in range(500):
        fill.add("a", Kind.RESULT, subject=fill.add("a", Kind.INTENT, name=f"pay{number}x").id, outcome="rejected")
    tools = fill.changes.tallies[key("a")].tools
    assert (len(tools), tools[OTHER]["failed"]) == (NAMES_PER_RUN_MAX + 1, 500 - NAMES_PER_RUN_MAX)
