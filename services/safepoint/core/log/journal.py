"""The journal: what a run has done and been told. It has the steps, effects, claims, requests, signals and timers.

A writer applies its own records at once and reads external records later. So an external record may be applied after
chain records that follow it in the log, and every rule here gives the same journal in either order.

A long run's snapshots leave its finished entries out (`offloading.py`). `view.whole_journal` has them all.
"""

from typing import Any

from pydantic import Field

from safepoint.core.limits import SOURCES_LISTED_MAX
from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body, read_body
from safepoint.core.log.conversation_entries import (
    ActionEntry,
    Cause,
    ConversationEntry,
    TurnChanges,
    TurnEntry,
    UnseenAction,
)
from safepoint.core.log.entries import (
    CallIdentity,
    ClaimEntry,
    EffectEntry,
    Inbox,
    JournalModel,
    LostType,
    RequestEntry,
)
from safepoint.core.log.facts import UNDECIDED, facts_of, likeness
from safepoint.core.log.offloaded import Key, Offloaded
from safepoint.core.log.records import (
    EXTERNAL_KINDS,
    FAILED_TURN,
    Content,
    Header,
    Kind,
    Outcome,
    Place,
    Record,
    StepCall,
)
from safepoint.core.state.values import Json, fingerprint, normalised

SLEEP_PREFIX = "sleep:"  # Of a sleep's timer.

_EXTERNAL_WITH_CONTENT = frozenset({Kind.SIGNAL, Kind.VERDICT, Kind.DECISION, Kind.INTERRUPT})
_ENDS_CALL = frozenset({Kind.RESULT, Kind.DOUBT})


def signal_timer(signal: str, waits_ended: int) -> str:
    return f"signal:{waits_ended}:{signal}"


def claim_fingerprint(value: Json, confidence: float, evidence: Json) -> str:
    return fingerprint({"value": value, "confidence": confidence, "evidence": evidence})


def arguments_fingerprint(arguments: Json) -> str:
    """Return what tells that two calls of a tool are equal. A model may write 49 for 49.0."""
    return fingerprint(normalised(arguments))


def in_turn(name: str, turn: int) -> str:
    """Return the journal's key for a proposal or a handoff of a conversation, whose names belong to one turn."""
    return f"{name}#turn-{turn}"


