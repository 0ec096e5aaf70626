"""Compares the log with everything else. It must import nothing from safepoint."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass

import cramjam

from tests.chaos.chat_checker import check_conversation, conversation_counts, conversations_of
from tests.chaos.log_fold import data_of, fold
from tests.chaos.recovery_checker import check_recovery

# What a fault may rightly cause. Any other error is a violation.
_EXPECTED_ERRORS = ("Unavailable", "LeaseLost", "RunBusy")
_EXPECTED_OVER_HTTP = ("unavailable", "no_answer", "lease_lost", "run_busy")
_CONFIDENCE_MIN = 0.82
_NODES = ["verify", "ask", "assess", "find_card", "model", "model"]  # That leave a mark. The tool leaves none.
_MARKS_BY_STEP = {-1: 0, 0: 0, 1: 1, 2: 2, 3: 4, 4: 5, 5: 5, 6: 6}
_GENAI_SPANS = ("invoke_agent ", "call ", "execute_tool ")  # Of a turn and its calls. Others are named as their event.
_NOT_ACKNOWLEDGEMENTS = ("opening", "left", "paused", "error", "rerouted")


@dataclass(frozen=True)
class Violation:
    kind: str
    run: str
    detail: str


@dataclass
class Finding:
    violations: list[Violation]
    counts: dict[str, int]
    errors: dict[str, int]  # That callers were given, by type.


def check(evidence):
    log = fold(evidence.log, evidence.key)
    told, stored = _by_run(evidence.told), _by_run(evidence.records)
    claims, reviews = _by_run(evidence.claims), _by_run(evidence.reviews)
    calls = _by_run({"run": call["arguments"]["run"], **call} for call in evidence.ledger)
    rows, conversations = {row["id"]: row for row in evidence.runs}, conversations_of(log)
    chats = {*conversations, *(each for each in evidence.begun if each.startswith("chat"))}
    violations = [Violation(kind, "", detail) for kind, detail in _overall(evidence, log)]
    for recovery in evidence.recoveries:
        found = check_recovery(recovery, evidence.told)
        violations += [Violation(kind, recovery.kind, detail) for kind, detail in dict.fromkeys(found)]
    for chat in sorted(chats):
        found = (*check_conversation(chat, conversations.get(chat, {}), told[chat], calls, rows), *_errors(told[chat]))
        violations += [Violation(kind, chat, detail) for kind, detail in dict.fromkeys(found)]
    for run in sorted({*evidence.begun, *log.runs, *told, *stored, *calls} - chats):
        history = log.runs[run]
        found = (
            *_boundaries(history, told[run]),
            *_one_history(history, stored[run]),
            *(() if history.is_conversation else _effects(history, calls[run], told[run])),
            *_facts(history, told[run]),
            *_answers(history, told[run]),
            *(_thread(history, told[run]) if run.startswith("graph") and history.end else ()),
            *_tables(history, rows.get(run, {}).get("status"), claims[run], reviews[run]),
            *_deliveries(history, evidence),
            *_errors(told[run]),
            *(_ending(history) if run and not history.is_conversation else ()),
        )
        violations += [Violation(kind, run, detail) for kind, detail in dict.fromkeys(found)]
    errors = Counter(line["type"] for line in evidence.told if line["what"] == "error")
    return Finding(
        violations, _counts(evidence, log) | conversation_counts(conversations, evidence.told, calls), dict(errors)
    )


def _by_run(rows):
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["run"]].append(row)
    return grouped


def _overall(evidence, log):
    if log.damaged:
        yield "damaged_record", f"{log.damaged} messages of the log fail their hashes, or are not encrypted"
    if evidence.unstored:
        yield "stall", f"Postgres is {evidence.unstored} messages behind the log"
    if evidence.misplaced:
        yield "misplaced_record", f"{evidence.misplaced} messages are in partitions that were added to the log"
    for letter in evidence.dead_letters:
        yield "dead_letter", letter[:300].decode(errors="replace")
    for crash in evidence.crashes:
        yield "crash", crash


def _boundaries(history, told):
    trail, ids = history.trail, {record["id"] for record in history.accepted}
    for line in told:
        what = line["what"]
        if "trail" in line and trail[: len(line["trail"])] != line["trail"]:
            kind = "forked_history" if what == "opened" else "lost_boundary"
            yield kind, f"a caller was told {line['trail']}, and the log has {trail}"
        if "id" in line and line["id"] not in ids:
            yield "lost_boundary", f"the subject of an acknowledged {what} is not in the log"
        if what == "started" and not history.of_kind("submit"):
            yield "lost_boundary", "an acknowledged start is not in the log"
        if what == "finished" and (not history.end or data_of(history.end)["result"] != line["result"]):
            yield "lost_boundary", f"a caller was told of the result {line['result']}, which the log does not have"


def _one_history(history, stored):
    steps = Counter(step for record in history.chain for step in record["content"].get("steps", ()))
    if repeated := [step for step, count in steps.items() if count > 1]:
        yield "forked_history", f"steps completed twice: {repeated}"
    in_postgres = [bytes(cramjam.zstd.decompress(row["body"])) for row in stored]
    in_log = [record["raw"] for record in history.accepted]
    if extra := Counter(in_postgres) - Counter(in_log):
        events = [json.loads(raw)["event"] for raw in extra]
        yield "forked_history", f"Postgres accepted what the log's rules refuse: {events}"
    if missing := Counter(in_log) - Counter(in_postgres):
        yield "lost_boundary", f"Postgres lacks {missing.total()} of {len(in_log)} accepted records"
    if not extra and not missing and in_postgres != in_log:
        yield "forked_history", "Postgres has the records in another order"


def _results(history):
    """Return the effect's result or settlement. `not_applied` is neither: it leaves the effect still to be done."""
    return [record for record in history.outcomes.values() if record and record["outcome"] != "not_applied"]


