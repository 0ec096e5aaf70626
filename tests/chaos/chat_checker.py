"""Checks promises 9 to 12 for one conversation, over all of its runs. It must import nothing from safepoint."""

import json
from collections import Counter, defaultdict

from tests.chaos.log_fold import data_of

_NEEDS_APPROVAL = "payout"


def conversations_of(log):
    """Each conversation's runs, in order, by the id that its senders gave it."""
    found = defaultdict(list)
    for run, history in log.runs.items():
        if history.is_conversation:
            found[data_of(history.chain[0])["conversation_id"]].append((int(run.rpartition("-")[2]), run))
    return {chat: {run: log.runs[run] for _, run in sorted(runs)} for chat, runs in found.items()}


def check_conversation(chat, runs, told, calls, rows):
    """`calls` is the bank's ledger, and `rows` Postgres's runs, both by run."""
    if not runs:
        yield "stall", "the conversation never began"
    yield from _messages(runs, told)
    yield from _repeats(runs, calls)
    for run, history in runs.items():
        yield from _state(history)
        yield from _actions(history, calls[run])
        yield from _approvals(history, calls[run])
        yield from _ending(history, f"customer-{chat}", rows.get(run, {}))


def _turns(history):
    return [each for each in history.chain if each["event"] == "turn_ended"]


def _answered(history):
    return [each for each in _turns(history) if each["outcome"] == "answered"]


def _messages(runs, told):
    """Promise 9. A run's first turn for a message is for its first message, and so on."""
    accepted, turns = [], []
    for run, history in runs.items():
        messages = history.of_kind("message")
        accepted += [data_of(each)["value"] for each in messages if each.get("outcome") != "forwarded"]
        numbers = {each["subject"]: data_of(each)["value"]["number"] for each in messages}
        turns += [(numbers.get(each["subject"]), run, each) for each in _turns(history) if "subject" in each]
    order, answered = [each["number"] for each in accepted], [number for number, _, _ in turns]
    if twice := [number for each in (order, answered) for number, count in Counter(each).items() if count > 1]:
        yield "repeated_message", f"the messages {sorted(set(twice))} were accepted or answered twice"
    if missing := [number for number in order if number not in answered]:
        yield "lost_message", f"the messages {missing} were accepted, and never had a turn"
    elif not twice and answered != order:
        yield "wrong_order", f"the messages came as {order}, and were answered as {answered}"
    for index, message in enumerate(accepted):
        if late := set(message["follows"]) & set(order[index + 1 :]):
            yield "wrong_order", f"message {message['number']} was sent after {sorted(late)}, and is before them"
    replies = {
        number: (turn["outcome"], data_of(turn)["reply"] if turn["outcome"] == "answered" else None, run)
        for number, run, turn in turns
    }
    for line in (each for each in told if each["what"] == "replied"):
        given, logged = (line["status"], line["value"], line["in_run"]), replies.get(line["number"])
        if line["number"] not in order:
            yield "lost_message", f"the acknowledged message {line['number']} is not in the log"
        elif line["status"] != "pending" and given != logged:
            yield "wrong_reply", f"the sender of message {line['number']} was told {given}, and the log has {logged}"


def _state(history):
    """Each reply lists the messages whose turns its state has taken in. Those must be just the answered ones."""
    numbers, heard = {each["subject"]: data_of(each)["value"]["number"] for each in history.of_kind("message")}, []
    for turn in _answered(history):
        heard += [numbers.get(turn["subject"])] if "subject" in turn else []
        if (in_state := data_of(turn)["reply"].get("heard", [])) != heard:
            yield "wrong_reply", f"turn {turn['turn']} had the messages {in_state} in its state, after those {heard}"
    for turn in _turns(history):
        if turn["outcome"] == "failed":
            yield "failed_run", f"turn {turn['turn']} failed: {data_of(turn).get('error')}"
    if history.end and data_of(history.end)["summary"] != json.dumps(heard):
        yield "no_history", f"the summary is {data_of(history.end)['summary']}, after the messages {heard}"


def _outcomes_by_key(history):
    """Each idempotency key's last outcome, or None while it is in doubt."""
    intents = {each["id"]: each for each in history.of_kind("intent")}
    return {data_of(intents[first])["key"]: outcome for first, outcome in history.outcomes.items()}


def _is_disowned(outcome):
    """A person asked the bank, and said that it had not acted. A frozen process may still reach it after that."""
    return outcome is not None and outcome["outcome"] == "not_applied"


