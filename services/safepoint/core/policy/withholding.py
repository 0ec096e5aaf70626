"""Decides which of the agent's conclusions a reviewer may not see until they have given their own."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Self

from safepoint.core.log.head import Head, Subject
from safepoint.core.log.records import Kind, Record
from safepoint.core.log.view import data_of
from safepoint.core.names import find_person
from safepoint.core.state.values import Json

WITHHELD = "[withheld]"

_NUMBER = re.compile(r"(?<![a-z\d])\d+(?:[.,]\d+)*")  # Not the end of a reference such as "A17".
_WORD = re.compile(r"[^\W\d_]+")
_REFERENCE = re.compile(r"(?=\D*\d)\S{1,64}")  # Such as an order's number.
_STEM_CHARS = 5  # So "fraud" finds "fraudulent", and "refund" finds "refunded".
_FIRST_UNSPACED_LETTER = "\u0e00"  # Thai, Chinese and Japanese come after it, and put no spaces between words.
_COMMON_WORDS = frozenset(
    {"the", "and", "for", "you", "your", "are", "was", "were", "has", "have", "had", "not", "that", "this", "with"}
    | {"from", "will", "can", "our", "they", "their", "been", "but", "its", "there", "which", "should", "would"}
)


class Timing(IntEnum):
    """When the agent wrote something, against the turn in which it reached a withheld conclusion."""

    EARLIER = 0  # Withheld if it has one of the conclusion's numbers, or all of its texts.
    LATER = 1  # Also if it has any of the conclusion's words.
    SAME_TURN = 2  # It may say the same in other words, so only numbers and references that differ are shown.
    UNKNOWN = 3  # The conclusion is in another run, and was not read. Nothing is shown.


class Withholding:
    """Takes the conclusions that a reader has yet to assess out of what the agent wrote, and leaves the rest.

    A text or a field is withheld whole, as the words around a gap would tell what was in it.
    """

    def __init__(self, subjects: Iterable[Subject] = (), records: Iterable[Record] = ()) -> None:
        """`records` has those of `subjects`. If it lacks one, as a fork's do, all that the agent wrote is withheld."""
        self.subjects = {each.id: each for each in subjects}
        self.fields = {each.name for each in self.subjects.values() if each.kind is Kind.CLAIM}
        found = [each for each in records if each.id in self.subjects] if self.subjects else []
        self._least = Timing.EARLIER if len(found) == len(self.subjects) else Timing.UNKNOWN
        conclusions = [_values_of(each) for each in found]
        values = [value for each in conclusions for value in each]
        self._numbers = {number for each in values for number in _numbers(each)}
        self._phrases = [{_phrase(value) for value in each if _WORD.search(value)} for each in conclusions]
        names = [_folded(each.name) for each in self.subjects.values()]
        self._stems = {stem for each in (*values, *names) for stem in _stems(each)}

    @classmethod
    def of(cls, head: Head, records: Iterable[Record], reviewer: str | None, now: int) -> Self:
        return cls(unassessed(head, reviewer, now), records)

    def __bool__(self) -> bool:
        return bool(self.subjects)

    def hides(self, text: str, timing: Timing = Timing.SAME_TURN) -> bool:
        """Whether these words of the agent's, or of another reviewer's, could give a conclusion away."""
        return bool(self) and (max(timing, self._least) >= Timing.SAME_TURN or self._repeats(text, timing))

    def data(self, value: Json, timing: Timing = Timing.SAME_TURN) -> Json:
        """Return a copy of a call's arguments or result, with `WITHHELD` for each part that could give one away."""
        if not self or value is None:
            return value
        if self._least is Timing.UNKNOWN:
            return WITHHELD
        if isinstance(value, list):
            return [self.data(each, timing) for each in value]
        if isinstance(value, dict):
            kept = {key: each for key, each in value.items() if not self._repeats(key, Timing.EARLIER)}
            shown = {key: WITHHELD if key in self.fields else self.data(each, timing) for key, each in kept.items()}
            return shown if len(kept) == len(value) else shown | {WITHHELD: WITHHELD}
        is_reference = not isinstance(value, bool) and _REFERENCE.fullmatch(str(value))
        is_hidden = self._repeats(str(value), timing) if is_reference else self.hides(str(value), timing)
        return WITHHELD if is_hidden else value

    def evidence(self, value: Json) -> Json:
        """Return what the agent looked up before it concluded. A gap in that would show which part it had chosen."""
        if self._least is Timing.UNKNOWN:
            return self.data(value)
        if isinstance(value, dict) and self.fields:
            return {key: WITHHELD if key in self.fields else self.evidence(each) for key, each in value.items()}
        return [self.evidence(each) for each in value] if isinstance(value, list) and self.fields else value

    def facts(self, facts: dict[str, Json]) -> dict[str, Json]:
        """Return the facts, without those on a field under review, and with no value that repeats a conclusion."""
        return {name: self.data(value, Timing.LATER) for name, value in facts.items() if name not in self.fields}

    def _repeats(self, text: str, timing: Timing) -> bool:
        text = _folded(text)
        phrase = _phrase(text)
        if not self._numbers.isdisjoint(_numbers(text)):
            return True
        # One value of several, such as an order's number, is mostly what the case is about.
        enough = all if timing is Timing.EARLIER else any
        if any(phrases and enough(each in phrase for each in phrases) for phrases in self._phrases):
            return True
        return timing > Timing.EARLIER and not self._stems.isdisjoint(_stems(text))


