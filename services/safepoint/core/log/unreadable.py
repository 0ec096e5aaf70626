"""The stand-in for messages that a reader of the log could not take out of their batch."""

from dataclasses import dataclass

from safepoint.core.ports import Message


@dataclass(slots=True)
class Unreadable(Message):
    """A message with the batch's last offset and no key or value, so that every reader takes it for a bad record."""

    cause: str = ""
