"""An operator's order to skip one message of a stored topic. It follows that message in its partition, under its key.

So it lasts as long as the message does, and whoever reads the one finds the other.
"""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from safepoint.core.log.records import Hash, Instant, Name
from safepoint.core.names import hash_of, key_of

if TYPE_CHECKING:  # The ports import this module.
    from safepoint.core.ports import Message

REASON_CHARS_MAX = 1000

_PREFIX = b'{"skip":'


class Skip(BaseModel):
    skip: int = Field(ge=0, description="The offset of the message to skip.")
    v: Literal[1]
    digest: Hash = Field(description="Of that message's value, as a topic that is made again reuses its offsets.")
    at: Instant
    actor: Name
    reason: Annotated[str, StringConstraints(min_length=1, max_length=REASON_CHARS_MAX, pattern=r"^[^\x00]*$")]
    tenant: Name | None = Field(None, description="The message's, if that could be read.")
    run_key: Hash | None = None
    customer_key: Hash | None = None

    @property
    def id(self) -> str:
        return key_of("skip", str(self.skip), self.digest)


@dataclass(frozen=True, slots=True)
class Skipped:
    """A message that is kept beside its skip, and is not folded."""

    skip: Skip
    message: "Message"


def read_skip(message: "Message") -> Skip | None:
    if message.value and message.value.startswith(_PREFIX):
        with contextlib.suppress(ValidationError):
            return Skip.model_validate_json(message.value)
    return None


class Skips(dict[tuple[int, str], Skip]):
    """The skips that were found in one partition."""

    def remember(self, message: "Message") -> Skip | None:
        """Remember the message if it is a skip, and return it if it is new. Of two alike, the first stands."""
        if (skip := read_skip(message)) is None or (skip.skip, skip.digest) in self:
            return None
        self[skip.skip, skip.digest] = skip
        return skip

    def of(self, message: "Message") -> Skip | None:
        if any(offset == message.offset for offset, _ in self):
            return self.get((message.offset, hash_of(message.value or b"")))
        return None