def _effects(history, calls, told):
    """Each run has one effect. Every call needs an accepted intent of its own, and none may follow the result."""
    intents, results = history.of_kind("intent"), _results(history)
    if len(calls) > len(intents):
        yield "repeated_effect", f"the bank saw {len(calls)} calls for {len(intents)} accepted intents"
    # A retry may cross with a person's settlement on its way to the log. A new effect may not.
    after = history.accepted[history.accepted.index(results[0]) :] if results else []
    if any(each["kind"] == "intent" and (results[0]["kind"] == "result" or "subject" not in each) for each in after):
        yield "repeated_effect", "an intent follows the recorded result"
    if history.end and None in history.outcomes.values():
        yield "hidden_doubt", "the run ended with an effect in doubt"
    applied = [call["result"] for call in calls if call["applied"]]
    if len(applied) > 1:
        yield "repeated_effect", f"the bank acted {len(applied)} times"
    if intents and any(call["key"] != data_of(intents[0])["key"] for call in calls):
        yield "repeated_effect", "a call did not carry the intent's key"
    recorded = [data_of(record)["value"] for record in results]
    if (recorded or history.end) and recorded != applied:
        yield "wrong_result", f"the log has the results {recorded}, and the bank gave {applied}"
    if any(line["what"] == "effect" and line["value"] not in recorded for line in told):
        yield "lost_boundary", "an effect returned a result that the log does not have"


