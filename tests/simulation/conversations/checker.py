"""Checks promises 9 to 12 against the raw log, and against what senders, the agent and the provider were told."""

import json
from collections import Counter, defaultdict

from safepoint.core.conversation.history import History
from safepoint.core.log.codec import decode
from safepoint.core.log.journal import Journal
from safepoint.core.log.offloading import offload_as
from safepoint.core.log.view import view_of
from safepoint.core.ports import Entry, Topic
from tests.simulation.conversations.fold import ConversationRun

ANSWERED_ONCE = "each message is answered once, in order"
SAME_REPLY = "a repeat gets the same reply"
STATE = "the state has each answered turn once"
UNSEEN = "no action is repeated unseen"
APPROVED = "what a person approves is what happens"
EVENTS_ONCE = "each event starts one turn"
ENDS = "every conversation ends"
NOT_EARLY = "no run ends with work open"
TRANSCRIPT = "one transcript"
JOURNAL = "a writer's journal is a reader's"
FAILURES = "a turn fails or is interrupted only with cause"


def data_of(record):
    return record["content"]["data"]


class Checker:
    def __init__(self, ledger, note, idle_seconds):
        self.runs = defaultdict(ConversationRun)
        self.order = []  # Each message, when the log first accepted it.
        self.answers = {}  # For each message whose turn has ended: its status, its reply and its run.
        self.known = {}  # What the agent knew of each wish, as of its last turn that ended uninterrupted.
        self.may_fail = self.may_be_interrupted = False
        self.answered_in_turn = set()  # The run and key of each request whose answer came in time for its own call.
        self._require, self._note, self._idle_seconds = ledger.require, note, idle_seconds
        self._entries = defaultdict(list)
        self._events = Counter()  # The turns that ended for each event, less those that a message overtook.
        self._unread = {}  # The signals that each run had left when it ended, which went to a person.
        self._cause = {}  # Of each run's latest turn.

    @property
    def has_ended(self):
        return all(run.ended for run in self.runs.values() if run.chain) and len(self.answers) == len(self.order)

    def on_append(self, message):
        record = json.loads(message.value) if message.topic is Topic.CHECKPOINTS else None
        if record is None:
            return
        run_id, verdict = record["run"], "rejected"
        run, depth = self.runs[run_id], len(self.runs[run_id].chain)
        left_open = [*run.doubts, *run.open_requests]
        if run.take(record):
            is_external, verdict = len(run.chain) == depth, "accepted"
            self._entries[run_id].append(Entry(len(run.chain), run.answers * is_external, decode(message.value)))
        data = record["content"].get("data")
        brief = [record.get(each, "") for each in ("event", "name", "turn", "outcome")]
        self._note("log", f"run {run_id.rpartition('-')[2]}", *brief, verdict, _brief(data))
        match verdict, record["kind"]:
            case "accepted", "message" if record.get("outcome") != "forwarded":
                self._require(data["value"] not in self.order, ANSWERED_ONCE, "accepted twice", data["value"])
                self.order.append(data["value"])
            case "accepted", "turn" if "outcome" in record:
                self._check_turn(run_id, run, record, data)
            case "accepted", "turn":
                self._cause[run_id] = data.get("cause")
            case "accepted", "checkpoint" if record["event"] == "signals_unread":
                self._unread[run_id] = data["unread_signals"]["ping"]
            case "accepted", "end":
                self._check_end(run_id, run, record, left_open)

    def _check_turn(self, run_id, run, record, data):
        outcome, reply = record["outcome"], data["reply"] if record["outcome"] == "answered" else None
        excuse = {"answered": True, "failed": self.may_fail, "interrupted": self.may_be_interrupted}[outcome]
        self._require(excuse, FAILURES, outcome)
        if outcome == "failed":
            self._require(any(each.is_handoff for each in run.requests.values()), FAILURES, "nobody was asked")
        if "subject" in record:
            text = next(data_of(each)["value"] for each in run.messages if each["subject"] == record["subject"])
            due = self.order[len(self.answers) :][:1]
            self._require([text] == due, ANSWERED_ONCE, "answered", text, "before", due)
            self._require(reply is None or reply["to"] == text, ANSWERED_ONCE, "the reply is another's", reply)
            self.answers[text] = outcome, reply, run_id
        elif (cause := self._cause[run_id])["type"] != "timer":
            event = run_id, cause["value" if cause["type"] == "signal" else "key"], cause["status"]
            self._require(not self._events[event], EVENTS_ONCE, "again", event)
            self._events[event] += outcome != "interrupted"
        replies = [data_of(each)["reply"] for each in run.turns if each["outcome"] == "answered"]
        counted = run.state.get("attempts", [])
        self._require(counted == [each["attempt"] for each in replies], STATE, counted)
        if reply is not None:
            self.known = reply["known"]
            said = [data_of(each)["value"] for each in run.messages[: len(run.messages) - len(run.waiting)]]
            self._require(reply["heard"] == said, TRANSCRIPT, "the turn was shown", reply["heard"], "of", said)

    def _check_end(self, run_id, run, record, left_open):
        self._require(record["outcome"] == "completed" and not left_open, NOT_EARLY, left_open)
        self._require(len(run.messages) >= run.owed, NOT_EARLY, "it is owed messages")
        if record.get("name") == "idle" and run.turns:
            idle_seconds = (record["at"] - data_of(run.turns[-1])["ended_at"]) / 1e6
            self._require(idle_seconds >= self._idle_seconds - 1e-5, NOT_EARLY, "idle for only", idle_seconds)
        started = {key for each, key, _ in self._events if each == run_id}
        started |= {key for each, key in self.answered_in_turn if each == run_id}
        for request in run.requests.values():
            if request.outcome != "withdrawn":
                self._require(request.key in started, EVENTS_ONCE, "no turn for", request.key)
            if request.is_approval and request.arguments is not None:
                outcome = getattr(run.intent_for(request.key), "outcome", None)
                self._require(outcome in ("applied", "rejected"), APPROVED, request.key, "is", outcome)

    def check_signals(self):
        for run_id, run in self.runs.items():
            started = [key for each, key, status in self._events if (each, status) == (run_id, "received")]
            sent = list(run.signals.values())
            self._require(started == sent[: len(started)], EVENTS_ONCE, "signals", started, sent)
            self._require({*started, *self._unread.get(run_id, ())} == {*sent}, EVENTS_ONCE, "a signal is lost", sent)

    def sender_told(self, text, reply):
        self._require(text in self.order, ANSWERED_ONCE, "acknowledged, and not in the log:", text)
        if reply.status != "pending":
            told = reply.status, reply.value, reply.run
            self._require(told == self.answers.get(text), SAME_REPLY, text, told, self.answers.get(text))

    def provider_asked(self, key, arguments, needs_approval):
        """Check that the log has the request's intent, and a person's approval of these arguments if it needs one."""
        found = [(run, each) for run in self.runs.values() for each in run.intents.values() if each.key == key]
        self._require(found, "no effect without its intent", arguments)
        for run, intent in found[-1:]:
            approval = next((each for each in run.requests.values() if each.key == intent.name), None)
            if needs_approval or approval:
                is_approved = approval and approval.outcome in ("approved", "overridden")
                self._require(is_approved and approval.arguments == arguments, APPROVED, arguments, approval)

    def hot_copy_left(self, raw):
        """Check the journal that a writer leaves, against both ways to fold the records that it had written or read."""
        copy = json.loads(raw)
        journal = copy["view"]["journal"]
        run_id = next((each for each, run in self.runs.items() if copy["head"] in run.chain), None)
        self._require(run_id, JOURNAL, "a hot copy has a record that the log lacks")
        entries = [
            each
            for each in self._entries[run_id]
            if (each.answer <= journal.get("answers", 0) if each.answer else each.depth <= copy["depth"])
        ]
        for reader in (view_of(entries), History.of(each.record for each in entries)):
            offload_as(reader.journal, Journal.model_validate(journal))  # A history keeps the id of every signal.
            ours, theirs = _comparable(journal), _comparable(reader.journal.dump())
            differing = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
            self._require(ours == theirs, JOURNAL, {key: pair for key, pair in differing.items() if pair[0] != pair[1]})


def _comparable(value):
    """Drop the marks that an opening sets, as one from a hot copy writes no record."""
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if key not in ("inherited", "interrupted")}
    return {key: set(each) if key == "ids" else _comparable(each) for key, each in kept.items()}


def _brief(data):
    shown = ("value", "arguments", "route", "action", "cause", "attempt", "changes", "unseen")
    return {key: data[key] for key in shown if key in data} if isinstance(data, dict) else ""
