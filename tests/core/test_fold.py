import itertools
import json

import pytest

from safepoint import BadRecord, Status
from safepoint.core.log.codec import decode
from safepoint.core.log.fold import Rejection, accept, rejection
from safepoint.core.log.head import Head
from safepoint.core.log.records import Kind, Outcome, Tier
from safepoint.core.names import RunRef
from tests.support.records import seal

REF = RunRef("bank", "case-1")
salts = itertools.count()


def record(kind=Kind.CHECKPOINT, at=1000, data=None, **fields):
    return seal(REF, kind, "event", at, {"salt": str(next(salts)), "data": data}, **fields)


class Log:
    def __init__(self, **root):
        self.head = Head()
        self.chain(Kind.FENCE, **root)

    def offer(self, offered):
        why = rejection(self.head, offered.header)
        if why is None:
            accept(self.head, offered)
        return why

    def chain(self, kind=Kind.CHECKPOINT, **fields):
        offered = record(kind, parent=self.head.id, **fields)
        assert self.offer(offered) is None
        return offered


def test_the_format_is_pinned():
    sealed = seal(REF, Kind.CHECKPOINT, "account_verified", 1772444400000000, {"salt": "s", "steps": ["verify"]})
    assert sealed.raw == GOLDEN
    assert json.loads(sealed.raw)["content"] == {"salt": "s", "steps": ["verify"]}
    assert decode(GOLDEN) == sealed


GOLDEN = (
    b'{"id":"8ef5fe25810fffd3ebda0ecc6089dbd7","v":1,"kind":"checkpoint","tenant":"bank","run":"case-1","a'
    b't":1772444400000000,"event":"account_verified","digest":"b10ba22625b0da7a299d61b15faa2ae8",\n"content'
    b'":{"salt":"s","steps":["verify"]}}'
)


def test_changing_any_byte_is_detected():
    for index in range(len(GOLDEN)):
        with pytest.raises(BadRecord):
            decode(GOLDEN[:index] + bytes([GOLDEN[index] ^ 1]) + GOLDEN[index + 1 :])


def test_only_the_child_of_the_head_is_accepted():
    log = Log()
    parent = log.head.id
    first = log.chain()
    assert log.offer(first) is Rejection.STALE_PARENT
    rival = record(parent=parent)
    assert log.offer(rival) is Rejection.STALE_PARENT
    assert log.offer(record(parent=rival.id)) is Rejection.STALE_PARENT
    assert log.offer(record(parent=None)) is Rejection.STALE_PARENT
    assert (log.head.id, log.head.depth) == (first.id, 2)


def test_order_comes_from_the_log_and_not_from_the_clock():
    log = Log()
    log.chain(at=5_000_000)
    assert log.chain(at=4_000_000).id == log.head.id


def test_a_verdict_needs_an_accepted_claim_and_the_first_stands():
    log = Log()
    fenced_out = record(Kind.CLAIM, parent="0" * 32, name="intent")
    claim = log.chain(Kind.CLAIM, name="intent")
    assert log.offer(record(Kind.VERDICT, subject=fenced_out.id, outcome=Outcome.COMMITTED)) is Rejection.NOT_OPEN
    assert log.offer(record(Kind.VERDICT, subject=claim.id, outcome=Outcome.QUEUED_FOR_REVIEW)) is None
    assert log.offer(record(Kind.VERDICT, subject=claim.id, outcome=Outcome.COMMITTED)) is Rejection.NOT_OPEN


def test_a_later_claim_supersedes_an_open_one():
    log = Log()
    earlier, other = log.chain(Kind.CLAIM, name="intent"), log.chain(Kind.CLAIM, name="mood")
    later = log.chain(Kind.CLAIM, name="intent")
    assert set(log.head.subjects) == {other.id, later.id}
    assert log.offer(record(Kind.VERDICT, subject=earlier.id, outcome=Outcome.COMMITTED)) is Rejection.NOT_OPEN


def test_a_decision_needs_that_reviewers_assessment_in_this_round_and_before_the_deadline():
    log = Log()
    proposal = log.chain(Kind.PROPOSAL, name="refund", tier=Tier.SUPERVISOR_REVIEW, due=2000)

    def answer(kind, actor, outcome=None, at=1500):
        return log.offer(record(kind, at, subject=proposal.id, actor=actor, outcome=outcome))

    assert log.head.status is Status.INPUT_REQUIRED
    assert answer(Kind.ASSESSMENT, "one") is None
    assert answer(Kind.DECISION, "two", Outcome.APPROVED) is Rejection.NOT_ASSESSED
    assert answer(Kind.DECISION, "one", Outcome.ESCALATED) is None
    assert answer(Kind.DECISION, "one", Outcome.APPROVED) is Rejection.NOT_ASSESSED
    assert answer(Kind.ASSESSMENT, "two") is None
    assert answer(Kind.DECISION, "two", Outcome.APPROVED, at=2000) is Rejection.EXPIRED
    assert answer(Kind.DECISION, "two", Outcome.APPROVED) is None
    assert answer(Kind.DECISION, None, Outcome.EXPIRED, at=2000) is Rejection.NOT_OPEN
    assert log.head.status is Status.WORKING


@pytest.mark.parametrize("answer_first", [True, False])
def test_an_answer_wakes_a_parked_run_whichever_reached_the_log_first(answer_first):
    log = Log(agent="claims")
    if answer_first:
        log.offer(record(Kind.SIGNAL, name="go"))
    log.chain(Kind.PARK, outcome=Outcome.AWAITING_INPUT, seen=0)
    if not answer_first:
        assert log.head.runnable_at is None
        log.offer(record(Kind.SIGNAL, name="go"))
    assert log.head.runnable_at == log.head.created_at


def test_the_first_of_a_cancel_and_an_end_stands():
    canceled, completed = Log(), Log()
    assert canceled.offer(record(Kind.CANCEL)) is None
    canceled.chain(Kind.END, outcome=Outcome.COMPLETED)
    completed.chain(Kind.END, outcome=Outcome.COMPLETED)
    assert completed.offer(record(Kind.CANCEL)) is Rejection.RUN_ENDED
    assert (canceled.head.status, completed.head.status) == (Status.CANCELED, Status.COMPLETED)
