"""What the checker makes of a recovery, and which scenarios a round runs. No server is needed."""

import re
from pathlib import Path

import pytest
import typer

from tests.chaos.__main__ import choose
from tests.chaos.faults import FAULTS
from tests.chaos.recovery import Process, Recovery
from tests.chaos.recovery_checker import GROWTH_BYTES_MAX, check_recovery
from tests.chaos.scenarios import KINDS, SCENARIOS

RECORD = "checkpoints:1:7"
SOUND = {
    "huge-claim": {"runs": ["huge"]},
    "slow-uploads": {"statuses": [503, 408, "closed"]},
    "unreadable-record": {
        "record": RECORD,
        "paused": [RECORD],
        "stopped": [RECORD],
        "operator": "op",
        "skipped_by": ["op"],
    },
    "revoke-token": {"statuses": [401, 401]},
}


def objections(kind, told=(), seen=None, **process):
    processes = [Process("gate", 1, **{"worked_after": 0.0} | process)]
    recovery = Recovery(kind, KINDS[kind].only_delays, processes, 10, 30, SOUND.get(kind, {}) | (seen or {}))
    return [objection for objection, _ in check_recovery(recovery, told)]


def error(name, at=20):
    return {"run": "call", "what": "error", "type": name, "message": "", "at": at}


def claim(run, judged_at):
    line = {"run": run, "what": "claim", "id": "1"}
    return [line | {"status": "pending", "at": 12}, line | {"status": "committed", "at": judged_at}]


@pytest.mark.parametrize("kind", KINDS)
def test_after_every_kind_each_process_must_work_within_its_memory(kind):
    assert objections(kind) == []
    assert objections(kind, worked_after=None) == ["not_healed"]
    assert objections(kind, grew_bytes=GROWTH_BYTES_MAX + 1) == ["unbounded_memory"]


@pytest.mark.parametrize("name", ["Unavailable", "LeaseLost", "unavailable", "lease_lost"])
def test_no_call_may_fail_during_a_fault_that_only_delays(name):
    assert objections("kill-broker", [error(name)]) == ["failed_call"]
    assert objections("kill-broker", [error(name, at=9), error(name, at=31), error("no_answer")]) == []
    assert objections("postgres-failover", [error(name)]) == []


def test_only_the_huge_claim_may_wait_for_its_verdict():
    assert objections("huge-claim", claim("call", 25)) == ["stalled_gate"]
    assert objections("huge-claim", claim("call", 13)) == objections("huge-claim", claim("huge", 25)) == []


@pytest.mark.parametrize(
    ("kind", "seen", "objection"),
    [
        ("slow-uploads", {"statuses": [503, None]}, "upload_kept"),
        ("unreadable-record", {"paused": []}, "wrong_pause"),
        ("unreadable-record", {"stopped": [RECORD, "checkpoints:2:9"]}, "wrong_pause"),
        ("unreadable-record", {"stopped": []}, "wrong_pause"),
        ("unreadable-record", {"skipped_by": []}, "wrong_pause"),
        ("revoke-token", {"statuses": [401, 404]}, "revoked_token_works"),
    ],
)
def test_the_checker_objects_to_what_a_fault_saw(kind, seen, objection):
    assert objections(kind, seen=seen) == [objection]


def test_a_round_runs_what_is_chosen_and_by_default_all():
    assert list(choose((), ())) == ["crashes", *SCENARIOS, "timings"]
    assert choose(["inputs", "timings"], ()) == {"inputs": tuple(SCENARIOS["inputs"].kinds), "timings": ()}
    assert choose((), ["quota", "kill-gate"]) == {"crashes": ("kill-gate",), "clusters": ("quota",)}
    for scenarios, kinds in (["none"], ()), ((), ["none"]), (["inputs"], ["quota"]):
        with pytest.raises(typer.BadParameter):
            choose(scenarios, kinds)


def test_no_two_kinds_share_a_name_and_each_scenarios_kinds_are_documented():
    assert len(KINDS | FAULTS) == len(FAULTS) + sum(len(each.kinds) for each in SCENARIOS.values())
    assert set(KINDS) <= set(
        re.findall("`([a-z-]+)`", (Path(__file__).parents[2] / "docs/design/chaos.md").read_text())
    )
