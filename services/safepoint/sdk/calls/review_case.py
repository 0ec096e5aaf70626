"""One review as its run's records tell it, and what a given reviewer is shown of it."""

from typing import Any

from safepoint.core.conversation.evidence import conversation_evidence
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.fold import accept
from safepoint.core.log.head import Head, Stage, Subject
from safepoint.core.log.outcome_words import outcome_of
from safepoint.core.log.records import Evidence, Kind, Outcome, Record
from safepoint.core.log.view import data_of, view_of
from safepoint.core.names import RunRef, find_person
from safepoint.core.policy.reviewing import escalators
from safepoint.core.policy.withholding import (
    WITHHELD,
    Timing,
    Withholding,
    is_expired,
    reviews_to_assess_first,
    unassessed,
)
from safepoint.core.state.shapes import Shape, shape_for
from safepoint.core.state.values import thaw
from safepoint.core.times import to_datetime
from safepoint.sdk.calls.inspection import effects_of
from safepoint.sdk.calls.reports import ReviewDetails, ReviewEvent

# Fields of a record's data that only the SDK and the gate read.
INTERNAL_FIELDS = frozenset(
    {"checks", "is_model", "rule", "review_reasons", "follows", "function", "call", "result_schema", "action_schema"}
)
# What the agent's code or a provider wrote about an effect.
_AGENTS_PARTS = ("arguments", "result", "error")


class ReviewCase:
    """A review, read from a cursor that has its whole run. Its properties change as the cursor advances."""

    def __init__(self, ref: RunRef, cursor: ReadCursor, review_id: str) -> None:
        self.ref, self.cursor, self.id = ref, cursor, review_id

    @property
    def subject(self) -> Subject:
        if is_open := self.cursor.head.subjects.get(self.id):
            return is_open
        head, found = Head(), []
        for entry in self.cursor.entries:
            found += [each for each in accept(head, entry.record) if each.id == self.id]
        return found[-1]

    @property
    def record(self) -> Record:
        return next(entry.record for entry in self.cursor.entries if entry.record.id == self.id)

    @property
    def escalated_by(self) -> list[str]:
        return escalators(self.cursor.entries, self.id)

    def answers(self, *kinds: Kind) -> list[Record]:
        records = (entry.record for entry in self.cursor.entries)
        return [each for each in records if each.header.subject == self.id and each.header.kind in kinds]

    def status(self, now: int) -> str:
        status = _status_of(self.subject, now)
        return outcome_of(self.answers(Kind.DECISION)[-1]) or status if status == Outcome.OVERRIDDEN else status

    @property
    def shape(self) -> Shape | None:
        """The JSON Schema for an override of a proposal, or for an effect's result. None if any value will do."""
        data, subject = data_of(self.record), self.subject
        if subject.kind is Kind.INTENT:
            return data.get("result_schema") or None
        if subject.kind is not Kind.PROPOSAL:
            return None
        return shape_for(data.get("action_schema"), data["action"]) or None

    def _conversation(self, reviewer: str | None, now: int) -> list[Evidence]:
        approvals = {each.id for each in unassessed(self.cursor.head, reviewer, now) if each.outlasts_finish}
        return conversation_evidence((entry.record for entry in self.cursor.entries), self.id, approvals)

    def details_for(self, reviewer: str | None, now: int) -> ReviewDetails:
        """Return the review without whatever is withheld from this reviewer."""
        subject, head, shape = self.subject, self.cursor.head, self.shape
        details = data_of(self.record) or {"attributes": self.record.header.attributes or {}}
        evidence, checks = details.pop("evidence", []), details.get("checks")
        events = list(map(_event, self.answers(Kind.ASSESSMENT, Kind.DECISION)))
        if head.conversation and subject.kind is Kind.PROPOSAL:
            del details["key"]
        if subject.outlasts_finish:
            evidence = self._conversation(reviewer, now)
        for verdict in self.answers(Kind.VERDICT):
            details |= {name: data_of(verdict).get(name) for name in ("reasons", "policy")}
            if checks and not (data_of(verdict).get("rule") or {}).get("verify_excerpts", True):
                checks = [each if each["found"] else None for each in checks]  # The sources live elsewhere.
        for doubt in self.answers(Kind.DOUBT):
            details |= data_of(doubt) or {}
        if self.id in head.unused_settlements:
            details["correctable"] = True
        if subject.kind is Kind.HANDOFF:
            details |= self._present_case()
        if subject.kind in (Kind.HANDOFF, Kind.INTENT):  # A run waits on these, so they lose only what they must.
            withholding = Withholding.of(head, (entry.record for entry in self.cursor.entries), reviewer, now)
            whole = details, events
            details, events = _shown(details, withholding), [_event_shown(e, withholding, reviewer) for e in events]
            assess_first = [] if (details, events) == whole else list(withholding.subjects)
        elif assess_first := reviews_to_assess_first(subject, head, reviewer, now):
            details, events, shape = {}, [], None
        return ReviewDetails(
            **summarize(self.ref, subject, now) | {"status": self.status(now)},
            customer=head.customer,
            agent=head.agent,
            escalated_by=self.escalated_by,
            evidence=evidence,
            checks=checks or [None] * len(evidence),
            evidence_is_transcript=subject.outlasts_finish,
            withheld=bool(assess_first),
            assess_first=assess_first,
            details={name: value for name, value in details.items() if name not in INTERNAL_FIELDS},
            shape=shape,
            events=events,
        )

    def _present_case(self) -> dict[str, Any]:
        """Return the parts of a handoff's briefing that go on changing after the agent has written it."""
        entries = self.cursor.entries
        journal, records = view_of(entries).journal, {entry.record.id: entry.record for entry in entries}
        done = [
            {
                "name": name,
                "status": effect.outcome,
                "arguments": data_of(records[effect.id])["arguments"] if effect.id in records else None,
                "result": thaw(effect.value),
            }
            for name, effect in effects_of(entries, journal).items()
            if effect.outcome in (Outcome.APPLIED, Outcome.REJECTED) and not effect.is_model
        ]
        still_open = {each.name: each.stage for each in self.cursor.head.open_effects}
        was_running = data_of(self.record)["open_effects"]
        running = [name for name in was_running if still_open.get(name) is Stage.PENDING]
        in_doubt = [name for name in still_open if name not in running]
        return {"facts": thaw(journal.facts), "done": done, "open_effects": running, "in_doubt_effects": in_doubt}


