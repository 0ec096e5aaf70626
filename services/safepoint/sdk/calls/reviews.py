"""The reviewers' side. A reviewer sees the evidence and gives their own view before they are shown the agent's."""

import builtins
import contextlib
import re
from collections.abc import Callable
from typing import Any, Literal

from safepoint.core.errors import AlreadyDecided, AssessmentRequired, InvalidArgument, NotFound
from safepoint.core.log.fold import DECISIONS
from safepoint.core.log.head import ReviewKind
from safepoint.core.log.outcome_words import as_phrase, outcome_of
from safepoint.core.log.record_types import Assessed, Decided
from safepoint.core.log.records import REFUSED, Kind, Outcome
from safepoint.core.log.span_ids import span_of
from safepoint.core.log.view import data_of
from safepoint.core.names import check_limit, check_person, find_person, is_blank
from safepoint.core.policy.reviewing import check_may_answer, check_override, check_role, same_json
from safepoint.core.policy.withholding import has_assessed
from safepoint.core.ports import EVERYTHING, ReviewFilter, Topic
from safepoint.core.state.result_schema import check_action, check_arguments
from safepoint.core.state.values import Json, through_json
from safepoint.installation import require_extra
from safepoint.sdk.calls.reports import Review, ReviewDetails
from safepoint.sdk.calls.review_case import ReviewCase, summarize
from safepoint.sdk.chain.external import submit_in_order
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Calls

_OUTCOMES = {
    "approve": Outcome.APPROVED,
    "override": Outcome.OVERRIDDEN,
    "refuse": Outcome.OVERRIDDEN,
    "escalate": Outcome.ESCALATED,
}
_COMMANDS = {Kind.INTENT: "safepoint runs settle", Kind.HANDOFF: "safepoint reviews hand-back"}
_NOT_GIVEN: Any = object()


class _AlreadyRecorded(Exception):
    """The log already has this reviewer's answer, so there is nothing to write."""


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
        if reviewer is not None:
            check_person(reviewer, "reviewer")
        return (await self._find(id, tenant)).details_for(reviewer, self._now())

    async def assess(
        self, id: str, text: str, *, reviewer: str, role: str = "senior", tenant: str | None = None
    ) -> ReviewDetails:
        """Store the reviewer's own conclusion from the evidence. Their first one stands.

        An escalated review is refused to whoever escalated it, and to any `role` but "senior".
        """
        if not isinstance(text, str) or is_blank(text):
            raise InvalidArgument("Say what you would conclude from the evidence: the assessment is empty.")
        reviewer, role = check_person(reviewer, "reviewer"), check_role(role)
        case = await self._find(id, tenant)

        def check() -> None:
            self._require_open(case)
            check_may_answer(reviewer, role, case.escalated_by)
            if has_assessed(case.subject, reviewer):
                raise _AlreadyRecorded

        subject, text = case.subject, through_json(text, "text")
        assessed = Assessed(name=subject.name, review_id=case.id, actor=reviewer, under=span_of(case.record), note=text)
        return await self._answer(case, assessed, check, reviewer)

    async def decide(
        self,
        id: str,
        decision: Literal["approve", "override", "refuse", "escalate"],
        *,
        reviewer: str,
        value: Any = _NOT_GIVEN,
        note: str | None = None,
        role: str = "senior",
        tenant: str | None = None,
    ) -> ReviewDetails:
        """Decide a review that `reviewer` has assessed. The first decision stands.

        An override gives a `value` that is not the agent's, and fits the review's `shape`. With none it is a refusal.
        Both need a reason, as `note`.
        An escalated review is refused to whoever escalated it, and to any `role` but "senior".
        """
        if decision not in _OUTCOMES:
            raise InvalidArgument(f"The decision must be one of {', '.join(_OUTCOMES)}.")
        if value is not _NOT_GIVEN and decision != "override":
            raise InvalidArgument("Only an override takes a value.")
        reviewer, role, outcome = check_person(reviewer, "reviewer"), check_role(role), _OUTCOMES[decision]
        data = _decision_data(None if value is _NOT_GIVEN else value, note)
        case = await self._find(id, tenant)
        kind = case.subject.kind
        if outcome is Outcome.OVERRIDDEN and value is _NOT_GIVEN and kind is Kind.CLAIM:
            raise InvalidArgument("To go against a claim, override it: give its right value, which becomes the fact.")

        def check() -> None:
            self._check_decidable(case, reviewer, outcome, data)
            check_may_answer(reviewer, role, case.escalated_by)
            if not has_assessed(case.subject, reviewer):
                raise AssessmentRequired(
                    f"Give your own conclusion from the evidence first: `safepoint reviews assess {case.id}`, "
                    "or `sp.reviews.assess` in Python."
                )
            if outcome is Outcome.OVERRIDDEN:
                check_override(kind, _agents_value(case), data["value"], note)
                _check_shape(case, data["value"])

        # The fold matches a decision to its assessment by the exact name.
        actor = find_person(reviewer, case.subject.assessors) or reviewer
        return await self._answer(case, _decision(case, "review_decided", outcome, actor, data), check, actor)

    async def hand_back(
        self, id: str, value: Any = None, *, reviewer: str, note: str | None = None, tenant: str | None = None
    ) -> ReviewDetails:
        """Return a handed-off case to its agent, whose `run.handoff` gets `value` and `note`."""
        reviewer, data = check_person(reviewer, "reviewer"), _decision_data(value, note)
        case = await self._find(id, tenant)

        def check() -> None:
            self._check_decidable(case, reviewer, Outcome.HANDED_BACK, data)

        decision = _decision(case, "handed_back", Outcome.HANDED_BACK, reviewer, data)
        return await self._answer(case, decision, check, reviewer)

    def _check_decidable(self, case: ReviewCase, reviewer: str, outcome: Outcome, data: dict[str, Json]) -> None:
        if _is_repeat(case, reviewer, outcome, data):
            raise _AlreadyRecorded
        self._require_open(case)
        subject = case.subject
        if outcome not in DECISIONS[subject.kind]:
            command = _COMMANDS.get(subject.kind, "safepoint reviews decide")
            raise InvalidArgument(f"Review {case.id} is of the kind '{subject.review_kind}': use `{command}`.")

    def _require_open(self, case: ReviewCase) -> None:
        if (status := case.status(self._now())) != "open":
            deciders = [each.header.actor for each in case.answers(Kind.DECISION) if outcome_of(each) == status]
            by = f" by {deciders[-1]}" if deciders and deciders[-1] else ""
            raise AlreadyDecided(f"Review {case.id} is already {as_phrase(status)}{by}. That stands.")

    async def _answer(
        self, case: ReviewCase, answer: Assessed | Decided, check: Callable[[], None], actor: str
    ) -> ReviewDetails:
        """Write the answer if `check` passes at its place in the log, and return the review as `actor` then sees it."""
        with contextlib.suppress(_AlreadyRecorded):
            if why := await submit_in_order(self._connected(), case.ref, case.cursor, answer, check):
                check()  # The cursor has whatever got in first, so this names the cause.
                raise AlreadyDecided(f"Review {case.id} has changed ({why}). Nothing was saved. Show it again.")
        return case.details_for(actor, self._now())

    def _now(self) -> int:
        return self._connected().backend.now()

    async def _find(self, review_id: str, tenant: str | None) -> ReviewCase:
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
        ref = rows[0].ref
        return ReviewCase(ref, await Reader(connection.backend, ref).existing(EVERYTHING), review_id)


