"""How a conversation's runs are named.

Channels reuse their ids for ever, and those are often phone numbers. So a conversation is known by a hash, and its runs
are numbered from 1: `support-3f9c…-1`, then `-2`. A run exists only once the one before it is over.
"""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

from safepoint.core.errors import InvalidArgument
from safepoint.core.names import RunRef, check_name, key_of

_NAME = r"[A-Za-z0-9_.-]{1,64}"
_HASH_CHARS = 24
_RUN_ID = re.compile(rf"({_NAME})-([0-9a-f]{{{_HASH_CHARS}}})-([1-9][0-9]{{0,9}})")
_WORK_HINT = "conversation:"


def check_conversation_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise InvalidArgument("A conversation's name must be 1 to 64 letters, digits, dots, dashes or underscores.")
    return name


@dataclass(frozen=True, slots=True)
class ConversationRef:
    tenant: str
    name: str
    hash: str

    @classmethod
    def of(cls, salt: str, tenant: str, name: str, conversation_id: str) -> Self:
        """`salt` is the backend's `conversation_salt`."""
        names = check_conversation_name(name), check_name(conversation_id, "conversation's id")
        return cls(tenant, name, key_of("conversation", salt, tenant, *names)[:_HASH_CHARS])

    @classmethod
    def of_run(cls, ref: RunRef) -> tuple[Self, int] | None:
        """Return the run's conversation and its number there, or None if its id is not of that form."""
        found = _RUN_ID.fullmatch(ref.id)
        return None if found is None else (cls(ref.tenant, found[1], found[2]), int(found[3]))

    @property
    def key(self) -> str:
        return key_of(self.tenant, self.name, self.hash)

    def run(self, number: int) -> RunRef:
        return RunRef(self.tenant, f"{self.name}-{self.hash}-{number}")

    def message_id(self, given: str) -> str:
        """Return a message's id as headers have it. A channel's own may hold the customer's address."""
        return key_of(self.hash, check_name(given, "message's id"))


def reply_hint(conversation: ConversationRef) -> str:
    """Return the hint that one of the conversation's turns has ended."""
    return f"reply:{conversation.key}"


def work_hint(ref: RunRef) -> str:
    """Return the hint that a conversation's run has work. It names the run, so that a host needs no Postgres."""
    return f"{_WORK_HINT}{ref.id}/{quote(ref.tenant, safe='')}"


def run_of_hint(hint: str) -> RunRef | None:
    run_id, _, tenant = hint.removeprefix(_WORK_HINT).partition("/")
    return RunRef(unquote(tenant), run_id) if hint.startswith(_WORK_HINT) and run_id and tenant else None