def _shown(details: dict[str, Any], withholding: Withholding) -> dict[str, Any]:
    """Return an effect's or a handoff's details, without the parts that could give a conclusion away."""
    shown = details | {name: withholding.data(details[name]) for name in _AGENTS_PARTS if name in details}
    if "done" in details:
        shown["facts"] = withholding.facts(details["facts"])
        shown["done"] = [_shown(each, withholding) for each in details["done"]]
        for each in shown["done"]:
            each["name"] = WITHHELD if withholding.hides(each["name"], Timing.EARLIER) else each["name"]
    return shown


def _event_shown(event: ReviewEvent, withholding: Withholding, reader: str | None) -> ReviewEvent:
    if find_person(reader, [event.reviewer or ""]):
        return event
    return event.model_copy(update={"text": withholding.data(event.text), "value": withholding.data(event.value)})


def summarize(ref: RunRef, subject: Subject, now: int) -> dict[str, Any]:
    """Return the fields of a `Review`."""
    return {
        "id": subject.id,
        "run": ref.id,
        "tenant": ref.tenant,
        "kind": subject.review_kind,
        "name": subject.name,
        "status": _status_of(subject, now),
        "opened_at": to_datetime(subject.since),
        "expires_at": None if subject.due is None else to_datetime(subject.due),
        "escalations": subject.escalations,
    }


def _status_of(subject: Subject, now: int) -> str:
    return subject.closed_as or ("expired" if is_expired(subject, now) else "open")


def _event(record: Record) -> ReviewEvent:
    header, data = record.header, data_of(record)
    what = outcome_of(record) or "assessed"
    return ReviewEvent(
        what=what, reviewer=header.actor, at=to_datetime(header.at), text=data["note"], value=data.get("value")
    )
