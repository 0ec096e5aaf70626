"""Turns a run's records into the items of its story, in log order.

A conversation's messages, replies and model calls are most of a long run. They are placed by their headers alone, and
only those on the page are ever decoded.
"""

from collections.abc import Iterable

from safepoint.apps.console.story.items import Call, Item, Note, Question, Said, Tone
from safepoint.core.chat.chat_forms import Answer, Request, Words, parsed
from safepoint.core.chat.state_chat import StateChat
from safepoint.core.chat.thread_state import has_next_node, is_a_thread
from safepoint.core.conversation.results import as_text
from safepoint.core.conversation.tool_results import shown_part
from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body, read_body
from safepoint.core.log.codec import content_of
from safepoint.core.log.outcome_words import outcome_of
from safepoint.core.log.records import EXTERNAL_KINDS, FAILED_TURN, Content, Header, Kind, Outcome, Record, Tier
from safepoint.core.state.patch import apply_patch
from safepoint.core.state.values import Json

_NOT_MADE = {
    "join": "was asked for again, and was not done a second time.",
    "report": "was asked for again, and was not done: the agent was first told how the earlier call went.",
    "block": "was asked for again, and was not done, as an earlier call is in doubt.",
}
_DECISIONS = {
    "approved": "approved",
    "overridden": "overrode",
    "refused": "refused",
    "escalated": "escalated",
    "handed_back": "handed the case back from",
}
_SETTLEMENTS = {"applied": "went through.", "not_applied": "did not happen.", "rejected": "was rejected."}
_ENDINGS = {"idle": "The conversation ended after a silence.", "left": "The conversation ended, as the customer left."}
# After these checkpoints a graph goes straight on to its next node, if it has one.
_MID_GRAPH = ("graph_invoked", "node_completed")
_SILENT_EVENTS = frozenset({"state_saved", "node_wrote", "graph_invoked", "state_updated"})


