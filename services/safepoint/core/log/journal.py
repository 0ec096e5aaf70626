"""What a run has done and been told: steps, effects, claims, proposals, signals and timers.

A writer applies its own records at once and hears of answers later, so an accepted answer may be applied after
chain records that follow it in the log. Every rule here gives the same journal in either order.
"""

from typing import Any

from pydantic import Field

from safepoint.core.engine.claims import UNDECIDED, ClaimEntry, facts_of, likeness
from safepoint.core.engine.effects import CallIdentity, EffectEntry, RecordedResult
from safepoint.core.log.records import EXTERNAL_KINDS, Content, Header, Kind, Outcome, Place, Record, StepCall, Tier
from safepoint.core.log.stored import Stored
from safepoint.core.state.values import Json, fingerprint

# The event of a doubt that opens a review because it blocks the run, and that the code may still resolve.
EFFECT_BLOCKS_RUN = "effect_blocks_run"


class RequestEntry(Stored):
    """A proposal or a handoff: something asked of a person."""

    id: str
    fingerprint: str  # Of the action, or of the queue.
    wording: str | None = None  # The fingerprint of a handoff's summary, or of the conclusion if there is no action.
    value: Any = None
    due: int | None = None
    outcome: Outcome | None = None
    reviewer: str | None = None
    note: str | None = None
    run_ended: bool = False  # If it has no outcome, it was withdrawn.
    place: Place | None = None
    passed: bool = True  # Of a handoff: false until an opening ends in good order, so a resume may yet come to it.


class Inbox(Stored):
    ids: set[str] = Field(default_factory=set)
    values: dict[int, Any] = Field(default_factory=dict)  # By order of arrival; those taken are gone.
    sent_at: dict[int, int] = Field(default_factory=dict)
    taken: int = 0
    waits_ended: int = 0


def claim_fingerprint(data: dict[str, Json]) -> str:
    return fingerprint({part: data[part] for part in ("value", "confidence", "evidence")})


def signal_timer(signal: str, waits_ended: int) -> str:
    return f"signal:{waits_ended}:{signal}"


