"""Builds records from header fields alone, valid or not."""

from safepoint.core.log import codec
from safepoint.core.log.keys import NO_KEYS


def seal(ref, kind, event, at, content, keys=NO_KEYS, **fields):
    return codec.seal(ref, kind, at, content, keys, {"event": event, **fields})
