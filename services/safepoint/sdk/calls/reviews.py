"""The reviewers' side. A reviewer sees the evidence and gives their own view before they are shown the agent's."""

import builtins
import re
from typing import Any, Literal

from safepoint.adapters.new_records import new_record
from safepoint.core.errors import AlreadyDecided, AssessmentRequired, InvalidArgument, NotFound
from safepoint.core.fold import Rejection, accept
from safepoint.core.head import Head, ReviewKind, Subject
from safepoint.core.names import RunRef, check_limit, check_name
from safepoint.core.ports import EVERYTHING, ReviewFilter, Topic
from safepoint.core.records import Kind, Outcome, Record
from safepoint.core.rules.withholding import in_the_way, is_expired, unassessed
from safepoint.core.span_ids import span_of
from safepoint.core.state.values import freeze, through_json
from safepoint.core.times import to_datetime
from safepoint.core.view import data_of
from safepoint.sdk.calls.base import Calls
from safepoint.sdk.calls.reports import Review, ReviewDetails, ReviewEvent
from safepoint.sdk.chain.answering import submit
from safepoint.sdk.chain.reader import Reader, Reading

_OUTCOMES = {"approve": Outcome.APPROVED, "override": Outcome.OVERRIDDEN, "escalate": Outcome.ESCALATED}
_NOT_GIVEN: Any = object()


class _Case:
    """One review, as the log has it."""

    def __init__(self, ref: RunRef, reading: Reading, review_id: str) -> None:
        self.ref, self.reading, self.id = ref, reading, review_id

    @property
    def subject(self) -> Subject:
        head, found = Head(), []
        for entry in self.reading.entries:
            found += [each for each in accept(head, entry.record) if each.id == self.id]
        return found[-1]

    @property
    def record(self) -> Record:
        return next(entry.record for entry in self.reading.entries if entry.record.id == self.id)

    def answers(self, *kinds: Kind) -> list[Record]:
        records = (entry.record for entry in self.reading.entries)
        return [each for each in records if each.header.subject == self.id and each.header.kind in kinds]


