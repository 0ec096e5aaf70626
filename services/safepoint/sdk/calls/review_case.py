"""One review as its run's records tell it, and what a given reviewer is shown of it."""

from typing import Any

from safepoint.core.conversation.evidence import conversation_evidence
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.fold import accept
from safepoint.core.log.head import Head, Subject
from safepoint.core.log.records import Evidence, Kind, Record
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.policy.reviewing import escalators
from safepoint.core.policy.withholding import is_expired, reviews_to_assess_first, unassessed
from safepoint.core.times import to_datetime
from safepoint.sdk.calls.reports import ReviewDetails, ReviewEvent

# Fields of a record's data that only the SDK and the gate read.
INTERNAL_FIELDS = frozenset(
    {"checks", "is_model", "rule", "review_reasons", "follows", "function", "call", "result_schema", "action_schema"}
)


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

    def _conversation(self, reviewer: str | None, now: int) -> list[Evidence]:
        approvals = {each.id for each in unassessed(self.cursor.head, reviewer, now) if each.outlasts_finish}
        return conversation_evidence((entry.record for entry in self.cursor.entries), self.id, approvals)

    def details_for(self, reviewer: str | None, now: int) -> ReviewDetails:
        """Return the review without whatever is withheld from this reviewer."""
        subject, head = self.subject, self.cursor.head
        details = data_of(self.record) or {"attributes": self.record.header.attributes or {}}
        evidence, checks = details.pop("evidence", []), details.get("checks")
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
            facts = details["facts"]
            # A claim in review counts as well as a sample: a fact that still stands beside it has the same value.
            unseen = unassessed(head, reviewer, now)
            claims = [each for each in unseen if each.kind is Kind.CLAIM and each.name in facts]
            assess_first = [each.id for each in claims]
            for claim in claims:
                facts.pop(claim.name, None)
        elif assess_first := reviews_to_assess_first(subject, head, reviewer, now):
            details = {}
        return ReviewDetails(
            **summarize(self.ref, subject, now),
            customer=head.customer,
            agent=head.agent,
            escalated_by=self.escalated_by,
            evidence=evidence,
            checks=checks or [None] * len(evidence),
            evidence_is_transcript=subject.outlasts_finish,
            withheld=bool(assess_first),
            assess_first=assess_first,
            details={name: value for name, value in details.items() if name not in INTERNAL_FIELDS},
            events=[] if assess_first else list(map(_event, self.answers(Kind.ASSESSMENT, Kind.DECISION))),
        )


def summarize(ref: RunRef, subject: Subject, now: int) -> dict[str, Any]:
    """Return the fields of a `Review`."""
    return {
        "id": subject.id,
        "run": ref.id,
        "tenant": ref.tenant,
        "kind": subject.review_kind,
        "name": subject.name,
        "status": status_of(subject, now),
        "opened_at": to_datetime(subject.since),
        "expires_at": None if subject.due is None else to_datetime(subject.due),
        "escalations": subject.escalations,
    }


def status_of(subject: Subject, now: int) -> str:
    return subject.closed_as or ("expired" if is_expired(subject, now) else "open")


def _event(record: Record) -> ReviewEvent:
    header, data = record.header, data_of(record)
    what = header.outcome or "assessed"
    return ReviewEvent(
        what=what, reviewer=header.actor, at=to_datetime(header.at), text=data["note"], value=data.get("value")
    )