class Narration:
    def __init__(self, records: Iterable[Record], *, is_conversation: bool) -> None:
        self.items: list[Item] = []
        self.conversation_id: str | None = None
        self.crashes = 0
        self._is_conversation = is_conversation
        self._state: Json = None
        self._chat = StateChat()
        self._unanswered_calls: list[tuple[str | None, Call]] = []  # Of the state's messages, with their ids.
        self._actions: dict[str, Call] = {}  # By effect.
        self._running: set[str] = set()
        self._reviews: dict[str, Call | Question] = {}  # By id.
        self._latest_claims: dict[str, Question] = {}
        self._last: Header | None = None  # Of the chain.
        self._at = 0
        self._turn_start = 0
        self._waiting: list[int] = []  # The index of each unanswered message.
        self._in_turn = self._crash_told = self._is_parked = self._is_adopted = False
        self._reply: tuple[int, Said] | None = None  # The last, with its turn.
        self._interruption: types.Interrupted | None = None
        for record in records:
            self._add(record)

    def _add(self, record: Record) -> None:
        header = record.header
        self._at = header.at
        if header.kind is Kind.MESSAGE:
            self._waiting.append(len(self.items))
            self.items.append(Said(at=header.at, speaker="customer", record=record))
        elif header.kind is Kind.TURN:
            (self._end_turn if header.outcome else self._start_turn)(record)
        elif header.kind is Kind.FENCE:
            self._open(record)
        elif header.event != "call_ended" or header.kind is not Kind.CALL:
            content = content_of(record)
            if not self._is_conversation and header.kind not in EXTERNAL_KINDS:
                self._follow_state(content)
            body = read_body(header, content.data)
            for tell in (self._tell_of_calls, self._tell_of_reviews, self._tell_of_run):
                tell(record, body)
        if header.kind not in EXTERNAL_KINDS and header.kind is not Kind.FENCE:
            self._last, self._is_parked = header, header.kind is Kind.PARK

    def _note(self, tone: Tone, words: str, name: str | None = None, rest: str = "", **fields: Json) -> None:
        self.items.append(Note(at=self._at, tone=tone, words=words, name=name, rest=rest, **fields))

    # --- Turns, wake-ups and crashes ---

    def _start_turn(self, record: Record) -> None:
        if record.header.error and not self._crash_told:
            self._tell_of_crash()
        if not self._in_turn:
            self._turn_start = self._waiting[0] if self._waiting else len(self.items)
            cause = {} if self._waiting else content_of(record).data.get("cause") or {}
            if cause.get("type") == "timer":
                self._note("quiet", "The agent woke up for its timer", cause["name"], is_step=True)
        self._in_turn, self._crash_told = True, False

    def _end_turn(self, record: Record) -> None:
        header = record.header
        del self._waiting[: header.subject is not None]
        self._in_turn = False
        if header.outcome is Outcome.FAILED:
            self._note("crash", "The agent could not answer.", text=content_of(record).data.get("error") or "")
            return
        reply = Said(at=header.at, speaker="agent", record=record, is_cut_off=header.outcome is Outcome.INTERRUPTED)
        self.items.append(reply)
        self._reply, early, self._interruption = (header.turn or 0, reply), self._interruption, None
        if early and not reply.is_cut_off:  # The turn's owner had not read it.
            self._interrupt(early)

    def _interrupt(self, interruption: types.Interrupted) -> None:
        turn, reply = self._reply or (0, None)
        if interruption.turn > turn:
            self._interruption = interruption
        elif reply and interruption.turn == turn and interruption.heard is not None:
            reply.is_cut_off, reply.heard = True, interruption.heard

    def _open(self, record: Record) -> None:
        """Tell a crash from a wake-up: after a crash, the last owner has left work in hand and has not parked."""
        header = record.header
        if header.subject:
            if header.error and header.name:
                self._note("warn", "A step failed:", header.name, is_step=True)
            return
        if header.event == "run_resumed":
            last = self._last
            in_a_graph = last and last.event in _MID_GRAPH and not last.outcome and is_a_thread(self._state)
            in_hand = self._in_turn if self._is_conversation else self._is_adopted
            if not (self._is_conversation or is_a_thread(self._state)):  # Their hosts keep a lease while idle.
                in_hand = in_hand or _follows_a_death(record)
            if not self._is_parked and (self._running or in_hand or (in_a_graph and has_next_node(self._state))):
                self._tell_of_crash()
            elif not self._is_conversation and not is_a_thread(self._state):
                has_slept = self._is_parked and last and last.outcome in (Outcome.SLEEPING, Outcome.AWAITING_INPUT)
                self._note("quiet", "The agent woke up." if has_slept else "The agent took the run up again.")
        for name in self._running:
            self._actions[name].status = "in_doubt"
        self._running.clear()
        self._is_parked, self._is_adopted = False, header.outcome is Outcome.ADOPTED

    def _tell_of_crash(self) -> None:
        names = ", ".join(sorted(self._actions[each].name for each in self._running))
        if names:
            self._note("crash", "The agent crashed during", names, "and another agent took over.")
        else:
            self._note("crash", "The agent crashed, and another agent took over from the last saved point.")
        self.crashes += 1
        self._crash_told = self._is_conversation and self._in_turn

    # --- Messages in the state ---

    def _follow_state(self, content: Content) -> None:
        if content.snapshot is not None:
            self._state = content.snapshot.state
        elif content.patch:
            self._state = apply_patch(self._state, content.patch)
        else:
            return
        for parts, replaces_last in self._chat.changes(self._state):
            for part in parts:
                if isinstance(part, Words):
                    self._add_words(part, replaces_last)
                elif isinstance(part, Request):
                    self._add_request(part)
                else:
                    self._add_answer(part)

    def _add_words(self, words: Words, replaces_last: bool) -> None:
        last = next((each for each in reversed(self.items) if isinstance(each, Said)), None) if replaces_last else None
        if last and last.speaker == words.speaker and words.text.startswith(last.text):  # It was being streamed.
            last.text = words.text
            return
        if words.speaker == "customer":
            self._turn_start = len(self.items)
        self.items.append(Said(at=self._at, speaker=words.speaker, text=words.text))

    def _add_request(self, request: Request) -> None:
        call = Call(at=self._at, name=request.tool, role="tool", status="unanswered", arguments=request.arguments)
        self._unanswered_calls.append((request.id, call))
        self.items.append(call)

    def _add_answer(self, answer: Answer) -> None:
        for index, (call_id, call) in enumerate(self._unanswered_calls):
            if answer.id in (call_id, None):
                del self._unanswered_calls[index]
                if call.role == "tool":  # Otherwise its effect has told how it went.
                    call.status, call.result = "failed" if answer.is_error else "returned", answer.value
                return

    # --- Tools and effects ---

    def _tell_of_calls(self, record: Record, body: Body) -> None:
        match body:
            case types.ToolCalled():
                self._add_tool_call(body)
            case types.EffectStarted():
                self._start_effect(record.id, body)
            case types.EffectRetried() if call := self._actions.get(body.effect):
                self._retry(call, body.effect, call.key)
            case types.EffectEnded() if call := self._actions.get(body.effect):
                self._running.discard(body.effect)
                call.status, call.result = body.outcome.value, _shown(body.value)
                if body.event == "effect_looked_up":
                    self._note(
                        "plain", "The agent asked the provider, and found that", call.name, _SETTLEMENTS[call.status]
                    )
                elif (call.tries > 1 or call.decided_by) and body.event != "effect_settled":
                    self._note("plain", "", call.name, _SETTLEMENTS[call.status])
            case types.EffectFailed() if call := self._actions.get(body.effect):
                self._running.discard(body.effect)
                if not call.settled_by:
                    call.status = "in_doubt"
                error = "" if body.error is None else as_text(body.error)
                self._note("warn", "", call.name, "got no clear answer from the provider.", text=error)
            case types.EffectNeedsPerson() | types.EffectBlocksRun() if call := self._actions.get(body.effect):
                self._running.discard(body.effect)
                call.status = "in_doubt"
                self._note("warn", "A person was asked to find out whether", call.name, "went through.")
            case types.EffectJoined() if call := self._actions.get(body.effect):
                self._note("quiet", "", call.name, _NOT_MADE["join"])

    def _add_tool_call(self, called: types.ToolCalled) -> None:
        if called.preface:
            self.items.append(Said(at=self._at, speaker="agent", text=called.preface))
        if called.route in _NOT_MADE:
            self._note("quiet", "", called.tool, _NOT_MADE[called.route])
        elif called.route != "resume":
            call = Call(at=self._at, name=called.tool, role="action", status="not_started", arguments=called.arguments)
            call.turn_start = self._turn_start
            if called.result is not None:
                call.role, call.status, call.result = "look_up", "returned", _shown(called.result.get("value"))
            elif called.route in ("make", "ask"):
                call.effect = called.action
                self._actions[called.action or ""] = call
            else:
                call.status, call.result = "not_applied", called.reason
                if called.outcome is not Outcome.BLOCKED:
                    call.role, call.status = "look_up", "failed"
            self.items.append(call)

    def _start_effect(self, intent: str, started: types.EffectStarted) -> None:
        call = self._actions.get(started.effect) or self._asked_for(started.effect)
        if call is None:
            call = Call(at=self._at, name=started.effect, role="action", status="", arguments=_given(started.arguments))
            self.items.append(call)
        call.role, call.effect, call.intent = "model" if started.is_model else "action", started.effect, intent
        self._actions[started.effect] = self._reviews[intent] = call
        if call.tries:
            self._retry(call, started.effect, started.key)
        else:
            call.key, call.tries, call.status = started.key, 1, "running"
            self._running.add(started.effect)

    def _asked_for(self, effect: str) -> Call | None:
        """Return the unanswered call in the state's messages whose tool makes this effect, going by their names."""
        calls = [(call_id, call) for call_id, call in self._unanswered_calls if call.role == "tool"]
        by_id = (call for call_id, call in calls if call_id and effect.endswith(call_id))
        by_name = [call for _, call in calls if effect.startswith(call.name)]
        return next(by_id, by_name[0] if len(by_name) == 1 else None)

    def _retry(self, call: Call, effect: str, key: str | None) -> None:
        rest = "again with the same key, so that the provider does it only once."
        self._note("plain", "The agent sent", call.name, rest if key == call.key else "again, with a new key.")
        call.key, call.tries, call.status, call.settled_by = key, call.tries + 1, "running", None
        self._running.add(effect)

    # --- Claims, proposals, handoffs and their answers ---

    def _tell_of_reviews(self, record: Record, body: Body) -> None:
        match body:
            case types.ApprovalRequested() if call := self._actions.get(body.key):
                call.review, call.status, self._reviews[record.id] = record.id, "awaiting_approval", call
            case types.Claimed():
                earlier = self._latest_claims.get(body.field)
                if earlier and earlier.status in ("at_the_gate", "open"):
                    earlier.status = "superseded"
                if earlier and self._in_turn and not earlier.decided_by:
                    earlier.is_repeated = (earlier.turn_start, earlier.value) == (self._turn_start, body.value)
                self._latest_claims[body.field] = self._ask(record, "claim", body.field, value=body.value)
                self._latest_claims[body.field].status = "at_the_gate"
            case types.Proposed():
                self._ask(record, "proposal", body.name, text=as_text(body.conclusion), value=body.action)
            case types.HandedOff():
                self._ask(record, "handoff", body.queue, text="" if body.queue == FAILED_TURN else body.summary)
            case types.Saved(tier=Tier.SUPERVISOR_REVIEW) | types.SignalsUnread():
                self._ask(record, "checkpoint", record.header.name or record.header.event)
            case types.Judged() if claim := self._reviews.get(body.claim_id):
                claim.status = "open" if body.outcome is Outcome.QUEUED_FOR_REVIEW else body.outcome.value
            case types.Decided() if subject := self._reviews.get(body.review_id):
                self._decide(subject, outcome_of(record) or "", body)

    def _ask(self, record: Record, kind: Json, name: str, **fields: Json) -> Question:
        question = Question(at=self._at, id=record.id, kind=kind, name=name, status="open", **fields)
        question.turn_start, self._reviews[record.id] = self._turn_start, question
        self.items.append(question)
        return question

    def _decide(self, subject: Call | Question, outcome: str, decided: types.Decided) -> None:
        fields = {"who": decided.actor, "text": decided.note or "", "value": decided.value, "about": decided.review_id}
        if outcome == "expired":
            self._note("warn", "Nobody decided on", subject.name, "in time.")
        elif outcome in _SETTLEMENTS:
            fields["who"] = decided.actor or "An operator"
            self._note("person", "found that", subject.name, _SETTLEMENTS[outcome], **fields)
        else:
            self._note("person", _DECISIONS[outcome], subject.name, **fields)
        if outcome == "escalated":
            return
        if isinstance(subject, Question):
            subject.status, subject.decided_by, subject.decided_value = outcome, decided.actor, decided.value
        elif outcome in _SETTLEMENTS:
            subject.status, subject.result, subject.settled_by = outcome, decided.value, fields["who"]
            self._running.discard(subject.effect or "")
        else:
            subject.decision, subject.decided_by = outcome, decided.actor
            subject.status = "not_started" if outcome in ("approved", "overridden") else outcome
            subject.arguments = decided.value if outcome == "overridden" else subject.arguments

    # --- The run's own course ---

    def _tell_of_run(self, record: Record, body: Body) -> None:
        match body:
            case types.ConversationStarted():
                self.conversation_id = body.conversation_id
            case types.Submitted():
                self._note("plain", "The run was started for the agent", body.agent, value=body.input)
            case types.Forked():
                self._note("plain", "This run was copied from", body.run, "at this point.")
            case types.Saved() if body.tier is not Tier.SUPERVISOR_REVIEW:
                self._tell_of_checkpoint(body)
            case types.Parked(outcome=Outcome.CRASHED):
                self._note("crash", "The agent failed with an error.", text=body.error or "")
            case types.Parked(outcome=Outcome.INTERRUPTED):
                self._note("quiet", "The agent was stopped in good order, and left the run to another.")
            case types.Parked() if not self._is_conversation:
                is_asleep = body.outcome is Outcome.SLEEPING
                self._note(
                    "quiet", "The agent went to sleep." if is_asleep else "The agent began to wait for an answer."
                )
            case types.Interrupted():
                self._interrupt(body)
            case types.EndRequested():
                self._note("quiet", "The customer left.")
            case types.Signalled():
                self._note("plain", "A signal arrived:", body.signal, value=body.value, is_step=True)
            case types.Retried():
                self._note("person", "gave the failed run back to the agent.", who=body.actor or "An operator")
            case types.Canceled():
                who = body.actor or "An operator"
                self._note("person", "canceled the run.", who=who, text=body.reason or "", is_end=True)
            case types.Ended():
                tone: Tone = "crash" if body.outcome is Outcome.FAILED else "good"
                named = f", with the outcome “{body.cause}”" if body.cause else ""
                words = _ENDINGS.get(body.cause or "", f"The run {body.outcome}{named}.")
                self._note(tone, words, text=body.summary or "", value=body.result, is_end=True)
            case types.Forwarded():
                self._note("quiet", "Unanswered messages passed from one run of the conversation to the next.")

    def _tell_of_checkpoint(self, saved: types.Saved) -> None:
        if saved.event == "node_failed":
            self._note("crash", "The agent failed with an error in", saved.step or "a step", is_step=True)
        elif saved.event == "customer_identified":
            self._note("quiet", "The customer was identified.")
        elif saved.event == "graph_interrupted":
            self._note("quiet", "The agent began to wait for an answer.")
        elif saved.event == "node_completed" and (self._chat.has_messages or saved.step in (None, "__start__")):
            return
        elif saved.event not in _SILENT_EVENTS:
            tone: Tone = "quiet" if self._is_conversation or self._chat.has_messages else "plain"
            self._note(tone, "Step:", saved.step or saved.event, is_step=True)


def _follows_a_death(fence: Record) -> bool:
    opened = read_body(fence.header, content_of(fence).data)
    return isinstance(opened, types.Opened) and opened.in_flight_until is not None


def _shown(result: Json) -> Json:
    return parsed(shown_part(result))


def _given(arguments: Json) -> Json:
    """Return an effect's arguments without the wrapping that keeps positional and named ones apart."""
    if not isinstance(arguments, dict) or not arguments.keys() <= {"args", "kwargs"}:
        return arguments
    positional, named = arguments.get("args") or [], arguments.get("kwargs") or {}
    if not isinstance(positional, list) or not isinstance(named, dict):
        return arguments
    if len(positional) == 1 and not named:
        return positional[0]
    return {f"argument {number}": each for number, each in enumerate(positional, 1)} | named
