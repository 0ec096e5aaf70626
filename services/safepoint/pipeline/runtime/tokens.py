"""Signed tokens, which any copy of a service can check with nothing but the secret."""

import hashlib
import time
from collections.abc import Sequence
from typing import Generic, TypeVar

from itsdangerous import BadData, URLSafeSerializer
from pydantic import BaseModel, ValidationError

from safepoint.core.errors import InvalidArgument

Claims = TypeVar("Claims", bound=BaseModel)

_HOURS_MAX = 24 * 366


def expiry(hours: float) -> float:
    """In seconds since 1970."""
    if not 0 < hours <= _HOURS_MAX:
        raise InvalidArgument(f"The hours must be above 0, and at most {_HOURS_MAX:,}.")
    return time.time() + hours * 3600


class Tokens(Generic[Claims]):
    """A token of one `purpose` is good for no other, even under the same secret. The last of `secrets` signs."""

    def __init__(self, claims: type[Claims], purpose: str, secrets: Sequence[str]) -> None:
        self._claims = claims
        self._serializer = URLSafeSerializer(
            secrets, salt=f"safepoint.{purpose}", signer_kwargs={"digest_method": hashlib.sha256}
        )

    def issue(self, claims: Claims) -> str:
        return self._serializer.dumps(claims.model_dump(mode="json", exclude_defaults=True))

    def read(self, token: str) -> Claims | None:
        try:
            return self._claims.model_validate(self._serializer.loads(token))
        except (BadData, ValidationError):
            return None
