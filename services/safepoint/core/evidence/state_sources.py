"""The sources in a run's live state: each top-level key, and the chat messages anywhere in it."""

from collections.abc import Iterable, Iterator
from typing import Any

from safepoint.core.evidence.own_words import is_inference, is_quote_key
from safepoint.core.evidence.sources import STATE, TRANSCRIPT, Source, SourceIndex
from safepoint.core.evidence.texts import Texts, fields_of

_Key = tuple[str, str | None, str | None, str]  # A key of the state, a message's speaker and tool, and a text.


class StateSources:
    """Keeps the sources of the last state that it was given, so that an unchanged text is not prepared again."""

    def __init__(self) -> None:
        self._sources: dict[_Key, Source] = {}

    def index(self, states: Iterable[Any], *, has_transcript: bool) -> SourceIndex:
        """With `has_transcript`, the chat messages are the run's transcript, as it is not a conversation's."""
        last, keys = self._sources, [key for state in states for key in _texts_of(state)]
        self._sources = {key: last.get(key) or _source(key, has_transcript) for key in keys}
        return SourceIndex(map(self._sources.__getitem__, keys))


def _texts_of(state: Any) -> Iterator[_Key]:
    fields = fields_of(state) or {}
    has_own_quotes = is_inference(fields)  # A model's output was merged into the state.
    for key, value in fields.items():
        if value is None or (has_own_quotes and is_quote_key(key)):
            continue
        if isinstance(value, str):
            yield str(key), "text", None, value
            continue
        texts = Texts(value, is_state=True)
        if texts.text not in ("", "[]", "{}"):
            yield str(key), None, None, texts.text
        for message in texts.messages:
            yield str(key), *message


def _source(key: _Key, has_transcript: bool) -> Source:
    field, speaker, tool, text = key
    if speaker not in ("customer", "tool"):
        return Source((f"{STATE}.{field}", STATE, field), text, is_state=True, is_prepared=speaker is None)
    names = filter(None, [tool, has_transcript and TRANSCRIPT, f"{STATE}.{field}", STATE, field])
    return Source([str(each) for each in names], text, is_customers=speaker == "customer")
