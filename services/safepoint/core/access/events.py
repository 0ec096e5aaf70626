"""Credentials, and the messages on the `access` topic that record and revoke them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from safepoint.core.log.records import Hash, Instant, Name
from safepoint.core.names import key_of
from safepoint.core.times import microseconds

AGENT_ROLE = "agent"
CREDENTIAL_HOURS_MAX = 24 * 366
# The topic has one partition. These keys let the gateway pass over sessions without parsing them.
TOKENS_KEY, SESSIONS_KEY = b"tokens", b"sessions"

CredentialKind = Literal["token", "session"]


@dataclass(frozen=True, slots=True)
class Credential:
    """Describes a token or a console session. Nothing in it lets anyone in."""

    id: str
    kind: CredentialKind
    tenant: str
    name: str
    role: str
    issued: int  # 0 for a token that does not say.
    expires: int
    token: str | None = None  # The id of the token that opened a session. None after single sign-on.
    # The token says that it was recorded. A topic that lacks that record may lack its revocation too.
    has_record: bool = field(default=False, compare=False)

    @classmethod
    def of_token(
        cls, tenant: str, name: str, role: str, issued: float, expires: float, *, has_record: bool = False
    ) -> Self:
        """Describe a token from its fields, whose times are in seconds.

        The id is a hash of the fields that every release's tokens have, so it is a stored format. A hash of the text
        would not do, as base64 has several spellings of one signature.
        """
        until = microseconds(expires)
        id = key_of("token", tenant, name, role, str(until))
        return cls(id, "token", tenant, name, role, microseconds(issued), until, has_record=has_record)


class AccessEventKind(StrEnum):
    TOKEN_ISSUED = "token_issued"
    TOKEN_REVOKED = "token_revoked"
    SIGNED_IN = "signed_in"
    SIGNED_OUT = "signed_out"
    SESSION_REVOKED = "session_revoked"
    NAME_REVOKED = "name_revoked"  # Every token and session so far of one name, in one tenant.
    ALL_REVOKED = "all_revoked"  # Every token and session so far, in every tenant.


_BEGINNINGS: dict[AccessEventKind, CredentialKind] = {
    AccessEventKind.TOKEN_ISSUED: "token",
    AccessEventKind.SIGNED_IN: "session",
}
_OF_SESSIONS = frozenset({AccessEventKind.SIGNED_IN, AccessEventKind.SIGNED_OUT, AccessEventKind.SESSION_REVOKED})
_REQUIRED_FIELDS = dict.fromkeys(_BEGINNINGS, ("subject", "tenant", "name", "role")) | {
    AccessEventKind.NAME_REVOKED: ("tenant", "name"),
    AccessEventKind.ALL_REVOKED: (),
}


class AccessEvent(BaseModel, frozen=True):
    """A token or a console session begins, or is revoked. The message holds no token and no cookie."""

    event: AccessEventKind
    v: Literal[1]
    id: Hash
    at: Instant
    expires: Instant = Field(description="When all that the event is about has expired.")
    subject: Hash | None = Field(None, description="The id of the token or the session.")
    token: Hash | None = Field(None, description="The id of the token that opened the session.")
    tenant: Name | None = None
    name: Name | None = Field(None, description="Whose token or session it is.")
    role: Name | None = None
    actor: Name | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> Self:
        if missing := [each for each in _REQUIRED_FIELDS.get(self.event, ("subject",)) if getattr(self, each) is None]:
            raise ValueError(f"{self.event} needs {', '.join(missing)}")
        return self

    @property
    def key(self) -> bytes:
        return SESSIONS_KEY if self.event in _OF_SESSIONS else TOKENS_KEY

    @property
    def begun(self) -> Credential | None:
        """Return the credential that this event begins, or None if it is a revocation."""
        kind = _BEGINNINGS.get(self.event)
        if not (kind and self.subject and self.tenant and self.name and self.role):
            return None
        return Credential(self.subject, kind, self.tenant, self.name, self.role, self.at, self.expires, self.token)
