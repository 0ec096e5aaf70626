"""The schedules again, with snapshots that come often and leave out all that they can."""

import pytest

from safepoint.core.log import offloading
from safepoint.core.log.recalled import Recalled
from safepoint.core.log.view import View
from safepoint.sdk.chain.recall import Recall
from tests.simulation.simulation import simulate

# A process that is killed as it starts leaves its coroutines unstarted.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.mark.parametrize("seeds", [range(48), pytest.param(range(48, 600), marks=pytest.mark.slow)])
def test_the_promises_hold_when_every_finished_entry_is_offloaded(monkeypatch, seeds):
    for threshold in ("ENTRY_BYTES_MAX", "NAMES_MAX", "_UNSEEN_BYTES_MIN"):
        monkeypatch.setattr(offloading, threshold, 0)
    monkeypatch.setattr(View, "needs_snapshot", lambda view, size, _: view.patches >= size % 3)
    monkeypatch.setattr(Recalled, "add_leaving", lambda *_: None)
    fold, reads = Recall._fold, []
    monkeypatch.setattr(Recall, "_fold", lambda *args, **kwargs: reads.append(1) or fold(*args, **kwargs))
    assert {each.seed: each.ledger.violations[0] for each in simulate(seeds) if each.ledger.violations} == {}
    assert reads
