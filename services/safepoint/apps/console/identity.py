"""The signed-in person, and the tokens that sign people in."""

import time
from typing import Self

from pydantic import BaseModel, ValidationError

from safepoint.core.access.events import Credential
from safepoint.core.names import check_name, check_person
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.tokens import Tokens, expiry


class Viewer(BaseModel, frozen=True):
    name: str
    role: Role
    tenant: str
    expires: float  # Seconds since 1970.
    issued: float = 0
    recorded: bool = False

    @property
    def credential(self) -> Credential:
        return Credential.of_token(
            self.tenant, self.name, self.role.value, self.issued, self.expires, has_record=self.recorded
        )

    @classmethod
    def lasting(cls, hours: float, name: str, role: Role, tenant: str) -> Self:
        name, tenant = check_person(name, "name"), check_name(tenant, "tenant")
        return cls(name=name, role=role, tenant=tenant, expires=expiry(hours), issued=time.time())

    @classmethod
    def if_current(cls, signed: object) -> Self | None:
        """Return the viewer in `signed`, whose signature has been checked, or None if it is invalid or expired."""
        try:
            viewer = cls.model_validate(signed)
        except ValidationError:
            return None
        return viewer if time.time() < viewer.expires else None


def issue_token(secret: str, viewer: Viewer) -> str:
    return _tokens(secret).issue(viewer)


def read_token(secret: str, token: str) -> Viewer | None:
    return Viewer.if_current(_tokens(secret).read(token))


def sign_in_link(address: str, token: str) -> str:
    return f"{address}/sign-in?token={token}"


def _tokens(secret: str) -> Tokens[Viewer]:
    return Tokens(Viewer, "console.token", [secret])
