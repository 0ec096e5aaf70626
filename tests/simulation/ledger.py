"""Checks the promises, from its own fold of the log and from what agents, people and the bank were told."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from safepoint.core.ports import Topic
from tests.simulation.log_fold import ANSWERS, FoldedRun


@dataclass
class Truth(FoldedRun):
    """One run as the log has it, with what was said outside the log."""

    marks: list = field(default_factory=list)
    acknowledged: set = field(default_factory=set)
    open: set = field(default_factory=set)
    succeeded: set = field(default_factory=set)  # Openings whose successor has opened.
    checkpoints: dict = field(default_factory=dict)  # Of a LangGraph thread: the marks of each, by its id.
    requests: dict = field(default_factory=dict)  # By HTTP opening: what its requests wrote, in the log's order.
    calls: Counter = field(default_factory=Counter)
    told: set = field(default_factory=set)
    cancel_returned: bool = False


class Ledger:
    def __init__(self, note):
        self.runs = defaultdict(Truth)
        self.violations = []
        self.checked = Counter()
        self._note = note

    def require(self, holds, promise, *details):
        self.checked[promise] += 1
        if not holds:
            self.violations.append((promise, *details))
            self._note("VIOLATION", promise, *details)

    def on_append(self, message):
        if message.topic is not Topic.CHECKPOINTS:
            return
        record = json.loads(message.value)
        run = self.runs[record["run"]]
        verdict = "repeat" if record["id"] in run.accepted else "rejected"
        if run.take(record):
            verdict = f"accepted as {len(run.accepted)}"
            if record["kind"] not in ANSWERS:
                self._check_state(run)
                self._check_request(run, record)
                self._check_what_is_left_open(run, record)
        self._note("log", record["run"], record["event"], record.get("name", ""), record.get("outcome", ""), verdict)

    def _check_state(self, run):
        before, run.marks = run.marks, list(run.state.get("marks", ()))
        if latest := run.state.get("graphs", {}).get(""):
            run.marks = latest["values"].get("marks", "").split()
            if latest["id"] not in run.checkpoints:
                parent = next(reversed(run.checkpoints), None)
                self.require(latest["parent"] == parent, "one history", "a thread's checkpoints branch")
            run.checkpoints[latest["id"]] = run.marks
        self.require(run.marks[: len(before)] == before, "one history", "the state went back", before, run.marks)
        for mark in run.marks[len(before) :]:
            self.require(mark.split("/")[0] not in run.succeeded, "one history", "a former owner wrote", mark)
        taken = run.state.get("signals", [])
        self.require(taken == list(run.signals)[: len(taken)], "signals once, in order", list(taken), list(run.signals))

    def _check_request(self, run, record):
        if (remote := record.get("remote", {})).get("seq"):  # An opening's fences have no number.
            earlier = run.requests.setdefault(remote["opening"], [])
            written = remote["seq"], record["event"], record.get("name")
            is_new = written not in earlier or record["event"] == "settlement_used"  # Again, after each correction.
            is_next = not earlier or (written[0] >= earlier[-1][0] and is_new)
            self.require(is_next, "requests once, in order", written, earlier[-1:])
            earlier.append(written)

    def _check_what_is_left_open(self, run, record):
        if record["kind"] == "end":
            self.require(record["outcome"] == "failed" or not run.doubts, "no ending hides a doubt", run.doubts)
            self.require(not run.proposal or run.proposal.outcome, "an ending withdraws its requests")
        elif record["kind"] == "park" and record["outcome"] in ("awaiting_input", "sleeping"):
            self.doubts_block(record["run"], [intent.name for intent in run.doubts])

    def doubts_block(self, run_id, names):
        for name in names:
            intent = self.runs[run_id].intent_for(name)
            self.require(intent.in_review or intent.outcome, "a blocking doubt has a review", name)

    def opening(self, run_id):
        """Call it before the run is opened, and what it returns afterwards."""
        run = self.runs[run_id]
        acknowledged, earlier = set(run.acknowledged), set(run.open)

        def opened(name, marks):
            self.found(name, acknowledged, marks)
            run.succeeded |= earlier
            run.open.add(name)

        return opened

    def found(self, reader, acknowledged, marks):
        """Check the marks of a state that was read, against those that were acknowledged before the read began."""
        self.require(acknowledged <= set(marks), "no boundary lost", reader, "lacks", sorted(acknowledged - set(marks)))

    def saved(self, run_id, marks):
        run = self.runs[run_id]
        run.acknowledged.update(marks)
        self.require(set(marks) <= set(run.marks), "no boundary lost", "not in the log", set(marks) - set(run.marks))

    def effect_asked(self, run_id, name, *, at_most_once):
        """Call it before `run.effect`, and what it returns whenever the bank is called."""
        run = self.runs[run_id]
        earlier, canceled = run.intent_for(name), run.cancel_returned
        recorded = earlier is not None and earlier.outcome == "applied"

        def called(key):
            run.calls[name] += 1
            self.require(getattr(run.intent_for(name), "key", None) == key, "no effect without its intent", name)
            self.require(not recorded, "no recorded effect again", name)
            self.require(not at_most_once or run.calls[name] == 1, "no recorded effect again", name, "needs review")
            self.require(not canceled, "no effect after a cancel", name)

        return called

    def effect_returned(self, run_id, name, value):
        intent = self.runs[run_id].intent_for(name)
        self.require((intent.outcome, intent.value) == ("applied", value), "no boundary lost", "the result of", name)
        self.require(not intent.correctable, "a used settlement is final", name)

    def claim_returned(self, run_id, claim_id, facts):
        claims = self.runs[run_id].claims
        self.require(claim_id in claims, "no boundary lost", "the claim")
        committed = {(each.field, each.value) for each in claims.values() if each.verdict == "committed"}
        for fact in facts.items():
            self.require(fact in committed, "no fact without a verdict", fact)
        if claim := claims.get(claim_id):
            fact = facts.get(claim.field, claim.value)
            self.require(fact == claim.value, "no fact that a newer claim contests", claim, fact)

    def decision_told(self, run_id, outcome):
        run = self.runs[run_id]
        run.told.add(outcome)
        self.require(len(run.told) == 1 and outcome == run.proposal.outcome, "one decision", sorted(run.told))
