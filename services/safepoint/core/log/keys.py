"""Encrypts customers' content, with AES-256-GCM.

What is encrypted is always a JSON object, and what comes out is a JSON string, so the first byte tells them apart:

    "<key id>.<key check>.<base64 of nonce, ciphertext and tag>"

Each run or customer has a key of its own, derived from the ring's. That binds content to its owner, and keeps the
number of random nonces under one key far below GCM's limit. The check tells a wrong key from damaged content.
"""

import base64
import binascii
import functools
import hmac
import re
from collections.abc import Callable, Mapping

import cramjam
import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from safepoint.core.errors import BadRecord, ConfigError, KeyMissing
from safepoint.core.names import key_of

KEY_BYTES = 32
KEY_ID_PATTERN = r"[A-Za-z0-9_-]{1,32}"

_PREFIX = re.compile(rb'"(%b)\.([0-9a-f]{8})\.' % KEY_ID_PATTERN.encode())
_NONCE_BYTES = 12
# Ciphertext does not compress, so it is done first, where it is worth the time.
_COMPRESS_BYTES_MIN = 2048
_AS_IS, _ZSTD = b"\x00", b"\x01"
_ADVICE = "Add the key to SAFEPOINT_ENCRYPTION_KEYS. Nothing is lost."


def key_label_of(stored: bytes, start: int = 0) -> str | None:
    """The id and check of the key that the content at `start` needs. None if it is not encrypted."""
    found = _PREFIX.match(stored, start)
    return found[0][1:-1].decode() if found else None


def _derive(key: bytes, *names: str) -> bytes:
    return hmac.digest(key, orjson.dumps(names), "sha256")


class Keyring:
    """The first key encrypts, and all decrypt. A ring that encrypts nothing is false."""

    def __init__(
        self, keys: Mapping[str, bytes], random_bytes: Callable[[int], bytes], *, encrypts: bool = True
    ) -> None:
        self._keys = dict(keys)
        self._random_bytes = random_bytes
        self.is_off = not encrypts  # By choice, as against for lack of a key.
        self._checks = {name: _derive(key, "check").hex()[:8].encode() for name, key in keys.items()}
        self._cipher = functools.lru_cache(maxsize=4096)(self._new_cipher)
        self._first = next(iter(keys), None) if encrypts else None
        self.labels = {f"{name}.{check.decode()}": name for name, check in self._checks.items()}
        self.label = next(iter(self.labels), None) if encrypts else None

    def __bool__(self) -> bool:
        return self._first is not None

    def encrypt(self, content: bytes, *owner: str) -> bytes:
        """`content` is a JSON object. `owner` says what it is and whose, such as ("run", tenant, id)."""
        if self._first is None:
            return content
        if len(content) < _COMPRESS_BYTES_MIN:
            packed = _AS_IS + content
        else:
            packed = _ZSTD + bytes(cramjam.zstd.compress(content, level=1))
        nonce = self._random_bytes(_NONCE_BYTES)
        payload = base64.b64encode(nonce + self._cipher(self._first, owner).encrypt(nonce, packed, None))
        return b'"%b.%b.%b"' % (self._first.encode(), self._checks[self._first], payload)

    def decrypt(self, stored: bytes, *owner: str) -> bytes:
        """Content that was never encrypted comes back as it is. Raises `KeyMissing`, or `BadRecord` if damaged."""
        if not stored.startswith(b'"'):
            return stored
        if not (found := _PREFIX.match(stored)):
            raise BadRecord("invalid_record: the content is neither a JSON object nor encrypted")
        name = found[1].decode()
        if name not in self._keys:
            raise KeyMissing(f"This content is encrypted with the key {name!r}, which this process lacks. {_ADVICE}")
        if found[2] != self._checks[name]:
            raise KeyMissing(f"The key {name!r} is not the one of that id that encrypted this content. {_ADVICE}")
        try:
            payload = binascii.a2b_base64(stored[found.end() : -1], strict_mode=True)
            packed = self._cipher(name, owner).decrypt(payload[:_NONCE_BYTES], payload[_NONCE_BYTES:], None)
        except (InvalidTag, ValueError):
            raise BadRecord("wrong_tag: the encrypted content was changed, or is not this owner's") from None
        return bytes(cramjam.zstd.decompress(packed[1:])) if packed.startswith(_ZSTD) else packed[1:]

    def hashes(self, *names: str) -> list[str]:
        """Store the first of these, and look up all: one for each key, and one made without a key."""
        keyed = [_derive(key, "hash", *names).hex()[:32] for key in self._keys.values()]
        return [*keyed, key_of(*names)] if self else [key_of(*names), *keyed]

    def derive(self, label: str, *purpose: str) -> str:
        """Return 256 secret bits in hex, which follow from the key with this label and serve only this purpose."""
        return _derive(self._keys[self.labels[label]], *purpose).hex()

    def _new_cipher(self, name: str, owner: tuple[str, ...]) -> AESGCM:
        return AESGCM(_derive(self._keys[name], "cipher", *owner))


NO_KEYS = Keyring({}, bytes)


def format_key(name: str, key: bytes) -> str:
    """Return the key as SAFEPOINT_ENCRYPTION_KEYS takes it."""
    return f"{name}:{base64.b64encode(key).decode()}"


def parse_keys(text: str) -> dict[str, bytes]:
    """Parse `id:base64key` pairs with commas between them. No error repeats any of the text."""
    keys: dict[str, bytes] = {}
    for number, pair in enumerate(filter(None, map(str.strip, re.split(r"[,\n]", text))), start=1):
        name, colon, encoded = (part.strip() for part in pair.partition(":"))
        if not colon or not re.fullmatch(KEY_ID_PATTERN, name):
            raise _bad_key(number, "is not id:base64key, with an id of up to 32 letters, digits, - and _")
        if name in keys:
            raise _bad_key(number, "has the same id as an earlier one")
        try:
            keys[name] = base64.b64decode(encoded, altchars=b"-_", validate=True)
        except ValueError:
            raise _bad_key(number, "is not valid base64") from None
        if len(keys[name]) != KEY_BYTES:
            raise _bad_key(number, f"has {len(keys[name])} bytes, and needs {KEY_BYTES}")
    if not keys:
        raise _bad_key(1, "is missing")
    return keys


def _bad_key(number: int, why: str) -> ConfigError:
    return ConfigError(f"Key {number} of SAFEPOINT_ENCRYPTION_KEYS {why}. `safepoint keys new` makes one.")
