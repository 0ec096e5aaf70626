"""Who is looking, what they may do, and the tokens that say so."""

import hashlib
import time
from enum import StrEnum
from typing import Self

from itsdangerous import BadData, URLSafeSerializer
from pydantic import BaseModel, ValidationError

from safepoint.core.errors import InvalidArgument
from safepoint.core.names import check_name

_HOURS_MAX = 24 * 366


class Role(StrEnum):
    """From the least to the most trusted."""

    READ_ONLY = "read-only"
    REVIEWER = "reviewer"
    SENIOR = "senior"


class Viewer(BaseModel, frozen=True):
    name: str
    role: Role
    tenant: str
    expires: float  # Seconds since 1970.

    @classmethod
    def lasting(cls, hours: float, name: str, role: Role, tenant: str) -> Self:
        if not 0 < hours <= _HOURS_MAX:
            raise InvalidArgument(f"The hours must be above 0, and at most {_HOURS_MAX:,}.")
        expires = time.time() + hours * 3600
        return cls(name=check_name(name, "name"), role=role, tenant=check_name(tenant, "tenant"), expires=expires)

    @classmethod
    def if_current(cls, signed: object) -> Self | None:
        """From data whose signature has been checked."""
        try:
            viewer = cls.model_validate(signed)
        except ValidationError:
            return None
        return viewer if time.time() < viewer.expires else None

    def why_not(self, escalated_by: list[str]) -> str | None:
        """Why this person may not work on a review, if they may not."""
        if self.role is Role.READ_ONLY:
            return "Your role is read-only, so a reviewer has to take this one."
        if self.name in escalated_by:
            return "You escalated this review, so another senior reviewer takes it from here."
        if escalated_by and self.role is not Role.SENIOR:
            return "This review was escalated, so it needs a senior reviewer."
        return None


def issue_token(secret: str, viewer: Viewer) -> str:
    return _serializer(secret).dumps(viewer.model_dump(mode="json"))


def read_token(secret: str, token: str) -> Viewer | None:
    try:
        return Viewer.if_current(_serializer(secret).loads(token))
    except BadData:
        return None


def sign_in_link(address: str, token: str) -> str:
    return f"{address}/sign-in?token={token}"


def _serializer(secret: str) -> URLSafeSerializer:
    return URLSafeSerializer(secret, salt="safepoint.console.token", signer_kwargs={"digest_method": hashlib.sha256})