def _facts(history, told):
    claims, facts = {each["id"]: each for each in history.of_kind("claim")}, set()
    for claim in claims.values():
        verdict = history.verdicts.get(claim["id"], {}).get("outcome")
        if verdict == "committed" and claim["confidence"] < _CONFIDENCE_MIN:
            yield "fact_without_verdict", f"the gate committed a claim of confidence {claim['confidence']}"
        if verdict == "committed" or history.decisions.get(claim["id"], {}).get("outcome") == "approved":
            facts.add((claim["name"], data_of(claim)["value"]))
    for line in told:
        if line["what"] == "claim":
            if not set(line["facts"].items()) <= facts or (line["status"] == "committed" and not facts):
                yield "fact_without_verdict", f"a run had the facts {line['facts']}, and the log supports {facts}"
            if claim := claims.get(line["id"]):
                field, value = claim["name"], data_of(claim)["value"]
                if line["facts"].get(field, value) != value:
                    yield "contested_fact", f"a run had the facts {line['facts']} just after it claimed {value}"
            if line["status"] != "pending" and line["id"] not in history.verdicts:
                yield "fact_without_verdict", f"a claim was {line['status']}, and the log has no verdict on it"


_STORED_AS = {"refused": "overridden"}


def _answers(history, told):
    signals = list({data_of(each)["id"]: data_of(each)["value"] for each in history.of_kind("signal")}.values())
    if history.end and (taken := history.state.get("documents", [])) != signals:
        yield "wrong_answer", f"the run took the signals {taken}, and the log has {signals}"
    for line in told:
        if line["what"] == "signalled" and line["value"] not in signals:
            yield "lost_boundary", f"the acknowledged signal {line['value']!r} is not in the log"
        if line["what"] in ("decision", "decided"):
            decision = history.decisions.get(line["id"])
            if decision is None or decision["outcome"] != _STORED_AS.get(line["status"], line["status"]):
                yield "wrong_answer", f"a caller was told {line['status']!r}, which is not the decision in the log"
            elif line["what"] == "decision" and line["action"] != _decided_action(history, decision):
                yield "wrong_answer", f"the run was given {line['action']}, which is not what was decided"


def _decided_action(history, decision):
    if decision["outcome"] != "approved":
        return data_of(decision)["value"]
    return next(data_of(each)["action"] for each in history.chain if each["id"] == decision["subject"])


def _thread(history, told):
    """The log must have the graph's one path, and LangGraph must give back just that."""
    trail, checkpoints = history.trail, history.checkpoints
    if [mark.partition(":")[0] for mark in trail] != _NODES:
        yield "wrong_thread", f"the nodes that counted were {trail}"
        return
    if [each["parent"] for each in checkpoints] != [None, *(each["id"] for each in checkpoints[:-1])]:
        yield "forked_history", "a checkpoint of the thread is not the child of the one before"
    steps = [each["step"] for each in checkpoints]
    if any(each["trail"] != trail[: _MARKS_BY_STEP.get(each["step"], 0)] for each in checkpoints):
        yield "wrong_thread", "a checkpoint does not have the marks of the steps up to its own"
    results = [["tool", json.dumps(data_of(each)["value"])] for each in _results(history)]
    messages = [["human", "My card is gone"], ["ai", trail[-2]], *results, ["ai", trail[-1]]]
    if not (readings := [line for line in told if line["what"] == "read_back"]):
        yield "wrong_thread", "the finished thread could not be read"
    for line in readings:
        # With "exit", only the step at which an invocation ends is saved.
        if steps != [step for step in _MARKS_BY_STEP if step in steps or line["durability"] != "exit"]:
            yield "wrong_thread", f"the log has the steps {steps}, with durability {line['durability']!r}"
        if line["state"] != {"messages": messages, "trail": trail, "card": "debit"}:
            yield "wrong_thread", f"the final state was read as {line['state']}"
        if line["history"] != checkpoints:
            yield "wrong_thread", f"the history was read as {line['history']}, and the log has {checkpoints}"


