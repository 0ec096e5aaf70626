"""One review's page. What it shows comes from `Reviews.show` and `read_story`, which do the withholding."""

from collections.abc import Mapping
from dataclasses import replace

from starlette.responses import JSONResponse, Response

from safepoint.apps.console import viewers
from safepoint.apps.console.correction import ValueForm
from safepoint.apps.console.settling import is_correctable, result_form, settlements_shown
from safepoint.apps.console.story import read_story
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.evidence.checking import not_found_words
from safepoint.core.log.head import ReviewKind
from safepoint.core.names import RunRef, find_person
from safepoint.core.policy.reviewing import Role, why_barred
from safepoint.sdk.calls.reports import ReviewDetails


@signed_in
async def show(visit: Visit) -> Response:
    return await page(visit, await load(visit))


@signed_in
async def note_viewer(visit: Visit) -> Response:
    """Renew or end the note that the viewer has this review open."""
    review_id, colleague = visit.request.path_params["id"], None
    if "left" in visit.form:
        await viewers.leave(visit, review_id)
    elif visit.viewer.role is not Role.READ_ONLY:
        colleague = await viewers.enter(visit, review_id)
    return JSONResponse({"colleague": colleague})


async def load(visit: Visit, review_id: str | None = None) -> ReviewDetails:
    return await visit.reviews.show(review_id or visit.request.path_params["id"], reviewer=visit.viewer.name)


async def page(
    visit: Visit,
    review: ReviewDetails,
    status: int = 200,
    problem: str | None = None,
    bad_fields: Mapping[str, str] | None = None,
) -> Response:
    can_act, name, story = may_act(visit, review), visit.viewer.name, None
    if review.evidence_is_transcript or review.kind == ReviewKind.HANDOFF:
        until = None if review.kind == ReviewKind.HANDOFF else review.id
        story = await read_story(visit.site.connection, RunRef(review.tenant, review.run), name, until=until)
        story = replace(story, decisions={at: each for at, each in story.decisions.items() if each.id != review.id})
    return visit.render(
        "review.html",
        status,
        review=review,
        story=story,
        not_found_words=not_found_words,
        assessment=own_assessment(review, name),
        own_events=[each for each in review.events if find_person(each.reviewer, [name])],
        has_escalated=find_person(name, review.escalated_by) is not None,
        why_not=why_viewer_is_barred(visit, review),
        can_act=can_act,
        colleague=await viewers.enter(visit, review.id) if can_act else None,
        value_form=value_form(review),
        may_correct=is_correctable(review),
        settlements=settlements_shown(review),
        form=visit.form,
        problem=problem,
        bad_fields=bad_fields or {},
    )


def why_viewer_is_barred(visit: Visit, review: ReviewDetails) -> str | None:
    return why_barred(visit.viewer.name, visit.viewer.role, review.escalated_by)


def may_act(visit: Visit, review: ReviewDetails) -> bool:
    """Whether the review is open, and has a form for this viewer."""
    waits_for_another = review.kind == ReviewKind.CHECKPOINT and review.withheld
    return review.status == "open" and not waits_for_another and not why_viewer_is_barred(visit, review)


def value_form(review: ReviewDetails) -> ValueForm:
    """Return the inputs for what a reviewer may give: an effect's result, a hand-back's value or an override."""
    if review.kind == ReviewKind.EFFECT:
        return result_form(review)
    if review.kind == ReviewKind.HANDOFF:
        return ValueForm("Value")
    if review.kind == ReviewKind.PROPOSAL:
        return ValueForm("Action", review.shape, review.details.get("action"))
    return ValueForm("Value", None, review.details.get("value"))


def own_assessment(review: ReviewDetails, name: str) -> str | None:
    """Return the reviewer's assessment, if they have given one since the last escalation."""
    for event in reversed(review.events):
        if event.what == "escalated":
            break
        if event.what == "assessed" and find_person(event.reviewer, [name]):
            return event.text
    return None
