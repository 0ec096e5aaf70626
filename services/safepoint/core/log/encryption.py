"""Decides whether a process's keys let it write customers' content to a namespace."""

from dataclasses import dataclass
from enum import StrEnum

import orjson

from safepoint.core.customers.privacy_events import PRIVACY_EVENT_PREFIX
from safepoint.core.errors import BadRecord, KeyMissing
from safepoint.core.log.codec import decode
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Kind
from safepoint.core.ports import Topic

# A persister with no key writes erasures, and a gate cannot judge an encrypted claim without its key.
_KINDS_WITHOUT_CONTENT = (Kind.ERASE, Kind.VERDICT)
# These two need no key. They dead-letter a message as they found it, on topics that only safepoint writes to.
_KEYLESS_CONSUMERS = ("persister", "tracer")


class Mode(StrEnum):
    """What an operator has declared about a namespace."""

    ON = "on"  # By `safepoint migrate`, with a key.
    OFF = "off"  # By `safepoint keys off`.


@dataclass(frozen=True, slots=True)
class Encryption:
    """What is known of a namespace's encryption. With no declared mode, encrypted content counts as on."""

    mode: Mode | None = None
    labels: frozenset[str] = frozenset()  # Of keys that `migrate` was given, or that stored content is under.


def write_refusal(keys: Keyring, encryption: Encryption) -> KeyMissing | None:
    """Return the error for a process that has `keys` and wants to write content, or None if it may.

    One shared key is enough for a ring that encrypts, as a change of key rolls out with both keys in every ring.
    """
    mode, labels = encryption.mode, encryption.labels
    shares_a_key = not labels.isdisjoint(keys.labels)
    if mode is Mode.ON:
        allowed = bool(keys) and shares_a_key
    elif mode is Mode.OFF:
        allowed = not labels or bool(keys) or keys.is_off
    else:
        allowed = not labels or shares_a_key  # `off,KEY` passes, as it is the first step of turning encryption on.
    if allowed:
        return None
    names = ", ".join(sorted({repr(label.partition(".")[0]) for label in labels}))
    cause = f"This namespace is encrypted{f' with the key {names}' if names else ''}, and this process"
    if keys:
        return KeyMissing(
            f"{cause} has only other keys, so it may not write. Add the namespace's key to SAFEPOINT_ENCRYPTION_KEYS."
        )
    return KeyMissing(
        f"{cause} {'has encryption set to `off`' if keys.is_off else 'has no key'}, so it may not write. Put the "
        "namespace's key first in SAFEPOINT_ENCRYPTION_KEYS, or see docs/operations/encryption.md for how to turn "
        "encryption off."
    )


def needs_key(topic: Topic, value: bytes | None) -> bool:
    """Return whether a message may bring customers' content into the log. One that cannot be parsed may."""
    # Steps and access events have no content, and handoffs are copies.
    if value is None or topic in (Topic.STEPS, Topic.ACCESS, Topic.HANDOFFS):
        return False
    try:
        if topic is Topic.CHECKPOINTS:
            return decode(value).header.kind not in _KINDS_WITHOUT_CONTENT
        if topic is Topic.DEAD_LETTERS:
            letter = orjson.loads(value)
            return not (letter["consumer"] in _KEYLESS_CONSUMERS or letter["retried"] or letter["erased"])
    except (BadRecord, ValueError, LookupError, TypeError):
        return True
    return not (topic is Topic.PROFILES and value.startswith(PRIVACY_EVENT_PREFIX))


def key_label_of_record(value: bytes | None) -> str | None:
    """Return the label of the key that a message on `checkpoints` is under. None if it is plain, or is no record."""
    try:
        return decode(value or b"").key_label
    except BadRecord:
        return None
