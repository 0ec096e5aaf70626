"""Saves a review's forms. Each answer says whether it was saved, and to send the same form again is always safe."""

import functools
from collections.abc import Awaitable, Callable

from starlette.responses import JSONResponse, Response

from safepoint.apps.console.correction import BadFields
from safepoint.apps.console.rendering import url
from safepoint.apps.console.review import load, own_assessment, page, value_form, why_viewer_is_barred
from safepoint.apps.console.settling import is_correctable, settle_from_form
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import AlreadyDecided, AssessmentRequired, InvalidArgument, RunBusy
from safepoint.core.log.body import read_body
from safepoint.core.log.head import ReviewKind
from safepoint.core.log.outcome_words import as_phrase
from safepoint.core.log.record_types import Decided
from safepoint.core.log.records import Outcome
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef, find_person
from safepoint.core.ports import Scope
from safepoint.sdk.calls.reports import ReviewDetails
from safepoint.sdk.chain.reader import Reader


@signed_in
async def back_to_review(visit: Visit) -> Response:
    """Answer a reload of the address that a form was sent to."""
    return visit.go_to(f"/reviews/{visit.request.path_params['id']}")


async def _submit(save: Callable[[Visit, ReviewDetails], Awaitable[None]], visit: Visit) -> Response:
    """Save a posted form and lead to the review, or show the page again with the reason for the refusal."""
    review, name = await load(visit), visit.viewer.name
    if visit.form.get("decision") == "escalate" and await _repeats_an_escalation(visit, review):
        return _saved(visit, review)
    if why_not := why_viewer_is_barred(visit, review):
        return await page(visit, review, 403, f"Nothing was saved. {why_not}")
    visit.request.state.may_have_saved = True  # For the error page, if a server fails from here on.
    try:
        await save(visit, review)
    except BadFields as error:
        return await page(visit, review, 400, f"Nothing was saved. {error}", error.problems)
    except InvalidArgument as error:
        return await page(visit, review, 400, "Nothing was saved. " + str(error).replace(" Nothing was saved.", ""))
    except AssessmentRequired:
        return await page(visit, await load(visit), 409, "Nothing was saved. Give your own conclusion first.")
    except RunBusy:
        return await page(visit, review, 409, "Nothing was saved. The agent is trying this effect again.")
    except AlreadyDecided:
        review = await load(visit)
        return await page(visit, review, 409, _already_decided(review, name))
    return _saved(visit, review)


async def _repeats_an_escalation(visit: Visit, review: ReviewDetails) -> bool:
    """Whether the viewer has made this escalation already. That takes the records, as the review is withheld again."""
    name, note = visit.viewer.name, visit.form.get("note", "").strip() or None
    if not find_person(name, review.escalated_by):
        return False
    cursor = await Reader(visit.backend, RunRef(review.tenant, review.run)).existing(Scope(answers_after=0))
    answers = (each.record for each in cursor.entries if each.answer and each.record.header.subject == review.id)
    return any(
        isinstance(body := read_body(each.header, data_of(each)), Decided)
        and find_person(body.actor, [name])
        and note in (None, body.note)
        for each in answers
        if each.header.outcome is Outcome.ESCALATED
    )


def _saved(visit: Visit, review: ReviewDetails) -> Response:
    visit.request.session["saved"] = True  # So that the next page says so, even if it is an error's.
    if visit.request.headers.get("accept", "").startswith("application/json"):
        return JSONResponse({"saved": url(f"/reviews/{review.id}", **visit.filters)})
    return visit.go_to(f"/reviews/{review.id}")


async def _assess(visit: Visit, review: ReviewDetails) -> None:
    text, viewer = visit.form.get("text", "").strip(), visit.viewer
    if own_assessment(review, viewer.name) is None:
        review = await visit.reviews.assess(review.id, text, reviewer=viewer.name, role=viewer.role)
    if own_assessment(review, viewer.name) not in (None, text):
        raise AlreadyDecided("The reviewer's first assessment stands.")


async def _decide(visit: Visit, review: ReviewDetails) -> None:
    name, choice, note = visit.viewer.name, visit.form.get("decision", ""), visit.form.get("note", "").strip() or None
    record = functools.partial(visit.reviews.decide, review.id, reviewer=name, role=visit.viewer.role, note=note)
    if review.kind == ReviewKind.HANDOFF:
        value = value_form(review).read(visit.form) if visit.form.get("value", "").strip() else None
        await visit.reviews.hand_back(review.id, value, reviewer=name, note=note)
    elif review.kind == ReviewKind.EFFECT:
        await settle_from_form(visit, review, choice, note)
    elif review.withheld:
        # Before any check of the value, as its errors would reveal the agent's value.
        raise AssessmentRequired("Withheld.") if review.status == "open" else AlreadyDecided("The review is closed.")
    elif choice == "approve":
        await record("approve")
    elif choice == "escalate":
        await record("escalate")
    elif choice == "override":
        value = value_form(review).read(visit.form)
        if value is None and review.kind == ReviewKind.PROPOSAL:
            raise InvalidArgument("An override needs an action. If there is to be none, choose Refuse.")
        await record("override", value=value)
    elif choice == "refuse" and review.kind in (ReviewKind.PROPOSAL, ReviewKind.CHECKPOINT):
        await record("refuse")
    else:
        raise InvalidArgument("Choose a decision.")


assess = signed_in(functools.partial(_submit, _assess))
decide = signed_in(functools.partial(_submit, _decide))


def _already_decided(review: ReviewDetails, name: str) -> str:
    if review.status == "open":
        return "Nothing was saved. The review has changed since this form was shown, and your first answer stands."
    decider = next((each.reviewer for each in reversed(review.events) if each.what == review.status), None)
    by = "" if decider is None else " by you" if find_person(decider, [name]) else f" by {decider}"
    status = as_phrase(review.status)
    if is_correctable(review):
        return f"Meanwhile this was {status}{by}. Your form was not saved: send it again to replace that."
    return f"This review was already {status}{by}. That stands, and this form was not saved."
