"""The names for how a run ended. They are not customer content: they go in headers, lists and metrics."""

import re

from safepoint.core.errors import InvalidArgument

OUTCOME_CHARS_MAX = 32
# Of a conversation's run that completed without a call of `finish`.
UNFINISHED = ("idle", "left")
_RESERVED = (*UNFINISHED, "failed", "canceled")
_NAME = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{OUTCOME_CHARS_MAX - 1}}}")


def check_outcome(outcome: object) -> str | None:
    """Return the outcome that `finish` was given, or None for the default, `completed`."""
    if outcome is None or outcome == "completed":
        return None
    if not isinstance(outcome, str) or not _NAME.fullmatch(outcome):
        raise InvalidArgument(
            f'`outcome` must be a name such as "resolved": up to {OUTCOME_CHARS_MAX} lower-case letters, digits, '
            "`_` or `-`. Put a description in `summary`."
        )
    if outcome in _RESERVED:
        raise InvalidArgument(
            f'The outcome {outcome!r} is kept for runs that did not finish. Use another name, such as "unresolved".'
        )
    return str.__str__(outcome)


def was_finished(outcome: str | None) -> bool:
    """Whether a run with this outcome was ended by its own code's `finish`."""
    return outcome is not None and outcome not in _RESERVED
