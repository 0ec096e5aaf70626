"""Finds uncertainty markers in a claim's value, with a bounded amount of work whatever the value is.

Unicode normalisation can make a text 18 times as long, and takes quadratic time on a run of combining marks.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from safepoint.core.state.values import Json

# Counted after normalisation. ASCII needs none, so only the search bounds it.
NON_ASCII_CHARS_MAX = 1_000_000
# The text's length times that of the markers. The default markers fit with the largest record.
_SEARCH_STEPS_MAX = 10**9
# A piece starts with the letter that its marks may belong to, and takes in the marks and jamo of its last letter.
_PIECE = re.compile(r"[^\x80-\U0010ffff]?[^\x00-\x7f]{1,256}[\u0300-\u036f\u1160-\u11ff\u3099\u309a\uff9e\uff9f]{0,8}")


class TooLarge(Exception):
    """The search would take too long."""


def has_marker(value: Json, markers: tuple[str, ...]) -> bool:
    if not markers:
        return False
    text = _folded("\0".join(_strings(value)))
    if len(text) * sum(map(len, markers)) > _SEARCH_STEPS_MAX:
        raise TooLarge
    return any(words[0] in text and _pattern(words).search(text) for words in map(_words, markers))


def _strings(value: Json) -> Iterator[str]:
    unread = [value]
    while unread:
        item = unread.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            unread += item.values()
        elif isinstance(item, list):
            unread += item


def _folded(text: str) -> str:
    left = NON_ASCII_CHARS_MAX

    def normalised(piece: re.Match[str]) -> str:
        nonlocal left
        result = unicodedata.normalize("NFKC", piece[0])
        if (left := left - max(len(result), len(piece[0]))) < 0:
            raise TooLarge
        return result

    if not text.isascii():
        text = _PIECE.sub(normalised, text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return text.casefold()


@lru_cache(maxsize=1024)
def _words(marker: str) -> tuple[str, ...]:
    return tuple(_folded(marker).split()) or (marker,)


@lru_cache(maxsize=1024)
def _pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    """Match the words whole. The pattern begins with a literal, which `re` looks for many times faster."""
    first, *rest = map(re.escape, words)
    before = rf"(?<!\w(?s:.){{{len(words[0])}}})" if _needs_word_boundary(words[0][0]) else ""
    after = r"(?!\w)" if _needs_word_boundary(words[-1][-1]) else ""
    return re.compile(r"\s+".join([first + before, *rest]) + after)


def _needs_word_boundary(char: str) -> bool:
    """Return False for punctuation, Chinese and Japanese, which need no space before the next word."""
    return char.isalnum() and unicodedata.east_asian_width(char) != "W"
