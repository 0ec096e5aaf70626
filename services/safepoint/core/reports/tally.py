"""Counts what happens in one run, as the persister folds its records.

A tally is stored with its run, in the transaction that stores the records. So each record counts once, and a rebuilt
Postgres has the same counts. Only headers are read, so no key is needed, and no customer's content can get in.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import orjson

from safepoint.core.log.fold import accept
from safepoint.core.log.head import Head, Stage, Subject
from safepoint.core.log.records import ANONYMOUS_CALL, OWNER_DIED, REFUSED, Header, Kind, Outcome, Record, says_refused
from safepoint.core.log.usage import TOTAL_MAX

# A run may give every effect a name of its own, and its tally is written again with each batch.
NAMES_PER_RUN_MAX = 32
OTHER = "(other)"

# What tells one call of a tool from the next: "refund#2", "refund:A-17", "refund-2".
_CALL_SUFFIX = re.compile(r"(?<=.)([#:/].*|[-_ ][0-9]+)\Z", re.DOTALL)
_USAGE_FIELDS = ("calls", "priced_calls", "input_tokens", "output_tokens", "cost")

Counts = dict[str, int]


@dataclass
class Tally:
    """A run's counts. Their keys are a stored format, which the SQL views read. A missing key means zero.

    `reply_ms` and `approval_ms` say how often each wait occurred, to two significant digits. That takes at most 90 keys
    for each power of ten, however long the run, and a percentile of them is the true percentile, rounded in that way.
    """

    records: int = 0
    counts: Counts = field(default_factory=dict)
    tools: dict[str, Counts] = field(default_factory=dict)
    models: dict[str, dict[str, float]] = field(default_factory=dict)
    reply_ms: Counts = field(default_factory=dict)
    approval_ms: Counts = field(default_factory=dict)
    doubted: Counts = field(default_factory=dict)  # The open effects that have been counted as in doubt, by id.

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = orjson.loads(text)
        for name in stored.keys() - cls.__dataclass_fields__.keys():  # A later release's.
            del stored[name]
        return cls(**stored)

    def to_json(self) -> str:
        return orjson.dumps({name: value for name, value in vars(self).items() if value}).decode()


def tool_of(effect: str) -> str:
    """Return the name under which an effect counts."""
    return _CALL_SUFFIX.sub("", effect)


def tally_of(records: Iterable[Record]) -> Tally:
    """Count a run's accepted records, from its first."""
    head, tally = Head(), Tally()
    for record in records:
        accept_and_count(head, record, tally)
    return tally


def accept_and_count(head: Head, record: Record, tally: Tally) -> Sequence[Subject]:
    """Do what the fold's `accept` does, and add the record to the tally."""
    header = record.header
    tally.records += 1
    for usage in header.usage or ():
        sums = tally.models.setdefault(_name_within_limit(tally.models, usage.model), {})
        for name in _USAGE_FIELDS:
            sums[name] = min(sums.get(name, 0) + getattr(usage, name), TOTAL_MAX)
    if count := _COUNTERS.get(header.kind):
        count(tally, head, header)
    subjects = accept(head, record)
    for subject in subjects:
        _count_review(tally, record, subject)
    return subjects


def _count_turn(tally: Tally, head: Head, header: Header) -> None:
    if head.conversation is None:
        return
    if header.outcome is None:  # An attempt begins. It has an error if the last one's process died.
        if header.error:
            _add(tally.counts, "crashes")
        return
    _add(tally.counts, "turns")
    if header.outcome is Outcome.FAILED:
        _add(tally.counts, "failed_turns")
    elif header.outcome is Outcome.ANSWERED and header.subject and head.conversation.waiting:
        _add_wait(tally.reply_ms, header.at - head.conversation.waiting[0])


def _count_live_call(tally: Tally, head: Head, header: Header) -> None:
    if ANONYMOUS_CALL in (header.attributes or ()):
        tally.counts[ANONYMOUS_CALL] = 1


