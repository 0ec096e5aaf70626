"""Checks one piece of evidence against a run's sources, and cuts out the passage that reviewers see."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator

from safepoint.core.evidence.matching import Excerpt, Span
from safepoint.core.evidence.sources import TRANSCRIPT, Source, SourceIndex, name_key
from safepoint.core.evidence.texts import FIELD_BREAK
from safepoint.core.log.records import Evidence, EvidenceCheck

_AROUND_CHARS = 200
_PASSAGE_CHARS_MAX = 2000
_GAP = " … "
_KIND_PREFIX = re.compile(r"\A(?:tool|effect|signal|call):\s*")
_PLACE = re.compile(r"[:/.\[]")


def check(
    cited: str, quoted: str, indexes: Callable[[], Iterable[SourceIndex]], is_unread: Callable[[str], bool]
) -> EvidenceCheck:
    """Look for an excerpt in the source that it cites or, if the run has none of that name, in the other sources.

    `indexes` may build each index only when it is reached. `is_unread` tells the names that are in none of them.
    """
    excerpt = Excerpt.of(quoted)
    for name in names_meant(cited):
        searched: list[Source] = []
        if found := _search(excerpt, (index.named(name) for index in indexes()), searched):
            return found
        if is_unread(name) or any(each.text for each in searched):
            return EvidenceCheck(found=False)
    # Bare text in the state may be the model's own. It stands in for a transcript only if the run has none.
    has_transcript = functools.cache(lambda: any(index.named(TRANSCRIPT) for index in indexes()))
    groups = ([each for each in index.all if not (each.is_state and has_transcript())] for index in indexes())
    found = _search(excerpt, groups, []) if excerpt.parts else None
    return found or EvidenceCheck(found=False)


def not_found_words(evidence: Evidence, outcome: EvidenceCheck) -> str:
    """Return what a reviewer is told of evidence that was not found."""
    if outcome.incomplete:
        return "Not found, though some of the run's sources could not be read. Check it before you rely on it."
    if Excerpt.of(evidence.excerpt).parts:
        return "Not found. The run has no record of these words from this source. The agent may have made them up."
    return "Not found. The run has no source of this name, and the agent quoted nothing."


def names_meant(cited: str, key: Callable[[str], str] = name_key) -> Iterable[str]:
    """Return what a citation may name, most exact first. `transcript:12` is a place in `transcript`."""
    exact = key(cited)
    bare = _KIND_PREFIX.sub("", exact)
    return dict.fromkeys([exact, bare, _PLACE.split(bare, maxsplit=1)[0].strip()])


def _search(excerpt: Excerpt, groups: Iterable[list[Source]], searched: list[Source]) -> EvidenceCheck | None:
    """Search each group newest first, and add to `searched` each source that lacks the excerpt."""
    for group in groups:
        for source in reversed(group):
            if not excerpt.parts:
                if source.text:
                    return EvidenceCheck(found=True, source=source.names[0])
            elif spans := source.find(excerpt):
                return _found(source, spans)
        searched += group
    # A quote may run over several of the customer's messages.
    said = [each for each in searched if each.is_customers]
    if excerpt.parts and len(said) > 1 and excerpt.may_be_in(b"".join(each.unfiltered for each in said)):
        joined = Source((TRANSCRIPT,), "\n".join(each.text for each in said), is_prepared=True)
        if spans := joined.find(excerpt):
            return _found(joined, spans)
    return None


def _found(source: Source, spans: list[Span]) -> EvidenceCheck:
    passage, marks = "", []
    for piece, is_match in _pieces(source, spans):
        room, start = _PASSAGE_CHARS_MAX - len(passage), len(passage)
        text = piece.replace(FIELD_BREAK, "").encode(errors="replace").decode()
        passage += text if len(text) <= room else f"{text[:room]}…"
        if is_match:
            marks.append((start, len(passage)))
        if len(passage) >= _PASSAGE_CHARS_MAX:
            break
    return EvidenceCheck(found=True, source=source.names[0], passage=passage, marks=marks)


def _pieces(source: Source, spans: list[Span]) -> Iterator[tuple[str, bool]]:
    """Yield the matches and the text around them. A state's other fields are left out: they may hold the conclusion."""
    text, start, end = source.text, spans[0].start, spans[-1].end
    before, after = text[max(0, start - _AROUND_CHARS) : start], text[end : end + _AROUND_CHARS]
    if source.is_state:
        before, after = before.rpartition(FIELD_BREAK)[2], after.partition(FIELD_BREAK)[0]
    yield f"…{before}" if len(before) < start else before, False
    for span in spans:
        gap = text[start : span.start]
        yield _GAP if len(gap) > _AROUND_CHARS or (source.is_state and FIELD_BREAK in gap) else gap, False
        yield text[span.start : span.end], True
        start = span.end
    yield f"{after}…" if end + len(after) < len(text) else after, False