class Reviews(Calls):
    async def list(
        self, *, run: str | None = None, kind: str | None = None, limit: int = 100, tenant: str | None = None
    ) -> builtins.list[Review]:
        """The open reviews, by deadline and then by age."""
        if kind is not None and kind not in set(ReviewKind):
            raise InvalidArgument(f"`kind` must be one of {', '.join(ReviewKind)}.")
        connection = self._connected()
        run_key = None if run is None else self._ref(run, tenant).key
        await connection.persisted(Topic.CHECKPOINTS)
        now = connection.backend.now()
        where = ReviewFilter(
            self._tenant(tenant),
            run_key=run_key,
            kind=ReviewKind(kind) if kind else None,
            open_at=now,
            limit=check_limit(limit),
        )
        return [Review(**summarize(row.ref, row.subject, now)) for row in await connection.backend.store.reviews(where)]

    async def show(self, id: str, *, reviewer: str | None = None, tenant: str | None = None) -> ReviewDetails:
        """The evidence; and the agent's conclusion too, once `reviewer` has assessed or the review is closed."""
        return self._details(await self._find(id, tenant), reviewer)

    async def assess(self, id: str, text: str, *, reviewer: str, tenant: str | None = None) -> ReviewDetails:
        """Store the reviewer's own conclusion from the evidence. Their first one stands."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidArgument("Say what you would conclude from the evidence: the assessment is empty.")
        case = await self._find(id, tenant)
        why = await self._answer(case, Kind.ASSESSMENT, "review_assessed", {"note": freeze(text, "text")}, reviewer)
        if why not in (None, Rejection.ALREADY_ASSESSED):
            raise self._closed(case)
        return self._details(case, reviewer)

    async def decide(
        self,
        id: str,
        decision: Literal["approve", "override", "escalate"],
        *,
        reviewer: str,
        value: Any = _NOT_GIVEN,
        note: str | None = None,
        tenant: str | None = None,
    ) -> ReviewDetails:
        """The first decision stands. To override is to give the right `value`; a proposal without one is refused."""
        if decision not in _OUTCOMES:
            raise InvalidArgument(f"The decision must be one of {', '.join(_OUTCOMES)}.")
        if value is not _NOT_GIVEN and decision != "override":
            raise InvalidArgument("Only an override takes a value.")
        case = await self._find(id, tenant)
        if decision == "override" and value is _NOT_GIVEN and case.subject.kind is Kind.CLAIM:
            raise InvalidArgument("To override a claim, give its right value. That value becomes the fact.")
        return await self._decide(case, _OUTCOMES[decision], "review_decided", reviewer, value, note)

    async def hand_back(
        self, id: str, value: Any = None, *, reviewer: str, note: str | None = None, tenant: str | None = None
    ) -> ReviewDetails:
        """Return a handed-off case to its agent, whose `run.handoff` gets `value` and `note`."""
        case = await self._find(id, tenant)
        return await self._decide(case, Outcome.HANDED_BACK, "handed_back", reviewer, value, note)

    async def _decide(
        self, case: _Case, outcome: Outcome, event: str, reviewer: str, value: Any, note: str | None
    ) -> ReviewDetails:
        if note is not None and not isinstance(note, str):
            raise InvalidArgument("`note` must be a string.")
        data = {"value": None if value is _NOT_GIVEN else through_json(value, "value"), "note": freeze(note, "note")}
        why = await self._answer(case, Kind.DECISION, event, data, reviewer, outcome)
        standing = [
            (each.header.actor, each.header.outcome, data_of(each)["value"]) for each in case.answers(Kind.DECISION)
        ]
        if why is None or standing[-1:] == [(reviewer, outcome, data["value"])]:
            return self._details(case, reviewer)
        if why is Rejection.NOT_ASSESSED:
            raise AssessmentRequired(
                f"Give your own conclusion from the evidence first: `safepoint reviews assess {case.id}`."
            )
        if why is Rejection.WRONG_ANSWER:
            how = {Kind.INTENT: "`safepoint runs settle`", Kind.HANDOFF: "`safepoint reviews hand-back`"}
            command = how.get(case.subject.kind, "`safepoint reviews decide`")
            raise InvalidArgument(f"Review {case.id} is of the kind '{case.subject.review_kind}': use {command}.")
        raise self._closed(case)

    async def _answer(
        self, case: _Case, kind: Kind, event: str, data: Any, reviewer: str, outcome: Outcome | None = None
    ) -> Rejection | None:
        connection = self._connected()
        actor = check_name(reviewer, "reviewer")
        fields: dict[str, Any] = {"name": case.subject.name, "subject": case.id, "actor": actor}
        fields |= {"under": span_of(case.record), "began": case.subject.since if kind is Kind.DECISION else None}
        record = new_record(connection.backend, case.ref, kind, event, data, outcome=outcome, **fields)
        return await submit(connection, case.ref, case.reading, record)

    def _closed(self, case: _Case) -> AlreadyDecided:
        status = summarize(case.ref, case.subject, self._connected().backend.now())["status"]
        deciders = [each.header.actor for each in case.answers(Kind.DECISION) if each.header.outcome == status]
        by = f" by {deciders[-1]}" if any(deciders) else ""
        return AlreadyDecided(f"Review {case.id} is already {status.replace('_', ' ')}{by}. That stands.")

    async def _find(self, review_id: str, tenant: str | None) -> _Case:
        connection, rows = self._connected(), []
        if isinstance(review_id, str) and re.fullmatch(r"[0-9a-f]{32}", review_id):
            where = ReviewFilter(self._tenant(tenant), id=review_id)
            if not (rows := await connection.backend.store.reviews(where)):
                await connection.persisted(Topic.CHECKPOINTS)
                rows = await connection.backend.store.reviews(where)
        if not rows:
            raise NotFound(
                f"There is no review {str(review_id)[:40]!r}. `safepoint reviews list` shows the open ones. "
                "A new one is found only once the persister has stored it."
            )
        return _Case(rows[0].ref, await Reader(connection.backend, rows[0].ref).existing(EVERYTHING), review_id)

    def _details(self, case: _Case, reviewer: str | None) -> ReviewDetails:
        subject, head, now = case.subject, case.reading.head, self._connected().backend.now()
        details = data_of(case.record) or {"attributes": case.record.header.attributes or {}}
        evidence = details.pop("evidence", [])
        for verdict in case.answers(Kind.VERDICT):
            details |= {name: data_of(verdict).get(name) for name in ("reasons", "policy")}
        for doubt in case.answers(Kind.DOUBT):
            details |= data_of(doubt) or {}
        if subject.kind is Kind.HANDOFF:
            facts = details["facts"]
            samples = [each for each in unassessed(head, reviewer, now) if each.sampled and each.name in facts]
            assess_first = [each.id for each in samples]
            for sample in samples:
                facts.pop(sample.name, None)
        elif assess_first := in_the_way(subject, head, reviewer, now):
            details = {}
        answers = case.answers(Kind.ASSESSMENT, Kind.DECISION)
        return ReviewDetails(
            **summarize(case.ref, subject, now),
            customer=head.customer,
            agent=head.agent,
            escalated_by=[each.header.actor or "" for each in answers if each.header.outcome is Outcome.ESCALATED],
            evidence=evidence,
            withheld=bool(assess_first),
            assess_first=assess_first,
            details=details,
            events=[] if assess_first else list(map(_event, answers)),
        )


def summarize(ref: RunRef, subject: Subject, now: int) -> dict[str, Any]:
    """The fields of a `Review`."""
    return {
        "id": subject.id,
        "run": ref.id,
        "tenant": ref.tenant,
        "kind": subject.review_kind,
        "name": subject.name,
        "status": subject.closed_as or ("expired" if is_expired(subject, now) else "open"),
        "opened_at": to_datetime(subject.since),
        "expires_at": None if subject.due is None else to_datetime(subject.due),
        "escalations": subject.escalations,
    }


def _event(record: Record) -> ReviewEvent:
    header, data = record.header, data_of(record)
    what = header.outcome or "assessed"
    return ReviewEvent(
        what=what, reviewer=header.actor, at=to_datetime(header.at), text=data["note"], value=data.get("value")
    )