def _decision_data(value: Any, note: str | None) -> dict[str, Json]:
    if note is not None and not isinstance(note, str):
        raise InvalidArgument("`note` must be a string.")
    return {"value": through_json(value, "value"), "note": through_json(note, "note")}


def _decision(case: ReviewCase, event: str, outcome: Outcome, actor: str, data: dict[str, Json]) -> Decided:
    subject = case.subject
    is_refusal = data["value"] is None and subject.kind is not Kind.CLAIM
    return Decided(
        event=event,
        name=subject.name,
        review_id=case.id,
        outcome=outcome,
        actor=actor,
        under=span_of(case.record),
        began=subject.since,
        attributes={REFUSED: is_refusal} if outcome is Outcome.OVERRIDDEN else None,
        **data,
    )


def _agents_value(case: ReviewCase) -> Json:
    """Return what an override replaces: a claim's value or a proposal's action. A checkpoint has neither."""
    field = {Kind.CLAIM: "value", Kind.PROPOSAL: "action"}.get(case.subject.kind)
    return None if field is None else data_of(case.record)[field]


def _check_shape(case: ReviewCase, value: Json) -> None:
    if value is not None and (shape := case.shape):
        require_extra("settle", "jsonschema", "Checking a changed action")
        check = check_arguments if case.subject.outlasts_finish else check_action
        check(case.subject.name, value, shape)


def _is_repeat(case: ReviewCase, reviewer: str, outcome: Outcome, data: dict[str, Json]) -> bool:
    """Whether this reviewer has made this decision already, so that a retry after a lost reply succeeds."""
    return any(
        each.header.outcome is outcome
        and find_person(reviewer, [each.header.actor or ""]) is not None
        and same_json(data_of(each)["value"], data["value"])
        and data["note"] in (None, data_of(each)["note"])
        for each in case.answers(Kind.DECISION)
    )
