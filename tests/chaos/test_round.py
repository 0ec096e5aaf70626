"""A short round, and the checker's objections to tampered copies of its evidence."""

import asyncio
import copy
import json
import random
from collections import Counter

import pytest

from tests.chaos.checker import check
from tests.chaos.faults import FAULTS, plan
from tests.chaos.recovery import Process, Recovery
from tests.chaos.storm import Options, run_storm

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def storm(chaos_stack, tmp_path_factory):
    options = Options(seed=1, runs=150, rate=8, faults=0, each=1, lease_seconds=1)
    return asyncio.run(run_storm(chaos_stack, tmp_path_factory.mktemp("chaos") / "storm", options))


def test_every_promise_holds_through_one_fault_of_each_kind(storm):
    finding = check(storm.evidence)

    assert finding.violations == []
    assert storm.abandoned == []
    assert {kind: len(live) for kind, live in storm.strikes.items()} == dict.fromkeys(
        FAULTS.keys() - {"lose-leader"}, 1
    )
    assert finding.counts["bank_calls_applied"] == finding.counts["runs"]
    assert finding.counts["runs"] + finding.counts["conversations"] >= 150
    assert all(finding.counts[name] for name in ("conversations", "replies_to_senders", "actions_applied"))
    assert all(finding.counts[name] for name in ("hosted_runs", "parkings", "signals", "decisions", "resumes"))
    assert all(finding.counts[name] for name in ("runs_over_http", "graphs", "retries_answered_by_another_copy"))
    assert finding.counts["gateway_writes_caught_in_flight"] >= 2


def drop_from_log(kind):
    def tamper(evidence):
        evidence.log = [raw for raw in evidence.log if json.loads(raw)["kind"] != kind]

    return tamper


def alter_a_record(evidence):
    evidence.log[0] = evidence.log[0].replace(b'"event":"', b'"event":"x')


def change_the_key(evidence):
    evidence.key = bytes(32)


def read_back(change):
    return lambda evidence: change(next(line for line in evidence.told if line["what"] == "read_back"))


def drop_a_node_from_the_log(evidence):
    evidence.log = [raw for raw in evidence.log if json.loads(raw)["event"] != "node_completed"]


def told_of(what, /, **fields):
    return lambda evidence: next(line for line in evidence.told if line["what"] == what).update(fields)


def keep_the_first_guess(evidence):
    """Give a run its first claim's fact in the answer to the claim that contradicts it."""
    claims = [line for line in evidence.told if line["what"] == "claim"]
    guess = next(line for line in claims if False in line["facts"].values())
    next(line for line in claims if line["run"] == guess["run"] and line["id"] != guess["id"])["facts"] = guess["facts"]


def call_the_bank_unrecorded(evidence):
    evidence.ledger += [{**call, "applied": False} for call in evidence.ledger]


def act_again_under_a_new_key(evidence):
    evidence.ledger += [{**call, "key": "new"} for call in evidence.ledger if "wording" in call["arguments"]]


def pay_unasked(evidence):
    call = next(each for each in evidence.ledger if "wording" in each["arguments"])
    evidence.ledger.append(
        {**call, "operation": "payout", "applied": True, "arguments": call["arguments"] | {"amount": 1}}
    )


def add_an_idle_process(evidence):
    evidence.recoveries.append(Recovery("quota", False, [Process("gate", 1)], began=0))


def forget_the_customers(evidence):
    evidence.runs = [row | {"customer": None} for row in evidence.runs]


@pytest.mark.parametrize(
    ("objection", "tamper"),
    [
        ("lost_boundary", told_of("step", trail=["verify:never-stored"])),
        ("lost_boundary", lambda evidence: evidence.records.pop()),
        ("forked_history", lambda evidence: evidence.records.reverse()),
        ("repeated_effect", call_the_bank_unrecorded),
        ("wrong_result", lambda evidence: evidence.ledger.clear()),
        ("fact_without_verdict", drop_from_log("verdict")),
        ("contested_fact", keep_the_first_guess),
        ("wrong_answer", drop_from_log("signal")),
        ("wrong_answer", told_of("decision", action={"amount": 4000})),
        ("wrong_table", lambda evidence: evidence.reviews.pop()),
        ("missing_span", lambda evidence: evidence.spans.clear()),
        ("missing_webhook", lambda evidence: evidence.webhooks.clear()),
        ("wrong_thread", read_back(lambda line: line["history"].pop(0))),
        ("wrong_thread", read_back(lambda line: line["state"]["messages"].pop(2))),
        ("lost_boundary", drop_a_node_from_the_log),
        ("damaged_record", alter_a_record),
        ("damaged_record", change_the_key),
        ("unexpected_error", told_of("left", what="error", type="KeyError", message="")),
        ("stall", drop_from_log("end")),
        ("lost_message", told_of("replied", number=99)),
        ("wrong_reply", told_of("replied", status="answered", value="never said")),
        ("repeated_action", act_again_under_a_new_key),
        ("made_without_approval", pay_unasked),
        ("never_ended", drop_from_log("end")),
        ("no_history", forget_the_customers),
        ("misplaced_record", lambda evidence: setattr(evidence, "misplaced", 1)),
        ("not_healed", add_an_idle_process),
    ],
)
def test_the_checker_objects_to_tampered_evidence(storm, objection, tamper):
    evidence = copy.deepcopy(storm.evidence)
    tamper(evidence)

    assert objection in {each.kind for each in check(evidence).violations}


def test_the_full_round_plans_120_faults_and_three_of_each_kind():
    options = Options(seed=1)
    lanes = plan(options.kinds, options.each, options.faults, random.Random(1))
    counts = Counter(kind for order in lanes.values() for kind in order)

    assert counts.total() == 120
    assert min(counts[kind] for kind in FAULTS) == 3
    assert lanes == plan(options.kinds, options.each, options.faults, random.Random(1))
