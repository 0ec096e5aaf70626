"""What people call an outcome, where that is not how the log spells it."""

import contextlib

from safepoint.core.errors import KeyMissing
from safepoint.core.log.records import REFUSED, Kind, Outcome, Record, says_refused
from safepoint.core.log.view import data_of

_PHRASES: dict[str, str] = {
    Outcome.APPLIED: "recorded as having gone through",
    Outcome.NOT_APPLIED: "recorded as never having arrived",
    Outcome.REJECTED: "recorded as refused by the provider",
}


def outcome_of(record: Record) -> str | None:
    """Return the record's outcome, or `refused` for a refusal. Of one that 0.1.0 wrote, only the content tells."""
    header = record.header
    if header.kind is Kind.DECISION and header.outcome is Outcome.OVERRIDDEN and header.attributes is None:
        with contextlib.suppress(KeyMissing):
            return REFUSED if data_of(record)["value"] is None else header.outcome
    return REFUSED if says_refused(header) else header.outcome


def as_phrase(status: str) -> str:
    """Return words that can follow "it is" or "already"."""
    return _PHRASES.get(status) or status.replace("_", " ")
