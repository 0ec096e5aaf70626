"""The items of a run's story. Each has a macro in templates/run_story.html, which `shape` names."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from safepoint.core.chat.chat_forms import Speaker
from safepoint.core.log.records import Record
from safepoint.core.state.values import Json

Tone = Literal["quiet", "plain", "person", "good", "warn", "crash"]


@dataclass(slots=True, kw_only=True)
class Said:
    """A message. A conversation's stays in its `record` until a page needs the text."""

    shape: ClassVar[str] = "said"
    at: int
    speaker: Speaker
    text: str = ""
    record: Record | None = None
    is_cut_off: bool = False
    heard: str | int | None = None  # What reached the customer, if they talked over a finished reply.
    is_withheld: bool = False


@dataclass(slots=True, kw_only=True)
class Call:
    """A call of a tool, or an effect, with all that became of it.

    An `action` changes the world, and a `look_up` only reads. A `tool` is known only from chat messages, which do not
    say which it is. A `model` is an effect that asks a model.
    """

    shape: ClassVar[str] = "call"
    at: int
    name: str
    role: Literal["action", "look_up", "tool", "model"]
    status: str
    arguments: Json = None
    result: Json = None
    key: str | None = None
    effect: str | None = None  # Its name in the journal.
    review: str | None = None  # Its approval's id.
    intent: str | None = None  # Its effect's id, which is also that of a review of its doubt.
    tries: int = 0
    decided_by: str | None = None
    decision: str | None = None
    settled_by: str | None = None
    turn_start: int = 0  # The index of the first item of its turn.


@dataclass(slots=True, kw_only=True)
class Question:
    """A claim, a proposal, a handoff or a checkpoint that a person checks."""

    shape: ClassVar[str] = "question"
    at: int
    id: str
    kind: Literal["claim", "proposal", "handoff", "checkpoint"]
    name: str
    status: str
    text: str = ""
    value: Json = None
    decided_by: str | None = None
    decided_value: Json = None
    turn_start: int = 0
    is_repeated: bool = False  # Its turn ran again, and made the same claim.
    is_withheld: bool = False


@dataclass(slots=True, kw_only=True)
class Note:
    """Something that happened, as the sentence `who` `words` `name` `rest`. Only `words` and `rest` are our own."""

    shape: ClassVar[str] = "note"
    at: int
    tone: Tone
    words: str
    who: str | None = None
    name: str | None = None
    rest: str = ""
    text: str = ""  # A reason, a summary or an error.
    value: Json = None
    about: str | None = None  # The review that it answers.
    is_step: bool = False  # The agent's code chose `name`.
    is_end: bool = False


Item = Said | Call | Question | Note
