"""Signed tokens, which any copy of a service can check with nothing but the secret."""

import hashlib
import time
from collections.abc import Sequence
from typing import Generic, TypeVar

from itsdangerous import BadData, URLSafeSerializer
from pydantic import BaseModel, ValidationError

from safepoint.core.access.events import CREDENTIAL_HOURS_MAX
from safepoint.core.errors import InvalidArgument

Payload = TypeVar("Payload", bound=BaseModel)


def expiry(hours: float) -> float:
    """Return the time that is `hours` from now, in seconds since 1970."""
    if not 0 < hours <= CREDENTIAL_HOURS_MAX:
        raise InvalidArgument(f"The hours must be above 0, and at most {CREDENTIAL_HOURS_MAX:,}.")
    return time.time() + hours * 3600


def read_unverified(token: str) -> object:
    """Return what a token says, or None. Its signature is not checked, so this is only for naming the token."""
    return URLSafeSerializer("").loads_unsafe(token)[1]


class Tokens(Generic[Payload]):
    """Issues and reads the tokens of one `purpose`, which are good for no other. The last of `secrets` signs."""

    def __init__(self, payload: type[Payload], purpose: str, secrets: Sequence[str]) -> None:
        self._payload = payload
        self._serializer = URLSafeSerializer(
            secrets, salt=f"safepoint.{purpose}", signer_kwargs={"digest_method": hashlib.sha256}
        )

    def issue(self, payload: Payload) -> str:
        return self._serializer.dumps(payload.model_dump(mode="json", exclude_defaults=True))

    def read(self, token: str) -> Payload | None:
        try:
            return self._payload.model_validate(self._serializer.loads(token))
        except (BadData, ValidationError):
            return None