def _count_opening(tally: Tally, head: Head, header: Header) -> None:
    """Count a crash if a dead process had work in hand. A run may also be opened again after a clean release."""
    if header.subject is not None:  # The same writer carries on.
        return
    was_hosted = head.agent is not None and header.outcome is Outcome.ADOPTED
    has_died = head.attended and (was_hosted or OWNER_DIED in (header.attributes or ()))
    was_calling = any(each.stage is Stage.PENDING for each in head.open_effects)
    if (has_died or was_calling) and not head.conversation:  # A conversation's next attempt tells of its crash.
        _add(tally.counts, "crashes")
    _count_open_effects(tally, head, header)


def _count_open_effects(tally: Tally, head: Head, header: Header) -> None:
    for each in head.open_effects:
        _count_doubt(tally, each)


def _count_read(tally: Tally, head: Head, header: Header) -> None:
    """Count a call of a tool that only reads. Any other tool's call counts by its intent, if it gets that far."""
    if header.event == "tool_requested" and header.began:
        _add_to_tool(tally, header.name, "calls")
        _add_to_tool(tally, header.name, "failed", header.error is not None)


def _count_intent(tally: Tally, head: Head, header: Header) -> None:
    if header.subject is None:  # Otherwise the same call is sent again.
        _add_to_tool(tally, header.name, "calls")


def _count_effect_outcome(tally: Tally, head: Head, header: Header) -> None:
    kind, effect = header.kind, head.subjects.get(header.subject or "")
    if kind is Kind.DECISION and (settled := head.unused_settlements.get(header.subject or "")):  # A correction.
        change = (header.outcome is Outcome.REJECTED) - (settled.closed_as == Outcome.REJECTED)
        _add_to_tool(tally, settled.name, "failed", change)
    elif effect and effect.kind is Kind.INTENT:
        if kind is not Kind.RESULT:
            _count_doubt(tally, effect)
        if kind is not Kind.DOUBT and header.outcome is not Outcome.ESCALATED:
            tally.doubted.pop(effect.id, None)
            _add_to_tool(tally, effect.name, "failed", header.outcome is Outcome.REJECTED)


# Each is given the head as it was before the record.
_COUNTERS = {
    Kind.TURN: _count_turn,
    Kind.INTERRUPT: _count_live_call,
    Kind.FENCE: _count_opening,
    Kind.END: _count_open_effects,
    Kind.CALL: _count_read,
    Kind.INTENT: _count_intent,
    Kind.DOUBT: _count_effect_outcome,
    Kind.RESULT: _count_effect_outcome,
    Kind.DECISION: _count_effect_outcome,
}


def _count_doubt(tally: Tally, effect: Subject) -> None:
    if effect.id not in tally.doubted:
        tally.doubted[effect.id] = 1
        _add_to_tool(tally, effect.name, "in_doubt")


def _count_review(tally: Tally, record: Record, subject: Subject) -> None:
    header = record.header
    if subject.kind is Kind.INTENT:  # Any other review of a doubt may be closed by a retry, with nobody having seen it.
        needs_person = header.kind is Kind.DECISION or header.event == "effect_held"
    else:
        needs_person = subject.stage is Stage.IN_REVIEW and not subject.sampled
    if needs_person:
        tally.counts["person"] = 1
    if subject.kind is Kind.HANDOFF and subject.id == record.id:
        _add(tally.counts, "handoffs")
    elif subject.kind is Kind.PROPOSAL and subject.id == record.id:
        _add(tally.counts, "approvals")
    elif subject.kind is Kind.PROPOSAL and subject.closed_as:
        _add(tally.counts, REFUSED if says_refused(header) else str(subject.closed_as))
        if subject.closed_as in (Outcome.APPROVED, Outcome.OVERRIDDEN):
            _add_wait(tally.approval_ms, header.at - subject.since)


def _add(counts: Counts, name: str, amount: int = 1) -> None:
    counts[name] = counts.get(name, 0) + amount


def _add_to_tool(tally: Tally, effect: str | None, name: str, amount: int = 1) -> None:
    if amount:
        _add(tally.tools.setdefault(_name_within_limit(tally.tools, tool_of(effect or OTHER)), {}), name, amount)


def _name_within_limit(known: Collection[str], name: str) -> str:
    return name if name in known or len(known) < NAMES_PER_RUN_MAX else OTHER


def _add_wait(waits: Counts, microseconds: int) -> None:
    # The two times may come from different machines' clocks.
    _add(waits, str(round(float(f"{max(microseconds, 0) / 1000:.2g}"))))
