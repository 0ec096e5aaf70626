"""The sources in a run's live state: each top-level key, and the chat messages anywhere in it."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from safepoint.core.evidence.own_words import is_inference, is_quote_key
from safepoint.core.evidence.sources import STATE, TRANSCRIPT, Source, SourceIndex
from safepoint.core.evidence.texts import Texts, fields_of

_Key = tuple[str, str | None, str | None, str]  # A key of the state, a message's speaker and tool, and a text.


class StateSources:
    """Keeps the sources of the last state that it was given, so that an unchanged text is not prepared again."""

    def __init__(self) -> None:
        self._sources: dict[_Key, Source] = {}
        self._texts: dict[tuple[str, bytes], list[_Key]] = {}  # By a key of the state, and its value as JSON.

    def index(self, states: Iterable[Any], *, has_transcript: bool) -> SourceIndex:
        """Index the text in these states as sources, reusing the last call's work for values that have not changed.

        With `has_transcript`, chat messages in a state count as the transcript. That is for a run with no conversation.
        """
        last_texts, last_sources, keys = self._texts, self._sources, list[_Key]()
        self._texts = {}
        for field, value in (each for state in states for each in _fields(state)):
            if isinstance(value, str):
                keys.append((field, "text", None, value))
            elif (dumped := _as_json(value)) is None:
                keys += _texts_of(field, value)
            else:
                self._texts[field, dumped] = last_texts.get((field, dumped)) or _texts_of(field, value)
                keys += self._texts[field, dumped]
        self._sources = {key: last_sources.get(key) or _source(key, has_transcript) for key in keys}
        return SourceIndex(map(self._sources.__getitem__, keys))


def _fields(state: Any) -> Iterator[tuple[str, Any]]:
    fields = fields_of(state) or {}
    has_own_quotes = is_inference(fields)  # A model's output was merged into the state.
    for key, value in fields.items():
        if value is not None and not (has_own_quotes and is_quote_key(key)):
            yield str(key), value


def _as_json(value: Any) -> bytes | None:
    """Return bytes that change when the value does, far sooner than its texts could be made. None if it has none."""
    try:
        return orjson.dumps(value, default=lambda each: fields_of(each) or repr(each))
    except TypeError:
        return None


def _texts_of(field: str, value: Any) -> list[_Key]:
    texts = Texts(value, is_state=True)
    rest: list[_Key] = [] if texts.text in ("", "[]", "{}") else [(field, None, None, texts.text)]
    return [*rest, *((field, *message) for message in texts.messages)]


def _source(key: _Key, has_transcript: bool) -> Source:
    field, speaker, tool, text = key
    if speaker not in ("customer", "tool"):
        return Source((f"{STATE}.{field}", STATE, field), text, is_state=True, is_prepared=speaker is None)
    names = filter(None, [tool, has_transcript and TRANSCRIPT, f"{STATE}.{field}", STATE, field])
    return Source([str(each) for each in names], text, is_customers=speaker == "customer")
