"""The lease's table, checked for every phase and every report."""

import itertools

import pytest

from safepoint.core.engine.lease import UNREACHABLE, Next, Ownership, Phase
from safepoint.core.ports import LeaseState

REPORTS = [*LeaseState, UNREACHABLE]


def action(phase, report, watched=False):
    return Ownership(phase, watched).observe(report)[1]


def test_only_an_unbroken_and_unwatched_lease_confirms_a_record():
    cases = itertools.product(Phase, REPORTS, [False, True])
    assert [each for each in cases if action(*each) is Next.CONFIRM] == [(Phase.OWNED, LeaseState.OWNED, False)]


def test_a_watch_outlasts_the_lease_that_reported_it():
    watched, _ = Ownership().observe(LeaseState.WATCHED)
    renewed = watched.enter(Phase.REACQUIRING).enter(Phase.REACQUIRED).after_read_back()
    assert renewed.observe(LeaseState.OWNED)[1] is Next.READ_BACK
    assert not renewed.may_leave_hot_copy


def test_a_new_lease_counts_only_once_its_fence_has_been_read_back():
    asked = Ownership().enter(Phase.REACQUIRING)
    assert asked.after_read_back() == asked
    assert asked.enter(Phase.REACQUIRED).after_read_back() == Ownership()


def test_a_lease_that_looks_taken_may_be_the_one_that_the_writer_has_asked_for():
    assert [phase for phase in Phase if action(phase, LeaseState.TAKEN) is not Next.STOP] == [Phase.REACQUIRING]


@pytest.mark.parametrize("end", [Phase.LOST, Phase.RELEASED])
def test_a_lease_that_is_lost_or_released_stays_so(end):
    assert {Ownership(end).enter(phase).phase for phase in Phase} == {end}
    assert {action(end, report) for report in REPORTS} == {Next.STOP}
