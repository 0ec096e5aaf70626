"""Loads the keys that the settings name, and gives them the randomness that the core may not fetch."""

import os
import re

from safepoint.core.log.keys import NO_KEYS, Keyring, parse_keys
from safepoint.settings import Settings

# Alone, it chooses to store content in the clear. Before keys, it lets a process decrypt with them and not encrypt.
_OFF = re.compile(r"^\s*off\s*(?:[,\n]|$)", re.IGNORECASE)


def load_keyring(settings: Settings) -> Keyring:
    if settings.encryption_keys is None:
        return NO_KEYS
    text, off = _OFF.subn("", settings.encryption_keys.get_secret_value())
    return Keyring({} if off and not text.strip() else parse_keys(text), os.urandom, encrypts=not off)
