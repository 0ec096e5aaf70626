"""Tells which settings and attributes may hold a secret."""

import re

_SECRET = re.compile(r"key|token|secret|passw|auth|credential|cookie|dsn", re.IGNORECASE)
_ALSO_SECRET = re.compile(
    r"pass|pw|pin|otp|code|cv[vc]|jwt|bearer|cred|sign|salt|seed|nonce|session|private|cert|login|api|answer|word",
    re.IGNORECASE,
)
_PERSONAL = re.compile(r"user|customer|caller|account|name|mail|(?<![a-z])id$", re.IGNORECASE)
# Keys, tokens, PINs and connection strings have digits, capitals or signs, or are longer.
_ONE_WORD = re.compile(r"[a-z]{1,12}")


def names_a_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


def is_a_plain_setting(name: object, value: object) -> bool:
    """Whether a setting is a boolean or one short word, under a name that suggests no secret or person."""
    if not (isinstance(value, bool) or (type(value) is str and _ONE_WORD.fullmatch(value))):
        return False
    return isinstance(name, str) and not (names_a_secret(name) or _ALSO_SECRET.search(name) or _PERSONAL.search(name))
