"""The form that settles an effect in doubt, and corrects the settlement until the run has used it."""

from typing import cast, get_args

from safepoint.apps.console.correction import ValueForm
from safepoint.apps.console.visit import Visit
from safepoint.core.errors import AlreadyDecided, InvalidArgument
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.fold import SETTLEMENTS
from safepoint.core.log.head import ReviewKind
from safepoint.core.names import RunRef, find_person
from safepoint.core.policy.reviewing import check_may_answer, escalators, same_json
from safepoint.sdk.calls.reports import ReviewDetails
from safepoint.sdk.calls.settling import Settlement, settle


def is_correctable(review: ReviewDetails) -> bool:
    """Return whether the effect's settlement may still be replaced."""
    return review.kind == ReviewKind.EFFECT and review.details.get("correctable", False)


def result_form(review: ReviewDetails) -> ValueForm:
    return ValueForm("Result", review.shape)


def settlements_shown(review: ReviewDetails) -> int:
    """Count the settlements on the page. The form sends the count back, which tells a stale form from a correction."""
    return sum(event.what in SETTLEMENTS for event in review.events)


async def settle_from_form(visit: Visit, review: ReviewDetails, choice: str, note: str | None) -> None:
    """Record the posted outcome. Raises `AlreadyDecided` if there is a settlement that the form's page did not show."""
    shown, sent = settlements_shown(review), visit.form.get("settlements", "0")
    if sent == str(shown - 1) and _repeats_latest(visit, review, choice, note):
        return
    if sent != str(shown) or (review.status != "open" and not is_correctable(review)):
        raise AlreadyDecided("The effect was settled meanwhile.")
    if choice not in get_args(Settlement):
        raise InvalidArgument("Choose what happened to the effect.")
    result = result_form(review).read(visit.form) if choice == "applied" else None

    def guard(cursor: ReadCursor) -> None:
        """Repeat the checks at the settlement's place in the log, as a colleague or the run may get in first."""
        headers = (entry.record.header for entry in cursor.entries if entry.answer)
        settled = sum(each.subject == review.id and each.outcome in SETTLEMENTS for each in headers)
        if settled != shown or review.id not in cursor.head.subjects | cursor.head.unused_settlements:
            raise AlreadyDecided("The effect was settled meanwhile.")
        check_may_answer(viewer.name, viewer.role, escalators(cursor.entries, review.id))

    viewer, ref, outcome = visit.viewer, RunRef(review.tenant, review.run), cast(Settlement, choice)
    await settle(visit.site.connection, ref, review.name, outcome, result, actor=viewer.name, note=note, guard=guard)


def _repeats_latest(visit: Visit, review: ReviewDetails, choice: str, note: str | None) -> bool:
    """Whether the form made the latest settlement, and is sent again because its answer was lost."""
    latest = [each for each in review.events if each.what in SETTLEMENTS][-1:]
    if not any((e.what, e.text) == (choice, note) and find_person(e.reviewer, [visit.viewer.name]) for e in latest):
        return False
    return choice != "applied" or same_json(result_form(review).read(visit.form), latest[0].value)