class Journal(JournalModel):
    answers: int = 0  # How many external records have been applied.
    version: int | None = None
    input: Any = None
    result: Any = None
    steps: set[str] = Field(default_factory=set)
    step_calls: dict[str, StepCall] = Field(default_factory=dict)
    effects: dict[str, EffectEntry] = Field(default_factory=dict)
    unseen_effects: dict[str, CallIdentity] = Field(default_factory=dict)  # No saved state has their outcome.
    effect_aliases: dict[str, str] = Field(default_factory=dict)  # Later names for the same call.
    claims: dict[str, ClaimEntry] = Field(default_factory=dict)  # By record id, oldest first.
    proposals: dict[str, RequestEntry] = Field(default_factory=dict)
    handoffs: dict[str, RequestEntry] = Field(default_factory=dict)
    inboxes: dict[str, Inbox] = Field(default_factory=dict)
    wait_sites: set[str] = Field(default_factory=set)
    timers: dict[str, int] = Field(default_factory=dict)
    sources: dict[str, str] = Field(
        default_factory=dict
    )  # The ids of the latest added ones, by digest. Not their text.
    source_bytes: int = 0
    span_epoch: int = 0  # Rises when an unfinished step may have used up its span's id (sdk/run/tracing.py).
    conversation: ConversationEntry | None = None
    offloaded: Offloaded | None = None

    @property
    def facts(self) -> dict[str, Json]:
        return facts_of(self.claims.values())

    @property
    def open_claims(self) -> dict[str, ClaimEntry]:
        """The latest claim on each field, if it waits for the gate or a person. Earlier claims are superseded."""
        latest = {claim.field: claim_id for claim_id, claim in self.claims.items()}
        return {each: self.claims[each] for each in latest.values() if self.claims[each].outcome in UNDECIDED}

    @property
    def unsettled_fields(self) -> set[str]:
        """The fields whose fact a verdict or a decision may yet change."""
        sampled = (claim for claim in self.claims.values() if claim.sampled)
        return {claim.field for claim in (*self.open_claims.values(), *sampled)}

    @property
    def state_version(self) -> int:
        return self.version or 1

    @property
    def open_effects(self) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.outcome is None]

    @property
    def unpassed_handoffs(self) -> list[str]:
        return [name for name, handoff in self.handoffs.items() if not handoff.passed]

    @property
    def unread_signals(self) -> dict[str, list[Json]]:
        """The values that no saved state has consumed, by signal and in order of arrival."""
        return {name: list(inbox.values.values()) for name, inbox in self.inboxes.items() if inbox.values}

    def effect_name(self, name: str) -> str:
        """Return the name under which the effect that the code calls `name` is recorded."""
        return self.effect_aliases.get(name, name)

    def has_offloaded(self, key: Key) -> bool:
        return (index := self.offloaded) is not None and (index.lists(key) or index.locate(key) is not None)

    def has_step(self, name: str) -> bool:
        return name in self.steps or self.has_offloaded(("step", name))

    def has_signal(self, signal: str, signal_id: str) -> bool:
        inbox = self.inboxes.get(signal)
        return inbox is not None and (signal_id in inbox.ids or self.has_offloaded(("signal", signal, signal_id)))

    def dump(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)

    def begin_opening(self) -> None:
        """Mark what earlier openings left unfinished. A fence does this, and so does an opening that needs no fence."""
        for effect in self.effects.values():
            if effect.outcome is None or effect.settled:
                effect.inherited = True
        for name in self.unpassed_handoffs:
            self.handoffs[name].interrupted = True
        for action in self.conversation.actions.values() if self.conversation else ():
            action.is_calling = False

    def apply(self, record: Record, content: Content) -> None:
        header = record.header
        if header.kind in EXTERNAL_KINDS:
            self.answers += 1
            if header.kind in _EXTERNAL_WITH_CONTENT:
                self._apply_external(record, content.data)
            return
        self._apply_progress(content)
        if self.conversation and header.kind is not Kind.FENCE:
            self.conversation.parked = None
        if header.kind is not Kind.CHECKPOINT or header.subject:
            self._apply_own(record, content.data, content.place)

    def _apply_progress(self, content: Content) -> None:
        self.version = content.version or self.version
        self.steps.update(content.steps or ())
        self.step_calls.update(content.step_calls or {})
        self.wait_sites.update(content.wait_sites or ())
        for signal, (taken, waits_ended) in (content.waits or {}).items():
            self._consume(signal, taken, waits_ended)
        for name in content.effects_seen or ():
            if self.unseen_effects.pop(name, None) and self.effects[name].is_offloaded:
                del self.effects[name]
        for name in content.handoffs_passed or ():
            self.handoffs[name].passed, self.handoffs[name].interrupted = True, False

    def _consume(self, signal: str, taken: int, waits_ended: int) -> None:
        inbox = self.inboxes.setdefault(signal, Inbox())
        for index in range(inbox.taken, taken):
            inbox.values.pop(index, None)
            inbox.sent_at.pop(index, None)
        for index in range(inbox.waits_ended, waits_ended):
            self.timers.pop(signal_timer(signal, index), None)
        inbox.taken, inbox.waits_ended = taken, waits_ended

    def _apply_own(self, record: Record, data: Json, place: Place | None) -> None:
        body = read_body(record.header, data)
        if self.conversation:
            self._apply_to_conversation(self.conversation, record.header, body)
        match body:
            case types.ConversationStarted():
                self._start_conversation(body, record.header.at)
            case types.ApprovalRequested():
                self.proposals[body.key] = RequestEntry(
                    id=record.id, fingerprint=fingerprint(body.action), value=body.action
                )
            case types.Submitted():
                self.input = body.input
            case types.Opened():
                self.begin_opening()
                if body.in_flight_until:
                    for name in self.open_effects:
                        self.effects[name].in_flight_until = body.in_flight_until
            case types.EffectStarted():
                arguments, since = fingerprint(body.arguments), record.header.at
                self.effects[body.effect] = EffectEntry(
                    id=record.id, arguments=arguments, key=body.key, since=since, is_model=body.is_model
                )
                if body.call is not None:
                    self.unseen_effects[body.effect] = CallIdentity(function=body.function, call=body.call)
            case types.EffectEnded():
                effect = self.effects[body.effect]
                effect.outcome, effect.settled, effect.inherited = body.outcome, False, False
                effect.value, effect.declared, effect.in_flight_until = body.value, body.declared, 0
                effect.lost_types = [LostType.model_validate(each) for each in body.lost_types or ()]
                if body.asked:
                    self._keep_asked(effect, body.asked)
                if body.outcome is Outcome.NOT_APPLIED:
                    self.unseen_effects.pop(body.effect, None)
            case types.EffectFailed() if body.asked:
                self._keep_asked(self.effects[body.effect], body.asked)
            case types.EffectJoined():
                self.effect_aliases[body.alias] = body.effect
            case types.EffectNeedsPerson():
                self.effects[body.effect].held = True
            case types.EffectBlocksRun():
                self.effects[body.effect].in_review = True
            case types.Claimed():
                self.claims[record.id] = ClaimEntry(
                    field=body.field,
                    value=body.value,
                    fingerprint=claim_fingerprint(body.value, body.confidence, body.evidence),
                    must_be_reviewed=bool(body.review_reasons),
                    follows=body.follows,
                    place=place,
                )
            case types.Proposed():
                wording = fingerprint(body.conclusion) if body.action is None else None
                self.proposals[body.key or body.name] = RequestEntry(
                    id=record.id, fingerprint=fingerprint(body.action), wording=wording, value=body.action, due=body.due
                )
            case types.ProposalWithdrawn():
                self.proposals[body.name].run_ended = True
            case types.HandedOff():
                queue, wording = fingerprint(body.queue), fingerprint(body.summary)
                self.handoffs[body.name] = RequestEntry(
                    id=record.id, fingerprint=queue, wording=wording, place=place, passed=place is None
                )
            case types.SourceAdded():
                self._add_source(body)
            case types.TimerSet():
                self.timers[body.timer] = body.due
            case types.Marker(span=str()) | types.Parked(outcome=Outcome.AWAITING_INPUT | Outcome.SLEEPING):
                self.span_epoch += 1
            case types.Ended():
                self.result = body.result
                for request in self._requests() if body.withdraws else ():
                    request.run_ended = True
            case types.Retried():
                self.result = None

    def _add_source(self, added: types.SourceAdded) -> None:
        self.source_bytes += len(added.text.encode())
        if not self.conversation:  # Its history has its sources.
            self.sources[added.digest] = added.id
            if len(self.sources) > SOURCES_LISTED_MAX:
                del self.sources[next(iter(self.sources))]

    def _start_conversation(self, started: types.ConversationStarted, at: int) -> None:
        self.conversation = ConversationEntry(active_at=at)
        for unseen in map(UnseenAction.model_validate, started.unseen):
            key = self.conversation.add_action(unseen.action)
            if not unseen.action.is_earlier_doubt:
                self.effects[key] = EffectEntry(
                    id="", arguments="", key="", since=at, outcome=Outcome.APPLIED, value=unseen.value
                )

    def _apply_to_conversation(self, conversation: ConversationEntry, header: Header, body: Body) -> None:
        turn = conversation.turn
        if turn and header.kind is Kind.CALL and header.span:
            turn.call_spans.append(header.span)
        match body:
            case types.TurnStarted():
                turn = conversation.turn = turn or TurnEntry(attempts=0, began=header.at)
                turn.attempts, turn.is_stopped = body.attempt, False
                turn.cause = None if body.cause is None else Cause.model_validate(body.cause)
            case types.ToolCalled(route="make" | "ask"):
                equal, at = arguments_fingerprint(body.arguments), header.at
                conversation.add_action(
                    ActionEntry(
                        tool=body.tool,
                        arguments=body.arguments,
                        fingerprint=equal,
                        since=at,
                        turn=body.turn,
                        needs_turn=body.needs_turn,
                    )
                )
            case types.EffectStarted() | types.EffectRetried() if action := conversation.actions.get(body.effect):
                action.calls, action.called_at, action.is_calling = action.calls + 1, header.at, True
            case _ if header.kind in _ENDS_CALL and (action := conversation.actions.get(header.name or "")):
                action.is_calling = False
            case types.TurnEnded():
                self._end_turn(conversation, body)
            case types.Parked():
                conversation.parked = body.seen, body.due
                if turn:
                    turn.stops, turn.is_stopped = turn.stops + 1, True
                if body.outcome is Outcome.INTERRUPTED and turn:  # It was not the handler's fault.
                    turn.attempts -= 1

    def _end_turn(self, conversation: ConversationEntry, ended: types.TurnEnded) -> None:
        changes = TurnChanges.model_validate(ended.changes or {})
        conversation.turn, conversation.turns = None, ended.turn
        conversation.active_at = ended.ended_at
        conversation.awaited_claims, conversation.timers = changes.awaited_claims, changes.timers
        conversation.answered += ended.message_id is not None
        conversation.finish = changes.finish or (None if ended.message_id else conversation.finish)
        conversation.parked = None if ended.seen is None else (ended.seen, ended.due)
        for key, status in changes.seen.items():
            conversation.actions[key].seen = status
        for key, status in changes.announced.items():
            conversation.actions[key].announced = status
        for key in changes.taken_in:
            self.effects[key].asked = None
        if changes.signal is not None:
            self._consume(changes.signal, self.inboxes.get(changes.signal, Inbox()).taken + 1, 0)
        leaving: list[tuple[dict[str, Any], list[str]]] = [
            (conversation.actions, changes.actions),
            (self.effects, changes.actions),
            (self.proposals, changes.actions + changes.proposals),
            (self.handoffs, changes.handoffs),
            (self.claims, changes.claims),
        ]
        for entries, keys in leaving:
            for key in keys:
                entries.pop(key, None)
        for key, request in (*self.proposals.items(), *self.handoffs.items()) if ended.withdraws else ():
            request.run_ended = key not in conversation.actions and not key.startswith(f"{FAILED_TURN}#")

    def _keep_asked(self, effect: EffectEntry, asked: dict[str, Json]) -> None:
        """Keep a tool's requests for a turn. Its timers are set now, as no turn may come before they are due."""
        effect.asked = asked
        if self.conversation and (timers := asked.get("timers")):
            merged = self.conversation.timers | timers
            self.conversation.timers = {name: due for name, due in merged.items() if due is not None}

    def _apply_external(self, record: Record, data: Json) -> None:
        match body := read_body(record.header, data):
            case types.EndRequested() if self.conversation:
                self.conversation.left_after = max(body.seen, self.conversation.left_after or 0)
            case types.Signalled():
                inbox = self.inboxes.setdefault(body.signal, Inbox())
                if not self.has_signal(body.signal, body.id):
                    if (index := inbox.arrived) >= inbox.taken:
                        inbox.values[index], inbox.sent_at[index] = body.value, record.header.at
                    inbox.ids.add(body.id)
            case types.Judged() if claim := self.claims.get(body.claim_id):  # A turn's end may have dropped it.
                claim.outcome, claim.reasons = body.outcome, body.reasons
                claim.policy, claim.sampled = body.policy, bool(body.sample_rate)
                claim.threshold, claim.threshold_id = body.threshold, body.threshold_id
                claim.reviews_needed = body.reviews_needed
            case types.Decided() if body.outcome is not Outcome.ESCALATED:
                self._apply_decision(body)

    def _apply_decision(self, decision: types.Decided) -> None:
        has_value = decision.outcome in (Outcome.OVERRIDDEN, Outcome.HANDED_BACK)
        if claim := self.claims.get(decision.review_id):
            claim.outcome, claim.sampled = decision.outcome, False
            if has_value:
                claim.value, claim.refused = decision.value, likeness(claim.value)
        for request in self._requests():
            if request.id == decision.review_id:
                request.outcome, request.reviewer, request.note = decision.outcome, decision.actor, decision.note
                request.value = decision.value if has_value else request.value
        effect = self.effects.get(decision.name or "")
        # The effect's own result outranks a person's account of it.
        if effect is not None and effect.id == decision.review_id and (effect.outcome is None or effect.settled):
            effect.outcome, effect.value, effect.settled = decision.outcome, decision.value, True

    def _requests(self) -> list[RequestEntry]:
        return [*self.proposals.values(), *self.handoffs.values()]
