"""The form that settles an effect in doubt, and corrects the settlement until the run has used it."""

from typing import Any

from safepoint.console.correction import read_value
from safepoint.console.visit import Visit
from safepoint.core.errors import AlreadyDecided, InvalidArgument
from safepoint.core.fold import SETTLEMENTS
from safepoint.core.head import ReviewKind
from safepoint.sdk.calls.control import Settlement
from safepoint.sdk.calls.reports import ReviewDetails

_CHOICES: dict[str, Settlement] = {"applied": "applied", "not_applied": "not_applied", "rejected": "rejected"}


def is_correctable(review: ReviewDetails) -> bool:
    """Whether the viewer may replace the effect's settlement. They may not while it is withheld from them."""
    return review.kind == ReviewKind.EFFECT and review.details.get("correctable", False)


def settlements_shown(review: ReviewDetails) -> int:
    """Count the settlements on the page. The form sends the count back, which tells a stale form from a correction."""
    return sum(event.what in SETTLEMENTS for event in review.events)


async def settle(visit: Visit, review: ReviewDetails, choice: str, note: str | None) -> None:
    """Record the posted outcome. Raises `AlreadyDecided` if there is a settlement that the form's page did not show."""
    if visit.form.get("settlements", "0") != str(settlements_shown(review)):
        raise AlreadyDecided("The effect was settled meanwhile.")
    if choice not in _CHOICES:
        raise InvalidArgument("Choose what happened to the effect.")
    result = _result(visit) if choice == "applied" else None
    await visit.runs.settle(review.run, review.name, _CHOICES[choice], result, actor=visit.viewer.name, note=note)


def _result(visit: Visit) -> Any:
    """Read the result. An empty field is refused, as the agent may be unable to go on without one."""
    if not visit.form.get("value", "").strip():
        raise InvalidArgument(
            "Give the result, such as the order's number. If there is none, choose JSON and type null."
        )
    return read_value(None, visit.form)
