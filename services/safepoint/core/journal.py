"""What a run has done and been told: steps, effects, claims, proposals, signals and timers.

A writer applies its own records at once and hears of answers later, so an accepted answer may be applied after
chain records that follow it in the log. Every rule here gives the same journal in either order.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from safepoint.core.records import ANSWERS, Content, Header, Kind, Outcome, Record, Tier
from safepoint.core.state.values import Json, fingerprint

# In place of a fingerprint, for a result that a fork was given.
ANY_ARGUMENTS = "*"


class _Stored(BaseModel):
    # What a later release has added would otherwise be left out of this one's next snapshot.
    model_config = ConfigDict(extra="forbid")


class EffectEntry(_Stored):
    id: str  # Of the first intent.
    arguments: str  # Their fingerprint.
    key: str
    since: int
    held: bool = False
    outcome: Outcome | None = None
    value: Any = None


class ClaimEntry(_Stored):
    field: str
    value: Any
    fingerprint: str
    outcome: Outcome | None = None
    reasons: list[str] = Field(default_factory=list)
    policy: str | None = None
    sampled: bool = False  # Committed, and still to be checked by a person.


class RequestEntry(_Stored):
    """A proposal or a handoff: something asked of a person."""

    id: str
    fingerprint: str
    value: Any = None
    due: int | None = None
    outcome: Outcome | None = None
    reviewer: str | None = None
    note: str | None = None


class Inbox(_Stored):
    ids: set[str] = Field(default_factory=set)
    values: dict[int, Any] = Field(default_factory=dict)  # By order of arrival; those taken are gone.
    sent_at: dict[int, int] = Field(default_factory=dict)
    taken: int = 0
    waits_ended: int = 0


_FACTS = frozenset({Outcome.COMMITTED, Outcome.APPROVED, Outcome.OVERRIDDEN})


def signal_timer(signal: str, waits_ended: int) -> str:
    return f"signal:{waits_ended}:{signal}"


class Journal(_Stored):
    answers: int = 0  # How many have been applied.
    version: int | None = None
    input: Any = None
    result: Any = None
    steps: set[str] = Field(default_factory=set)
    effects: dict[str, EffectEntry] = Field(default_factory=dict)
    claims: dict[str, ClaimEntry] = Field(default_factory=dict)  # By record id, oldest first.
    proposals: dict[str, RequestEntry] = Field(default_factory=dict)
    handoffs: dict[str, RequestEntry] = Field(default_factory=dict)
    inboxes: dict[str, Inbox] = Field(default_factory=dict)
    timers: dict[str, int] = Field(default_factory=dict)
    span_epoch: int = 0  # Rises when an unfinished step may have used up its span's id (sdk/running/tracing.py).

    @property
    def facts(self) -> dict[str, Json]:
        return {claim.field: claim.value for claim in self.claims.values() if claim.outcome in _FACTS}

    @property
    def open_claims(self) -> dict[str, ClaimEntry]:
        """The latest claim on each field, if it waits for the gate or a person. Earlier ones are superseded."""
        latest = {claim.field: claim_id for claim_id, claim in self.claims.items()}
        waiting = (None, Outcome.QUEUED_FOR_REVIEW)
        return {each: self.claims[each] for each in latest.values() if self.claims[each].outcome in waiting}

    @property
    def facts_may_change(self) -> bool:
        return bool(self.open_claims) or any(claim.sampled for claim in self.claims.values())

    @property
    def state_version(self) -> int:
        return self.version or 1

    @property
    def open_effects(self) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.outcome is None]

    def dump(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)

    def apply(self, record: Record, content: Content) -> None:
        header = record.header
        if header.kind in ANSWERS:
            self.answers += 1
            self._answer(header, content.data)
            return
        if content.version is not None:
            self.version = content.version
        if content.steps:
            self.steps.update(content.steps)
        for signal, (taken, waits_ended) in (content.waits or {}).items():
            self._consume(signal, taken, waits_ended)
        if header.kind is not Kind.CHECKPOINT:
            self._event(record, content.data)

    def _event(self, record: Record, data: Any) -> None:
        header = record.header
        name = header.name or ""
        match header.kind:
            case Kind.SUBMIT:
                self.input = data["input"]
            case Kind.INTENT if header.subject is None:
                self.effects[name] = EffectEntry(
                    id=record.id, arguments=fingerprint(data["arguments"]), key=data["key"], since=header.at
                )
            case Kind.RESULT:
                self.effects[name].outcome, self.effects[name].value = header.outcome, data["value"]
            case Kind.DOUBT if header.tier is Tier.SUPERVISOR_REVIEW:
                self.effects[name].held = True
            case Kind.CLAIM:
                self.claims[record.id] = ClaimEntry(field=name, value=data["value"], fingerprint=fingerprint(data))
            case Kind.PROPOSAL:
                self.proposals[name] = RequestEntry(
                    id=record.id, fingerprint=fingerprint(data["action"]), value=data["action"], due=header.due
                )
            case Kind.HANDOFF:
                self.handoffs[data["name"]] = RequestEntry(id=record.id, fingerprint=fingerprint(name))
            case Kind.TIMER if header.due is not None:
                self.timers[data["timer"]] = header.due
            case Kind.FENCE | Kind.PARK if header.span or header.outcome in (Outcome.AWAITING_INPUT, Outcome.SLEEPING):
                self.span_epoch += 1
            case Kind.END:
                self.result = data["result"]
            case Kind.RETRY:
                self.result = None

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
                claim.value = data["value"]
        for request in (*self.proposals.values(), *self.handoffs.values()):
            if request.id == header.subject:
                request.outcome, request.reviewer, request.note = header.outcome, header.actor, data["note"]
                if corrected:
                    request.value = data["value"]
        effect = self.effects.get(header.name or "")
        # What the effect itself returned outranks an operator's account of it.
        if effect is not None and effect.id == header.subject and effect.outcome is None:
            effect.outcome, effect.value = header.outcome, data["value"]
