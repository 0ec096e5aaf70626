"""One review's page and its forms. All that it shows comes from `Reviews.show`, which does the withholding."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response

from safepoint.apps.console.correction import inputs_for, read_value
from safepoint.apps.console.settling import is_correctable, settle_from_form, settlements_shown
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import AlreadyDecided, AssessmentRequired, InvalidArgument, RunBusy
from safepoint.core.evidence.checking import not_found_words
from safepoint.core.log.head import ReviewKind
from safepoint.core.names import find_person
from safepoint.core.policy.reviewing import why_barred
from safepoint.sdk.calls.reports import ReviewDetails


@signed_in
async def show(visit: Visit) -> Response:
    return _page(visit, await _load(visit))


async def _load(visit: Visit) -> ReviewDetails:
    return await visit.reviews.show(visit.request.path_params["id"], reviewer=visit.viewer.name)


def _page(visit: Visit, review: ReviewDetails, status: int = 200, problem: str | None = None) -> Response:
    return visit.render(
        "review.html",
        status,
        review=review,
        conversation=[(each.source, each.excerpt) for each in review.evidence],
        not_found_words=not_found_words,
        assessment=_own_assessment(review, visit.viewer.name),
        why_not=_why_barred(visit, review),
        inputs=inputs_for(_agents_value(review)),
        may_correct=is_correctable(review),
        settlements=settlements_shown(review),
        form=visit.form,
        problem=problem,
    )


def _why_barred(visit: Visit, review: ReviewDetails) -> str | None:
    return why_barred(visit.viewer.name, visit.viewer.role, review.escalated_by)


async def _submit(save: Callable[[Visit, ReviewDetails], Awaitable[None]], visit: Visit) -> Response:
    """Save a posted form and redirect to the review, or show the page again with the reason for the refusal."""
    review = await _load(visit)
    if why_not := _why_barred(visit, review):
        return _page(visit, review, 403, f"Nothing was saved. {why_not}")
    try:
        if review.status != "open" and not is_correctable(review):
            raise AlreadyDecided("The review is closed.")
        await save(visit, review)
    except InvalidArgument as error:
        return _page(visit, review, 400, str(error))
    except AssessmentRequired:
        return _page(visit, await _load(visit), 409, "Nothing was saved. Give your own conclusion first.")
    except RunBusy:
        return _page(visit, review, 409, "Nothing was saved. The agent is trying this effect again.")
    except AlreadyDecided:
        review = await _load(visit)
        return _page(visit, review, 409, _already_decided(review, visit.viewer.name))
    return visit.go_to(f"/reviews/{review.id}")


async def _assess(visit: Visit, review: ReviewDetails) -> None:
    text = visit.form.get("text", "").strip()
    await visit.reviews.assess(review.id, text, reviewer=visit.viewer.name, role=visit.viewer.role)


async def _decide(visit: Visit, review: ReviewDetails) -> None:
    name, choice, note = visit.viewer.name, visit.form.get("decision", ""), visit.form.get("note", "").strip() or None
    record = functools.partial(visit.reviews.decide, review.id, reviewer=name, role=visit.viewer.role, note=note)
    if review.kind == ReviewKind.HANDOFF:
        value = read_value(None, visit.form) if visit.form.get("value", "").strip() else None
        await visit.reviews.hand_back(review.id, value, reviewer=name, note=note)
    elif review.kind == ReviewKind.EFFECT:
        await settle_from_form(visit, review, choice, note)
    elif review.withheld:
        # Before any check of the value, as its errors would reveal the agent's value.
        raise AssessmentRequired("The agent's conclusion is withheld.")
    elif choice == "approve":
        await record("approve")
    elif choice == "escalate":
        await record("escalate")
    elif choice == "override":
        await record("override", value=read_value(_agents_value(review), visit.form))
    elif choice == "refuse" and review.kind in (ReviewKind.PROPOSAL, ReviewKind.CHECKPOINT):
        await record("override")
    else:
        raise InvalidArgument("Choose a decision.")


assess = signed_in(functools.partial(_submit, _assess))
decide = signed_in(functools.partial(_submit, _decide))


def _agents_value(review: ReviewDetails) -> Any:
    return review.details.get("action" if review.kind == ReviewKind.PROPOSAL else "value")


def _own_assessment(review: ReviewDetails, name: str) -> str | None:
    """Return the reviewer's assessment, if they have given one since the last escalation."""
    for event in reversed(review.events):
        if event.what == "escalated":
            break
        if event.what == "assessed" and find_person(event.reviewer, [name]):
            return event.text
    return None


def _already_decided(review: ReviewDetails, name: str) -> str:
    decider = next((each.reviewer for each in reversed(review.events) if each.what == review.status), None)
    by = "" if decider is None else " by you" if find_person(decider, [name]) else f" by {decider}"
    status = review.status.replace("_", " ")
    if is_correctable(review):
        return f"Meanwhile this was recorded as {status}{by}. Your form was not saved: send it again to replace that."
    return f"This review was already {status}{by}. That stands, and this form was not saved."
