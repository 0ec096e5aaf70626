"""Encrypts what was searched for, so that a page of results can have an address which a proxy may log."""

import base64
import hmac

import orjson
from cryptography.fernet import Fernet, InvalidToken

from safepoint.apps.console.visit import Visit

SEARCH_HOURS = 24


def encrypt_search(visit: Visit, text: str) -> str:
    return _cipher(visit).encrypt(text.encode()).decode().rstrip("=")


def decrypt_search(visit: Visit, token: str) -> str | None:
    """Return the text, or None if the token is too old or another person's, as one copied from a log would be."""
    try:
        return _cipher(visit).decrypt(token + "=" * (-len(token) % 4), ttl=SEARCH_HOURS * 3600).decode()
    except (InvalidToken, ValueError):
        return None


def _cipher(visit: Visit) -> Fernet:
    purpose = orjson.dumps(["search", visit.viewer.tenant, visit.viewer.name])
    return Fernet(base64.urlsafe_b64encode(hmac.digest(visit.site.secret.encode(), purpose, "sha256")))
