"""The ways in which a vendor authenticates a request: a token, or a signature."""

import base64
import hmac
from urllib.parse import unquote_to_bytes

from safepoint.gateway.webhooks.vendor import Delivery


def carries_token(delivery: Delivery, secret: str) -> bool:
    """Return whether `secret` was sent as `X-API-Key`, a bearer token or the password of Basic authentication."""
    scheme, _, credentials = delivery.headers.get("authorization", "").partition(" ")
    tokens = [_header_bytes(delivery.headers.get("x-api-key", ""))]
    if scheme.lower() == "bearer":
        tokens.append(_header_bytes(credentials))
    elif scheme.lower() == "basic":
        try:
            tokens.append(base64.b64decode(credentials).partition(b":")[2])
        except ValueError:
            return False
    return any(hmac.compare_digest(token, secret.encode()) for token in tokens)


def has_access_token(delivery: Delivery, secret: str) -> bool:
    """Return whether `secret` is the URL's `access_token`. A `+` there may stand for itself or for a space."""
    for pair in delivery.url.partition("?")[2].split("&"):
        name, _, value = pair.partition("=")
        if name == "access_token":
            readings = (unquote_to_bytes(each) for each in (value, value.replace("+", " ")))
            return any(hmac.compare_digest(each, secret.encode()) for each in readings)
    return False


def is_signature(signature: str, secret: str, signed: bytes, algorithm: str) -> bool:
    """Return whether `signature` is the HMAC of `signed`, in base64."""
    return hmac.compare_digest(
        _header_bytes(signature), base64.b64encode(hmac.digest(secret.encode(), signed, algorithm))
    )


def _header_bytes(header: str) -> bytes:
    return header.encode("latin-1").strip()