class Journal(Stored):
    answers: int = 0  # How many have been applied.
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
    span_epoch: int = 0  # Rises when an unfinished step may have used up its span's id (sdk/run/tracing.py).

    @property
    def facts(self) -> dict[str, Json]:
        return facts_of(self.claims.values())

    @property
    def open_claims(self) -> dict[str, ClaimEntry]:
        """The latest claim on each field, if it waits for the gate or a person. Earlier ones are superseded."""
        latest = {claim.field: claim_id for claim_id, claim in self.claims.items()}
        return {each: self.claims[each] for each in latest.values() if self.claims[each].outcome in UNDECIDED}

    @property
    def facts_may_change(self) -> bool:
        return bool(self.open_claims) or any(claim.sampled for claim in self.claims.values())

    @property
    def state_version(self) -> int:
        return self.version or 1

    @property
    def open_effects(self) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.outcome is None]

    @property
    def interrupted_handoffs(self) -> list[str]:
        """The handoffs whose opening has not ended in good order, so that the next one may be its resume."""
        return [name for name, handoff in self.handoffs.items() if not handoff.passed]

    @property
    def unread_signals(self) -> dict[str, list[Json]]:
        """The values that no saved state has consumed, by signal and in order of arrival."""
        return {name: list(inbox.values.values()) for name, inbox in self.inboxes.items() if inbox.values}

    def effect_name(self, name: str) -> str:
        """Return the name under which the effect that the code calls `name` is recorded."""
        return self.effect_aliases.get(name, name)

    def dump(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)

    def apply(self, record: Record, content: Content) -> None:
        header = record.header
        if header.kind in EXTERNAL_KINDS:
            self.answers += 1
            self._answer(header, content.data)
            return
        if content.version is not None:
            self.version = content.version
        if content.steps:
            self.steps.update(content.steps)
        for signal, (taken, waits_ended) in (content.waits or {}).items():
            self._consume(signal, taken, waits_ended)
        self.step_calls.update(content.step_calls or {})
        self.wait_sites.update(content.wait_sites or ())
        for name in content.effects_seen or ():
            self.unseen_effects.pop(name, None)
        for name in content.handoffs_passed or ():
            self.handoffs[name].passed = True
        self._event(record, content.data, content.place)

    def _event(self, record: Record, data: Any, place: Place | None) -> None:
        header = record.header
        name = header.name or ""
        match header.kind:
            case Kind.CHECKPOINT if header.subject:
                self.effect_aliases[name] = data["effect"]
            case Kind.SUBMIT:
                self.input = data["input"]
            case Kind.INTENT if header.subject is None:
                self.effects[name] = EffectEntry(
                    id=record.id, arguments=fingerprint(data["arguments"]), key=data["key"], since=header.at
                )
                if "call" in data:
                    self.unseen_effects[name] = CallIdentity(function=data["function"], call=data["call"])
            case Kind.RESULT:
                self._record_result(name, header.outcome, RecordedResult.model_validate(data))
            case Kind.DOUBT if header.event == EFFECT_BLOCKS_RUN:
                self.effects[name].in_review = True
            case Kind.DOUBT if header.tier is Tier.SUPERVISOR_REVIEW:
                self.effects[name].held = True
            case Kind.CLAIM:
                self.claims[record.id] = ClaimEntry(
                    field=name,
                    value=data["value"],
                    fingerprint=claim_fingerprint(data),
                    must_be_reviewed=bool(data.get("holds")),
                    follows=data.get("follows", True),
                    place=place,
                )
            case Kind.PROPOSAL:
                action = data["action"]
                wording = fingerprint(data["conclusion"]) if action is None else None
                self.proposals[name] = RequestEntry(
                    id=record.id, fingerprint=fingerprint(action), wording=wording, value=action, due=header.due
                )
            case Kind.HANDOFF:
                self.handoffs[data["name"]] = RequestEntry(
                    id=record.id,
                    fingerprint=fingerprint(name),
                    wording=fingerprint(data["summary"]),
                    place=place,
                    passed=place is None,
                )
            case Kind.TIMER if header.due is not None:
                self.timers[data["timer"]] = header.due
            case Kind.FENCE | Kind.PARK if header.span or header.outcome in (Outcome.AWAITING_INPUT, Outcome.SLEEPING):
                self.span_epoch += 1
            case Kind.END:
                self.result = data["result"]
                for request in (*self.proposals.values(), *self.handoffs.values()) if header.withdraws else ():
                    request.run_ended = True
            case Kind.RETRY:
                self.result = None

    def _record_result(self, name: str, outcome: Outcome | None, result: RecordedResult) -> None:
        effect = self.effects[name]
        effect.outcome, effect.settled = outcome, False
        effect.value, effect.declared, effect.lost_types = result.value, result.declared, result.lost_types
        if outcome is Outcome.NOT_APPLIED:
            self.unseen_effects.pop(name, None)

    def _consume(self, signal: str, taken: int, waits_ended: int) -> None:
        inbox = self.inboxes.setdefault(signal, Inbox())
        for index in range(inbox.taken, taken):
            inbox.values.pop(index, None)
            inbox.sent_at.pop(index, None)
        for index in range(inbox.waits_ended, waits_ended):
            self.timers.pop(signal_timer(signal, index), None)
        inbox.taken, inbox.waits_ended = taken, waits_ended

    def _answer(self, header: Header, data: Any) -> None:
        if header.kind is Kind.SIGNAL:
            inbox = self.inboxes.setdefault(header.name or "", Inbox())
            if data["id"] not in inbox.ids:
                if len(inbox.ids) >= inbox.taken:
                    inbox.values[len(inbox.ids)], inbox.sent_at[len(inbox.ids)] = data["value"], header.at
                inbox.ids.add(data["id"])
        elif header.kind is Kind.VERDICT:
            claim = self.claims[header.subject or ""]
            claim.outcome, claim.reasons = header.outcome, data["reasons"]
            claim.policy, claim.sampled = data["policy"], bool(header.sample_rate)
        elif header.kind is Kind.DECISION and header.outcome is not Outcome.ESCALATED:
            self._decide(header, data)

    def _decide(self, header: Header, data: Any) -> None:
        corrected = header.outcome in (Outcome.OVERRIDDEN, Outcome.HANDED_BACK)
        if claim := self.claims.get(header.subject or ""):
            claim.outcome, claim.sampled = header.outcome, False
            if corrected:
                claim.value, claim.refused = data["value"], likeness(claim.value)
        for request in (*self.proposals.values(), *self.handoffs.values()):
            if request.id == header.subject:
                request.outcome, request.reviewer, request.note = header.outcome, header.actor, data["note"]
                if corrected:
                    request.value = data["value"]
        effect = self.effects.get(header.name or "")
        # What the effect itself returned outranks an operator's account of it.
        if effect is not None and effect.id == header.subject and (effect.outcome is None or effect.settled):
            effect.outcome, effect.value, effect.settled = header.outcome, data["value"], True
