"""Finds and re-encrypts the content of a skipped record or profile, which this release may not be able to parse."""

import contextlib
from dataclasses import dataclass

import orjson

from safepoint.core.customers.profiles import Profile, reencrypt_profile
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse
from safepoint.core.log.keys import Keyring, key_label_of
from safepoint.core.log.records import CONTENT_PREFIX


@dataclass(frozen=True, slots=True)
class SkippedRecord:
    """A record of any version. Only its layout and its run are known."""

    line: bytes
    content: bytes
    owner: tuple[str, str, str]

    @property
    def key_label(self) -> str | None:
        return key_label_of(self.content)

    def reencrypted(self, keys: Keyring) -> bytes:
        return self.line + CONTENT_PREFIX + keys.encrypt(keys.decrypt(self.content, *self.owner), *self.owner) + b"}"


@dataclass(frozen=True, slots=True)
class SkippedProfile:
    raw: bytes
    key_label: str | None

    def reencrypted(self, keys: Keyring) -> bytes:
        return reencrypt_profile(keys, self.raw).raw


def with_content(raw: bytes) -> SkippedRecord | SkippedProfile | None:
    """Return None for a message in which no content can be found, such as a privacy event."""
    line, has_content, rest = raw.partition(CONTENT_PREFIX)
    with contextlib.suppress(BadRecord, orjson.JSONDecodeError):
        if not has_content:
            return SkippedProfile(raw, parse(Profile, raw).key_label)
        match orjson.loads(line + b"}"):
            case {"tenant": str(tenant), "run": str(run)} if rest.endswith(b"}"):
                return SkippedRecord(line, rest[:-1], ("run", tenant, run))
    return None
