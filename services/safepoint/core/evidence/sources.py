"""The sources that a claim may cite: what a run has been told, under the names by which an agent knows it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import orjson

from safepoint.core.evidence.matching import Excerpt, Span, reduced, without_escapes
from safepoint.core.evidence.texts import whole_text
from safepoint.core.state.values import Json

TRANSCRIPT, CONTEXT, INPUT, STATE = "transcript", "context", "input", "state"

# A tool that repeats an argument of this many words gives the agent its own sentence back. A shorter one is an id.
_ECHO_WORDS_MIN = 4


def name_key(name: str) -> str:
    return name.strip().casefold()


class Source:
    """One message, result or other value. It is prepared for searching only when first needed, and only once."""

    def __init__(
        self,
        names: Sequence[str],
        value: Json,
        *,
        arguments: dict[str, Json] | None = None,
        is_customers: bool = False,
        is_state: bool = False,
        is_prepared: bool = False,
    ) -> None:
        """The first of `names` is the one that reviewers see. With `is_prepared`, `value` is already quotable text."""
        self.names, self.is_customers, self.is_state = names, is_customers, is_state
        self._value, self._arguments, self._is_prepared = value, arguments or {}, is_prepared

    @cached_property
    def text(self) -> str:
        """What may be quoted from it."""
        if self._is_prepared:
            return without_escapes(self._value)
        return without_escapes(whole_text(self._value, is_state=self.is_state))

    @cached_property
    def unfiltered(self) -> bytes:
        """The whole value, reduced. It is quick to make, and rules out most sources before `text` is needed."""
        value = self._value
        return reduced(without_escapes(value if isinstance(value, str) else orjson.dumps(value).decode()))

    @cached_property
    def _reduced(self) -> bytes:
        return self.unfiltered if self.text == self._value else reduced(self.text)

    def find(self, excerpt: Excerpt) -> list[Span] | None:
        """Return where the excerpt is in `text`, or None."""
        if not excerpt.may_be_in(self.unfiltered) or self._is_echo(excerpt):
            return None
        return excerpt.find(self.text, self._reduced)

    def _is_echo(self, excerpt: Excerpt) -> bool:
        sentences = (each for each in self._arguments.values() if isinstance(each, str))
        return any(len(each.split()) >= _ECHO_WORDS_MIN and excerpt.may_be_in(reduced(each)) for each in sentences)


class SourceIndex:
    """Sources, oldest first."""

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self.all: list[Source] = []
        self._by_name: dict[str, list[Source]] = {}
        self.add(sources)

    def add(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self.all.append(source)
            for name in source.names:
                self._by_name.setdefault(name_key(name), []).append(source)

    @property
    def names(self) -> Iterable[str]:
        return self._by_name.keys()

    def named(self, key: str) -> list[Source]:
        return self._by_name.get(key, [])