def _values_of(record: Record) -> list[str]:
    """Return the texts and numbers of a claim or a proposal. An approval's conclusion only names its tool."""
    data, is_approval = data_of(record), record.header.event == "approval_requested"
    parts = [data.get("value"), data.get("action"), None if is_approval else data.get("conclusion")]
    return [_folded(str(each)) for each in _leaves(parts) if not isinstance(each, bool | None)]


def _leaves(value: Json) -> Iterator[Json]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)).casefold()


def _numbers(text: str) -> set[str]:
    """Return each number's significant digits, so that 49.5, "49,50" and 4950 pence are the same."""
    return {"".join(str(int(each)) for each in found if each.isdecimal()).strip("0") for found in _NUMBER.findall(text)}


def _phrase(text: str) -> str:
    """Return the words and numbers, spaced so that one phrase is in another only where a word begins."""
    parts = re.findall(r"[^\W_]+", text)
    spaced = "".join(each if each[0] >= _FIRST_UNSPACED_LETTER else f" {each}" for each in parts)
    return f"{spaced} " if parts and len(parts[-1]) < _STEM_CHARS and parts[-1].isascii() else spaced


def _stems(text: str) -> set[str]:
    stems = set()
    for word in _WORD.findall(text):
        if word[0] >= _FIRST_UNSPACED_LETTER:
            stems |= {word[index : index + 2] for index in range(len(word) - 1)}
        elif len(word) > 2 and word not in _COMMON_WORDS:
            stems.add(word.removesuffix("s")[:_STEM_CHARS])
    return stems


def unassessed(head: Head, reviewer: str | None, now: int) -> list[Subject]:
    """Return the run's open claims and proposals that `reviewer` has not assessed, with those still at the gate."""
    return [
        each
        for each in head.subjects.values()
        if each.kind in (Kind.CLAIM, Kind.PROPOSAL) and not has_assessed(each, reviewer) and not is_expired(each, now)
    ]


def reviews_to_assess_first(subject: Subject, head: Head, reviewer: str | None, now: int) -> list[str]:
    """Return the ids of the reviews that `reviewer` must assess before seeing `subject`, which may repeat them."""
    ids = [each.id for each in unassessed(head, reviewer, now)]
    if subject.id in ids:
        return [subject.id]
    return [] if subject.kind in (Kind.CLAIM, Kind.PROPOSAL) and has_assessed(subject, reviewer) else ids


def has_assessed(subject: Subject, reviewer: str | None) -> bool:
    """Whether the reviewer has given their own conclusion in the review's present round."""
    return find_person(reviewer, subject.assessors) is not None


def is_expired(subject: Subject, now: int) -> bool:
    return subject.due is not None and now >= subject.due
