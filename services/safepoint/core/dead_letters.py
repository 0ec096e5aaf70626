"""A message that a consumer could not read, kept whole with its cause."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from safepoint.core.limits import RECORD_BYTES_MAX
from safepoint.core.ports import Message, Topic


class DeadLetter(BaseModel):
    """Each consumer that refuses a message writes one. A retry writes another, with `retried` set."""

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

    @property
    def id(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"

    def as_message(self) -> tuple[bytes, bytes]:
        return self.id.encode(), self.model_dump_json().encode()


def dead_letter(message: Message, consumer: str, cause: str, at: int) -> DeadLetter:
    parts = [message.key, message.value, *(value for _, value in message.headers)]
    size = sum(len(part or b"") for part in parts) + sum(6 * len(name) + 8 for name, _ in message.headers)
    fits = size <= RECORD_BYTES_MAX + 4096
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