def _repeats(runs, calls):
    """Promise 10. The model wants each tool once in a run, so it asks again only for what it has not seen."""
    unseen = Counter()
    for run, history in runs.items():
        outcomes = _outcomes_by_key(history)
        unseen.update(
            call["operation"] for call in calls[run] if call["applied"] and not _is_disowned(outcomes.get(call["key"]))
        )
        for tool, count in unseen.items():
            if count > 1:
                yield "repeated_action", f"the bank made {count} of {tool}, though no model had seen the first"
        for turn in _answered(history):
            for tool in data_of(turn)["reply"]["knows"]:
                del unseen[tool]


def _actions(history, calls):
    """Promise 10's footing: each call has an intent of its own, and what the log and the model say is what happened."""
    intents = {each["id"]: each for each in history.of_kind("intent")}
    tries = Counter(data_of(intents[each.get("subject", each["id"])])["key"] for each in intents.values())
    if extra := Counter(call["key"] for call in calls) - tries:
        yield "repeated_action", f"the bank saw {extra.total()} calls that have no accepted intent"
    applied = {call["key"]: call for call in calls if call["applied"]}
    for key, outcome in _outcomes_by_key(history).items():
        if outcome is None and history.end:
            yield "hidden_doubt", "the run ended with an action in doubt"
        elif outcome and not _is_disowned(outcome) and data_of(outcome)["value"] != applied.get(key, {}).get("result"):
            yield "wrong_result", f"the log has the result {data_of(outcome)['value']}, which the bank did not give"
    for turn in _answered(history):
        for tool, status in data_of(turn)["reply"]["knows"].items():
            if status == "applied" and all(call["operation"] != tool for call in applied.values()):
                yield "wrong_result", f"the model was told that {tool} was applied, and the bank never made it"


def _approvals(history, calls):
    """Promise 11. The bank's payouts must be just those that a person approved, and each decision must have a turn."""
    made = Counter(
        (call["arguments"]["wording"], call["arguments"]["amount"])
        for call in calls
        if call["operation"] == _NEEDS_APPROVAL and call["applied"]
    )
    approved = Counter()
    causes = {(data_of(each).get("cause") or {}).get("key") for each in history.of_kind("turn")}
    for request in history.of_kind("proposal"):
        if (decision := history.decisions.get(request["id"])) is None:
            if history.end:
                yield "approval_not_made", "the run ended while a person was being asked"
            continue
        arguments = data_of(request)["action"] if decision["outcome"] == "approved" else data_of(decision)["value"]
        if arguments is not None:
            approved[arguments["wording"], arguments["amount"]] += 1
        if data_of(request)["key"] not in causes:
            yield "approval_not_made", "no turn told the model of a decision"
    if extra := made - approved:
        yield "made_without_approval", f"the bank paid {list(extra)}, and a person approved {list(approved)}"
    if missing := approved - made:
        yield "approval_not_made", f"a person approved {list(missing)}, and the bank paid {list(made)}"


def _ending(history, customer, row):
    """Promise 12."""
    if history.end is None:
        yield "never_ended", f"its last events: {[each['event'] for each in history.accepted[-4:]]}"
    elif history.end["outcome"] != "completed":
        yield "failed_run", str(data_of(history.end)["result"])
    elif row.get("customer") != customer:
        yield "no_history", f"Postgres has the run under the customer {row.get('customer')}"


def conversation_counts(conversations, told, calls):
    applied = sum(call["applied"] for each in conversations.values() for run in each for call in calls[run])
    runs = [history for each in conversations.values() for history in each.values()]
    records = [record for history in runs for record in history.accepted]
    events, outcomes = Counter(each["event"] for each in records), Counter(each.get("outcome") for each in records)
    routes = Counter(data_of(each)["route"] for each in records if each["event"] == "tool_requested")
    turns = [each for history in runs for each in _turns(history)]
    decisions = [each for history in runs for each in history.decisions.values()]
    refusals = sum(each["outcome"] == "overridden" and data_of(each)["value"] is None for each in decisions)
    return {
        "conversations": len(conversations),
        "their_runs": len(runs),
        "idle_endings": sum(history.end is not None and history.end.get("name") == "idle" for history in runs),
        "messages": events["message_received"] - outcomes["forwarded"],
        "messages_forwarded": outcomes["forwarded"],
        "replies_to_senders": sum(line["what"] == "replied" and line["status"] != "pending" for line in told),
        "turns": len(turns),
        "turns_interrupted": sum(each["outcome"] == "interrupted" for each in turns),
        "turns_run_again": events["turn_started"] - len(turns),
        "actions_applied": applied,
        "repeats_of_an_action_stopped": routes["join"] + routes["report"] + routes["block"],
        "actions_approved": outcomes["approved"],
        "actions_changed": outcomes["overridden"] - refusals,
        "actions_refused": refusals,
        "actions_settled": events["effect_settled"],
    }
