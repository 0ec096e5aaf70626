"""Finds an excerpt in a text, as a model would have retyped it.

Letter case, spacing, quotation marks and punctuation at its ends do not matter, and an ellipsis stands for any text.
Everything else does. Both sides are reduced to bytes without those parts, so the search is one linear `find`.
"""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

_IGNORED = b" \t\n\r\f\v'\"`*\\"
_SUBSTITUTES = (
    dict.fromkeys("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f\u00ab\u00bb\u2039\u203a\u02bc\u2032", "")
    | dict.fromkeys("\u300c\u300d\u300e\u300f\u200b\u200c\u200d\u200e\u200f\u00ad\ufeff\u2028\u2029", "")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
)
_ELLIPSIS = re.compile(r"[\[(]?(?:\.\s?\.\s?\.+|\u2026)[\])]?")
# A point before a digit is part of a number.
_END_PUNCTUATION = re.compile(rb"\A(?:[,;:!?]|\.(?!\d))+|(?<![.,;:!?])[.,;:!?]+\Z")
_ESCAPE = re.compile(r"\\[nrt]|(?:\\u[0-9a-fA-F]{4})+")
_APOSTROPHES = "'\u2019"
_NUMBER_BEFORE = re.compile(r"(\d|\d[.,]|(?<![\w)\]])[-\u2212.])\Z")
_NUMBER_AFTER = re.compile(r"[.,]?\d")
_WORD_BEFORE = re.compile(r"(?<![^\W\d_])[^\W\d_]*\Z")
_WORD_AFTER = re.compile(rf"(?:[^\W\d_]|[{_APOSTROPHES}])*")
_NEGATING_PREFIXES = frozenset({"un", "in", "im", "ir", "il", "non", "dis"})
_NEGATING_SUFFIX = re.compile(rf"n?[{_APOSTROPHES}]t\b|not\b|less\b")
_NEGATION = re.compile(rf"\b(not|no|never|cannot|without)\b|n[{_APOSTROPHES}]t\b")
# An excerpt this long may begin or end inside a word. A shorter one would be found in other words by chance.
_CUT_WORD_BYTES_MIN = 12
# An ellipsis may not stand for a negation and so few words.
_SHORT_GAP_WORDS = 2
_EDGE_CHARS = 40
# Past this many matches inside other numbers or words, a text counts as lacking the excerpt. Each takes microseconds.
_UNSOUND_MATCHES_MAX = 5000
# ASCII is reduced many times faster, so a long text with a few other characters is taken in blocks.
_BLOCK_CHARS = 1024


class Span(NamedTuple):
    start: int
    end: int


def reduced(text: str) -> bytes:
    if not text.isascii():
        if len(text) > _BLOCK_CHARS:
            return b"".join(reduced(text[start : start + _BLOCK_CHARS]) for start in range(0, len(text), _BLOCK_CHARS))
        text = unicodedata.normalize("NFKD", text)
        for character, substitute in _SUBSTITUTES.items():
            if character in text:
                text = text.replace(character, substitute)
    data = text.encode().lower() if text.isascii() else text.casefold().encode(errors="replace")
    return data.translate(None, _IGNORED)


def without_escapes(text: str) -> str:
    """Return text that may be JSON with its escapes as the characters that a model would have retyped."""
    return _ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), text) if "\\" in text else text


@dataclass(frozen=True, slots=True)
class Excerpt:
    parts: tuple[bytes, ...]  # Reduced. There are none if it has no content.

    @classmethod
    def of(cls, text: str) -> "Excerpt":
        parts = (_END_PUNCTUATION.sub(b"", reduced(each)) for each in _ELLIPSIS.split(without_escapes(text)))
        return cls(tuple(filter(None, parts)))

    def may_be_in(self, reduced_text: bytes) -> bool:
        """Whether the text has its parts in order. That is far quicker to learn than whether they are a sound match."""
        offset = 0
        for part in self.parts:
            if (offset := reduced_text.find(part, offset)) < 0:
                return False
            offset += len(part)
        return True

    def find(self, text: str, reduced_text: bytes) -> list[Span] | None:
        """Return where each of its parts is in the text, in order, or None. `text` has had its escapes removed."""
        if not self.may_be_in(reduced_text):
            return None
        spans: list[Span] = []
        position, offset, is_long = _Position(text), 0, sum(map(len, self.parts)) >= _CUT_WORD_BYTES_MIN
        unsound = 0
        for index, part in enumerate(self.parts):
            # An ellipsis stands between whole words. Otherwise a few letters at a time could spell anything.
            may_cut = is_long and index == 0, is_long and index == len(self.parts) - 1
            while True:
                if (offset := reduced_text.find(part, offset)) < 0 or unsound > _UNSOUND_MATCHES_MAX:
                    return None
                start = position.after(offset + 1) - 1
                span = Span(start, position.ahead(offset + len(part)))
                if _has_sound_edges(text, span, *may_cut) and not (spans and _hides_negation(text, spans[-1], span)):
                    break
                offset, unsound = offset + max(1, len(part) // 2), unsound + 1
            spans.append(span)
            offset += len(part)
        return spans


class _Position:
    """Follows an offset of the reduced text in the text itself. It only moves forward, so the search is linear."""

    def __init__(self, text: str, index: int = 0, offset: int = 0) -> None:
        self._text, self._index, self._offset = text, index, offset

    def after(self, offset: int) -> int:
        """Move to the end of the shortest start of the text that reduces to `offset` bytes, and return its length."""
        while (missing := offset - self._offset) > 0 and self._index < len(self._text):
            piece = self._text[self._index : self._index + missing]
            while (size := len(reduced(piece))) > missing and len(piece) > 1:  # Some characters take several bytes.
                piece = piece[: len(piece) // 2]
            if size >= missing and not piece.isascii():  # It may end with characters that reduce to nothing.
                piece = piece[: max(1, len(piece) // 2)]
                size = len(reduced(piece))
            self._index, self._offset = self._index + len(piece), self._offset + size
        return self._index

    def ahead(self, offset: int) -> int:
        return _Position(self._text, self._index, self._offset).after(offset)


def _has_sound_edges(text: str, span: Span, may_cut_first: bool, may_cut_last: bool) -> bool:
    """Whether the match takes whole numbers, and does not leave off what negates its first or last word."""
    first, last = text[span.start], text[span.end - 1]
    before, after = text[max(0, span.start - _EDGE_CHARS) : span.start], text[span.end : span.end + _EDGE_CHARS]
    if (first.isdigit() and _NUMBER_BEFORE.search(before)) or (last.isdigit() and _NUMBER_AFTER.match(after)):
        return False
    prefix = found[0].lower() if _is_spaced_letter(first) and (found := _WORD_BEFORE.search(before)) else ""
    suffix = found[0].lower() if _is_spaced_letter(last) and (found := _WORD_AFTER.match(after)) else ""
    if prefix in _NEGATING_PREFIXES or _NEGATING_SUFFIX.match(suffix):
        return False
    return (may_cut_first or not prefix) and (may_cut_last or not suffix[:1].isalpha())


def _is_spaced_letter(character: str) -> bool:
    """Return False for Chinese and Japanese too, which put no spaces between words."""
    return character.isalpha() and unicodedata.east_asian_width(character) != "W"


def _hides_negation(text: str, earlier: Span, later: Span) -> bool:
    if later.start - earlier.end > _EDGE_CHARS:
        return False
    gap = text[earlier.end : later.start].lower()
    return len(gap.split()) <= _SHORT_GAP_WORDS and bool(_NEGATION.search(gap))