def _tables(history, status, claims, reviews):
    if history.end and status != history.end["outcome"]:
        yield "wrong_table", f"the run is {history.end['outcome']} in the log, and {status} in Postgres"
    verdicts = {each["id"]: history.verdicts.get(each["id"], {}).get("outcome") for each in history.of_kind("claim")}
    if verdicts != {row["id"]: row["verdict"] for row in claims}:
        yield "wrong_table", "the claims table does not have the log's verdicts"
    held = [each["id"] for each in history.chain if each["kind"] in ("proposal", "handoff")]
    held += [key for key, verdict in verdicts.items() if verdict == "queued_for_review"]
    statuses = {key: history.decisions.get(key, {}).get("outcome", history.closed.get(key, "open")) for key in held}
    for key in _doubts_in_review(history):
        statuses[key] = (history.outcomes[key] or {}).get("outcome", "open")
    if statuses != {row["id"]: row["status"] for row in reviews}:
        yield "wrong_table", "the reviews table does not have the log's reviews"


def _doubts_in_review(history):
    """Yield the intents that got a review. A request for one has no effect once a person has settled the doubt."""
    settled = set()
    for record in history.accepted:
        asks_for_review = record["kind"] == "doubt" and record.get("tier") == "supervisor_review"
        if record["kind"] == "decision":
            settled.add(record["subject"])
        elif asks_for_review and record["subject"] not in settled:
            yield record["subject"]


def _deliveries(history, evidence):
    for record in history.accepted:
        run, name = evidence.spans.get(record["id"], (None, ""))
        is_genai = history.is_conversation and "span" in record and name.startswith(_GENAI_SPANS)
        if run != record["run"] or not (is_genai or name == record["event"]):
            yield "missing_span", f"{record['event']} {record['id']}"
        if record["kind"] == "handoff" and record["id"] not in evidence.webhooks:
            yield "missing_webhook", record["id"]


def _errors(told):
    for line in told:
        if line["what"] == "error" and line["type"] not in (*_EXPECTED_ERRORS, *_EXPECTED_OVER_HTTP):
            yield "unexpected_error", f"{line['type']}: {line['message']}"


def _ending(history):
    if history.end is None:
        yield "stall", f"the run never ended; its last events: {[each['event'] for each in history.accepted[-4:]]}"
    elif history.end["outcome"] != "completed":
        yield "failed_run", str(data_of(history.end)["result"])


def _counts(evidence, log):
    """How much was checked, and how often the faults made the safeguards work."""
    accepted = [record for history in log.runs.values() for record in history.accepted]
    kinds, events = Counter(each["kind"] for each in accepted), Counter(each["event"] for each in accepted)
    calls = [each for each in evidence.ledger if not log.runs[each["arguments"]["run"]].is_conversation]
    landed = evidence.in_flight & {each["id"] for each in accepted}
    return {
        "runs": sum(not each.startswith("chat") for each in evidence.begun),
        "hosted_runs": kinds["submit"],
        "runs_over_http": sum(any("remote" in each for each in history.chain) for history in log.runs.values()),
        "graphs": sum("langgraph" in history.state for history in log.runs.values()),
        "records_accepted": len(accepted),
        "large_records": sum(each["is_large"] for each in accepted),
        "records_refused": log.refused,
        "records_repeated": log.repeats,
        "acknowledgements": sum(line["what"] not in _NOT_ACKNOWLEDGEMENTS for line in evidence.told),
        "gateway_writes_caught_in_flight": len(evidence.in_flight),
        "of_those_accepted": len(landed),
        "of_those_refused": len(evidence.in_flight & log.seen - landed),
        "retries_answered_by_another_copy": sum(line["what"] == "rerouted" for line in evidence.told),
        "resumes": events["run_resumed"],
        "leases_retaken": events["lease_retaken"],
        "parkings": events["run_parked"],
        "signals": kinds["signal"],
        "verdicts": kinds["verdict"],
        "decisions": kinds["decision"],
        "effects_retried": events["effect_retried"],
        "effects_looked_up": events["effect_looked_up"],
        "effects_settled": events["effect_settled"],
        "bank_calls": len(calls),
        "bank_calls_applied": sum(call["applied"] for call in calls),
        "spans": len(evidence.spans),
    }
