"""What a conversation's listeners are given, and the cursors from which they resume."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import InvalidArgument
from safepoint.core.names import key_of

UtteranceKind = Literal["chunk", "reply", "restart"]

_CHECK_CHARS = 12
_CURSOR = re.compile(r"([1-9][0-9]{0,9})" + r"-([0-9]{1,18})" * 3 + r"-[0-9a-f]+")


@dataclass(frozen=True, slots=True)
class Utterance:
    """A part of a reply, a whole reply, or a `restart`: discard the chunks since the last reply or restart.

    Pass `cursor` to `sp.listen` as `after`, in any process, to go on from here.
    """

    kind: UtteranceKind
    value: Any
    cursor: str


@dataclass(frozen=True, slots=True)
class Place:
    """How far a listener has got in a conversation."""

    run: int
    turns: int = 0  # Of that run, which it has passed.
    attempt: int = 0  # The latest that it knows of, as the depth of the record that started it.
    chunks: int = 0  # Of that attempt, which it has been given.

    def as_cursor(self, conversation: ConversationRef) -> str:
        """Return the place as text. Its check tells a damaged cursor, or another conversation's, from a good one."""
        numbers = f"{self.run}-{self.turns}-{self.attempt}-{self.chunks}"
        return f"{numbers}-{key_of(conversation.key, numbers)[:_CHECK_CHARS]}"

    @classmethod
    def of_cursor(cls, conversation: ConversationRef, cursor: object) -> Self:
        found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if found and (place := cls(*map(int, found.groups()))).as_cursor(conversation) == cursor:
            return place
        raise InvalidArgument(
            "This is not a cursor of this conversation. Pass, unchanged, one that listening to the same conversation "
            "gave, or pass none to start with its open run."
        )
