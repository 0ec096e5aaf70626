"""A message that a consumer could not read, kept whole with its cause."""

from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict

from safepoint.core.limits import MESSAGE_BYTES_MAX, RECORD_BYTES_MAX
from safepoint.core.log.codec import parse
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports import Message, Topic

_OWNER = "dead letter"
_NO_MESSAGE: dict[str, Any] = {"key": None, "value": None, "headers": []}


class DeadLetter(BaseModel):
    """Each consumer that refuses a message writes one. A retry or an erasure writes another, which says so."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    v: Literal[1]
    consumer: str
    cause: str
    at: int
    topic: Topic
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    too_large: bool = False  # To copy: the message is only at its offset.
    retried: bool = False
    erased: bool = False
    encrypted: str | None = None  # With encryption on, `key`, `value` and `headers` are in here.

    @property
    def id(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"

    def as_message(self, keys: Keyring = NO_KEYS, bytes_max: int = MESSAGE_BYTES_MAX) -> tuple[bytes, bytes]:
        """Return the letter's key and value. One that would be over `bytes_max` leaves its message out."""
        letter = self
        if keys:
            stored = keys.encrypt(self.model_dump_json(include=set(_NO_MESSAGE)).encode(), _OWNER, self.id)
            letter = self.model_copy(update=_NO_MESSAGE | {"encrypted": orjson.loads(stored)})
        if len(value := letter.model_dump_json().encode()) > bytes_max:
            value = self.model_copy(update=_NO_MESSAGE | {"too_large": True}).model_dump_json().encode()
        return self.id.encode(), value

    def decrypted(self, keys: Keyring) -> "DeadLetter":
        if self.encrypted is None:
            return self
        message = orjson.loads(keys.decrypt(orjson.dumps(self.encrypted), _OWNER, self.id))
        return parse(DeadLetter, orjson.dumps(self.model_dump(mode="json", exclude={"encrypted"}) | message))

    def closed(self, how: Literal["retried", "erased"]) -> "DeadLetter":
        return self.model_copy(update=_NO_MESSAGE | {"encrypted": None, how: True})


def dead_letter(message: Message, consumer: str, cause: str, at: int) -> DeadLetter:
    parts = [message.key, message.value, *(value for _, value in message.headers)]
    size = sum(len(part or b"") for part in parts) + sum(6 * len(name) + 8 for name, _ in message.headers)
    fits = size <= RECORD_BYTES_MAX + 4096  # Encryption adds base64 again, but compresses first.
    return DeadLetter(
        v=1,
        consumer=consumer,
        cause=cause,
        at=at,
        topic=message.topic,
        partition=message.partition,
        offset=message.offset,
        key=message.key if fits else None,
        value=message.value if fits else None,
        headers=list(message.headers) if fits else [],
        too_large=not fits,
    )
